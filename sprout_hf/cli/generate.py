"""Stream a story from a model or an adapter."""

import logging
from collections.abc import Sequence

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.data.messages import message
from sprout_hf.engine.sampler import Sampling
from sprout_hf.evaluation.streaming import Stream
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import encoder_of, load_placed
from sprout_hf.stories.format import split_words, story_instruction
from sprout_hf.stories.prompts import GUIDE_HELP, required_by

logger = logging.getLogger(__name__)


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
    parser.add_argument("--guide", action="store_true", help=f"{GUIDE_HELP} With it, they also go with --prompt.")
    parser.add_argument("--seed", type=int, help="By default a new one each time.")
    sampling, placement, args = parser.parse(argv)
    words, features = (", ".join(split_words(",".join(given))) for given in (args.words, args.features))
    fields = {"summary": args.summary, "words": words, "sentence": args.sentence, "features": features}
    unread = fields.keys() - {"words", "sentence"} if args.guide else fields
    if (args.prompt is not None or args.plain) and any(fields[name] for name in unread):
        parser.error("give either story fields, or --prompt and --plain")
    instruction = story_instruction(**fields)
    required = required_by(instruction) or required_by(args.prompt or "") if args.guide else None
    if args.guide and not required:
        parser.error("--guide needs --words or --sentence")

    model, tokenizer = load_placed(args.model, placement)
    encoder = encoder_of(model, tokenizer)
    if args.plain:
        prompt = encoder.plain_prompt(args.prompt or "")
        show(args.prompt or "", end="")
    else:
        prompt = encoder.prompt([message("user", args.prompt or instruction)])
    show_stream(Stream(model, tokenizer, prompt, sampling, args.seed, required))


def show_stream(stream: Stream) -> None:
    for piece in stream:
        show(piece, end="")
    show("")
    if not stream.ended:
        logger.warning("[cut off after %d tokens]", stream.length)
