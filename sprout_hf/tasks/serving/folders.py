"""Export a model as a Transformers folder. An adapter is first merged into its full-precision base."""

import shutil
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.hub.llama import stock_tokenizer, to_llama
from sprout_hf.hub.uploads import SOURCE_FILE, source_weights
from sprout_hf.loading.configs import load_config, model_folder
from sprout_hf.loading.inspection import without_peft
from sprout_hf.loading.models import load_model
from sprout_hf.loading.names import FINGERPRINT_FILES
from sprout_hf.storage import write_json
from sprout_hf.tasks.definition.files import load_task, run_folder, save_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import with_thinking_as_trained
from sprout_hf.tasks.serving.converter import use_older_names
from sprout_hf.tasks.serving.gguf_files import require_finite
from sprout_hf.utils.outputs import staged_folder


def export_folder(name: str, out: Path, format: str = "sprout", half: bool = False, dtype: str | None = None) -> Path:
    """Write the model to the Transformers folder `out`, with any adapter merged."""
    if dtype and half:
        raise SproutError("--dtype cannot be used with --half")
    with staged_folder(out) as staging:
        model, tokenizer = load_merged(name, as_llama=format == "llama")
        if dtype:  # cast after loading, so that an adapter is merged in float32
            model.to((load_config(name).dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype))
        if half:
            model.half()
        for tensor, weight in model.named_parameters():
            require_finite(tensor, weight, str(weight.dtype).removeprefix("torch."))
        model.save_pretrained(staging)
        record_source(name, staging)
        for fingerprints in FINGERPRINT_FILES:  # so that a later run keeps each row in its split
            if (run_folder(name) / fingerprints).is_file():
                shutil.copyfile(run_folder(name) / fingerprints, staging / fingerprints)
        if half:  # stored in half the space, but still loaded as float32, which a CPU runs far faster
            model.config.dtype = "float32"
            model.config.save_pretrained(staging)
        task = load_task(name)
        if task != Task() and isinstance(tokenizer.chat_template, str):  # it may go to llama.cpp through the converter
            tokenizer.chat_template = with_thinking_as_trained(tokenizer)
        tokenizer.save_pretrained(staging)
        use_older_names(staging)
    return out


def record_source(name: str, export: Path) -> None:
    """Give the folder `export` the task of the model `name`, and the hashes of its weights."""
    task = load_task(name)
    if task != Task():
        save_task(task, export)
    hashes = source_weights(model_folder(name))
    if hashes:
        write_json(export / SOURCE_FILE, {"weights_sha256": hashes})


def load_merged(name: str, as_llama: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    merged, tokenizer = load_model(name, device="cpu", dequantize=True)
    model = without_peft(merged)
    if as_llama and model.config.model_type != "llama":
        return to_llama(name, model), stock_tokenizer(tokenizer)
    return model, tokenizer
