"""Stream a story from a model or an adapter."""

from collections.abc import Sequence

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.data.messages import message
from sprout_hf.engine.sampler import Sampling
from sprout_hf.evaluation.streaming import Stream
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import encoder_of, load_placed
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
    show_stream(Stream(model, tokenizer, prompt, sampling, args.seed))


def show_stream(stream: Stream) -> None:
    for piece in stream:
        show(piece, end="")
    show("" if stream.ended else f" [cut off after {stream.length} tokens]")
