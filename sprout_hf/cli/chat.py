"""Talk to a model. /new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.decoding import greedy_by_default
from sprout_hf.cli.generate import show_stream
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.messages import message
from sprout_hf.data.records import Message, Unusable
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.streaming import Stream
from sprout_hf.interop.cards import has_one_answer, task_of
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import encoder_of, load_placed

logger = logging.getLogger(__name__)


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("chat", __doc__, Sampling, Placement)
    parser.add_argument("model", nargs="?", default=NANO, help="A folder, a Hub id or an adapter.")
    parser.add_argument("--system", metavar="TEXT", help="A system message.")
    parser.add_argument("--seed", type=int, help="By default a new one for each answer.")
    sampling, placement, args = parser.parse(argv)
    if has_one_answer(task_of(args.model)):
        sampling = greedy_by_default(sampling, parser)
    model, tokenizer = load_placed(args.model, placement)
    encoder, system = encoder_of(model, tokenizer), [message("system", args.system)] if args.system else []
    encoder.prompt([*system, message("user", "Hello")])  # what cannot chat is refused before anything is typed
    room = min(sampling.max_new_tokens or DEFAULT_NEW_TOKENS, encoder.max_length // 2)
    turns, unanswered = list[Message](), 0
    for line in _lines():
        if line.strip() == "/new":
            turns = []
            continue
        try:
            asked = _within_context(encoder, system, [*turns, message("user", line)], room)
            stream = Stream(model, tokenizer, encoder.prompt(system + asked), sampling, args.seed)
            try:
                show_stream(stream)
            except KeyboardInterrupt:
                show(" [stopped]")
            encoder.check(stream.text)
            turns = [*asked, message("assistant", stream.text)]
        except (SproutError, Unusable) as error:
            unanswered += isinstance(error, SproutError)
            logger.warning("Left out of the conversation: %s", getattr(error, "cause", error))
    if unanswered and not sys.stdin.isatty():  # in a terminal, the user has seen each and could ask again
        raise SproutError(f"{unanswered} of the messages got no answer")


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401
        show(str(__doc__))
    with suppress(EOFError):
        while (line := input("\n> " if typed else "")).strip() != "/exit":
            if line.strip():
                yield line


def _within_context(encoder: Encoder, system: list[Message], turns: list[Message], room: int) -> list[Message]:
    kept = turns
    while len(kept) > 1 and len(encoder.prompt(system + kept)) + room > encoder.max_length:
        kept = kept[2:]
    if len(kept) < len(turns):
        logger.warning("Note: the context is full, so the model no longer sees the start of the conversation.")
    return kept
