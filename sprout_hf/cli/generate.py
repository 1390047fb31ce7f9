"""Stream a story from a model or an adapter."""

import random
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.data.messages import message
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import CausalLM, encoder_of, load_placed, stop_tokens
from sprout_hf.stories.format import FIELDS, story_instruction


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("generate", __doc__, Sampling, Placement)
    parser.add_argument("model", nargs="?", default=NANO, help="A folder, a Hub id or an adapter.")
    parser.add_argument("--summary", default="", help="What should happen.")
    parser.add_argument("--words", nargs="+", default=[], help="Words to use, as in --words cat,river,brave.")
    parser.add_argument("--sentence", default="", help="A sentence to include.")
    parser.add_argument("--features", nargs="+", default=[], help="Such as Dialogue.")
    parser.add_argument("--prompt", help="The user's whole message, in place of the story fields.")
    parser.add_argument("--plain", action="store_true", help="For a base model: continue --prompt as plain text.")
    parser.add_argument("--seed", type=int, help="By default a new one each time.")
    sampling, placement, args = parser.parse(argv)
    if (args.prompt is not None or args.plain) and any(getattr(args, field) for field in FIELDS):
        parser.error("give either story fields, or --prompt and --plain")

    model, tokenizer = load_placed(args.model, placement)
    encoder = encoder_of(model, tokenizer)
    if args.plain:
        prompt = encoder.plain_prompt(args.prompt or "")
        show(args.prompt or "", end="")
    else:
        words, features = (
            ", ".join(filter(None, map(str.strip, ",".join(v).split(",")))) for v in (args.words, args.features)
        )
        fields = {"summary": args.summary, "words": words, "sentence": args.sentence, "features": features}
        prompt = encoder.prompt([message("user", args.prompt or story_instruction(**fields))])
    stream_story(model, tokenizer, prompt, random.getrandbits(32) if args.seed is None else args.seed, sampling)


def stream_story(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompt: list[int], seed: int, sampling: Sampling
) -> None:
    decoder = DecodeStream(skip_special_tokens=True)

    def write(row: int, tokens: list[int]) -> None:
        show(decoder.step(tokenizer.backend_tokenizer, tokens[-1]) or "", end="")

    (story,) = sample(model, [prompt], [seed], sampling, stop_tokens(model, tokenizer), write)
    show("" if story.stopped else f" [cut off after {len(story.tokens)} tokens]")
