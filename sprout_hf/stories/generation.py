"""Stream one story, or the continuation of a text, from a model that is given no task."""

from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions, load_on_device, row_tokenizer_of
from sprout_hf.stories.guided import Required
from sprout_hf.tasks.inference.prompts import Stream
from sprout_hf.tokenization.rows import message


def generate(
    name: str,
    text: str,
    sampling: Sampling,
    device_options: DeviceOptions,
    *,
    plain: bool = False,
    seed: int | None = None,
    required: Required | None = None,
) -> Stream:
    """Load the model `name`, and begin its answer to `text`. With `plain`, it continues that text instead."""
    model, tokenizer = load_on_device(name, device_options)
    row_tokenizer = row_tokenizer_of(model, tokenizer)
    prompt = row_tokenizer.plain_prompt(text) if plain else row_tokenizer.prompt([message("user", text)])
    return Stream(model, tokenizer, prompt, sampling, seed, required)
