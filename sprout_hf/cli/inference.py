"""The commands that run a model: generate, chat, predict, evaluate, playground and tinker-server. None imports TRL."""

import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser, release_memory, tune_process
from sprout_hf.cli.console import command, show
from sprout_hf.data.settings import FileOptions
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.prediction import new_predictor
from sprout_hf.stories.generation import generate
from sprout_hf.stories.guided import GUIDE_HELP, required_by
from sprout_hf.stories.instructions import split_words, story_instruction
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.stated import TaskOptions
from sprout_hf.tasks.inference.chat import Chat
from sprout_hf.tasks.inference.jobs import PredictionJob
from sprout_hf.tasks.inference.models import AnswerOptions
from sprout_hf.tasks.inference.parts import predict_parts
from sprout_hf.tasks.inference.predict import predict_file
from sprout_hf.tasks.inference.predictor import SETTINGS
from sprout_hf.tasks.inference.prompts import Stream
from sprout_hf.tinker.server.network import KEY_VARIABLE, api_key, client_variables, is_loopback, listen
from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.utils.display import counted
from sprout_hf.utils.options import values_of

logger = logging.getLogger(__name__)


@command
def generate_command(argv: Sequence[str]) -> None:
    """Stream a story from a model or an adapter."""
    parser = Parser("generate", generate_command.__doc__, Sampling, DeviceOptions)
    parser.add_argument("model", nargs="?", default=NANO, help="A folder, a Hub id or an adapter.")
    parser.add_argument("--summary", default="", help="What should happen.")
    parser.add_argument("--words", nargs="+", default=[], help="Words to use, as in --words cat,river,brave.")
    parser.add_argument("--sentence", default="", help="A sentence to include.")
    parser.add_argument("--features", nargs="+", default=[], help="Such as Dialogue.")
    parser.add_argument("--prompt", help="The user's whole message, in place of the story fields.")
    parser.add_argument("--plain", action="store_true", help="For a base model: continue --prompt as plain text.")
    parser.add_argument("--guide", action="store_true", help=f"{GUIDE_HELP} With it, they also go with --prompt.")
    parser.add_argument("--seed", type=int, help="By default a new one each time.")
    sampling, device_options, args = parser.parse(argv)
    words = split_words(",".join(args.words))
    features = split_words(",".join(args.features))
    if args.prompt is not None or args.plain:
        has_unused_texts = (words or args.sentence) and not args.guide
        if args.summary or features or has_unused_texts:
            parser.error("give either story fields, or --prompt and --plain")
    instruction = story_instruction(summary=args.summary, words=words, sentence=args.sentence, features=features)
    required = None
    if args.guide:
        required = required_by(instruction) or required_by(args.prompt or "")
        if not required:
            parser.error("--guide needs --words or --sentence")

    text = args.prompt or ("" if args.plain else instruction)
    stream = generate(args.model, text, sampling, device_options, plain=args.plain, seed=args.seed, required=required)
    if args.plain:
        show(text, end="")
    show_stream(stream)


def show_stream(stream: Stream) -> None:
    for piece in stream:
        show(piece, end="")
    show("")
    if not stream.ended:
        logger.warning("[cut off after %d tokens]", stream.length)


@command
def chat_command(argv: Sequence[str]) -> None:
    """Talk to a model. /new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""
    parser = Parser("chat", chat_command.__doc__, AnswerOptions, Sampling, DeviceOptions)
    parser.add_argument("model", nargs="?", default=NANO, help="A folder, a Hub id or an adapter.")
    parser.add_argument("--history", action="store_true", help="Hold a conversation, even with a one-turn model.")
    parser.add_argument("--seed", type=int, help="By default a new one for each answer.")
    options, sampling, device_options, args = parser.parse(argv)
    chat = Chat(args.model, options, sampling, device_options, parser.given, args.history)
    unanswered = 0
    for line in _lines(chat.remembers):
        if line.strip() == "/new":
            chat.restart()
            continue
        try:
            stream = chat.ask(line, args.seed)
            try:
                show_stream(stream)
            except KeyboardInterrupt:
                show(" [stopped]")
            chat.keep(stream.text)
        except (SproutError, UnusableRecord) as error:
            if isinstance(error, SproutError):
                unanswered += 1
            logger.warning("Left out of the conversation: %s", getattr(error, "cause", error))
    if unanswered and not sys.stdin.isatty():  # in a terminal, the user has seen each and could ask again
        raise SproutError(f"{unanswered} of the messages got no answer")


def _lines(remembers: bool) -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401
        show(str(chat_command.__doc__))
        if not remembers:
            show("This model was trained on single messages, so it answers each one alone.")
    with suppress(EOFError):
        while (line := input("\n> " if typed else "")).strip() != "/exit":
            if line.strip():
                yield line


@command
def predict_command(argv: Sequence[str]) -> None:
    """Answer every row of a file, and write it again with a `prediction` column.

    After a stop, run the same line again.
    """
    parser = Parser("predict", predict_command.__doc__, *SETTINGS)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument(
        "file",
        help="A table, JSON, Parquet, or a prompt in each line. If --out is a folder, also a folder or a glob.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="A new .csv, .xlsx, .jsonl or .parquet file, or a folder for Parquet parts, which processes can share.",
    )
    file_options, options, sampling, device_options, args = parser.parse(argv)
    predictor = new_predictor(args.model, file_options, options, sampling, device_options, parser.given)
    tune_process()
    if args.out.is_dir() or not args.out.suffix:
        count = predict_parts(predictor, args.file, args.out)
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("several processes cannot write one file; give --out a folder, such as --out predictions")
    else:
        count = predict_file(PredictionJob(predictor, args.file), args.out)
    logger.info("Wrote %s to %s", counted(count, "row"), args.out)


@command
def evaluate_command(argv: Sequence[str]) -> None:
    """Measure models side by side, with the scores that suit the data: labels, JSON, text, pairs or stories."""
    from sprout_hf.evaluation import compare  # `predict` and `chat` need none of it

    parser = Parser("evaluate", evaluate_command.__doc__, *compare.SETTINGS)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    options, outputs, sampling, device_options, args = parser.parse(argv)
    tune_process()
    evaluation = compare.compare(args.models, options, outputs, sampling, device_options, parser.given, args.config)
    show(f"\n{evaluation!r}")
    page = (
        Path(outputs.out).with_suffix(".html") if outputs.out else compare.write_default_page(evaluation, args.models)
    )
    if page:
        show(f"\nTo see every answer, open {page} in a browser.")


@command
def playground_command(argv: Sequence[str]) -> None:
    """Talk to models in a web page. A vote makes a pair for `sprout dpo`, and a correction a row for `sprout sft`."""
    parser = _page_parser("playground", playground_command.__doc__)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    _serve_page(parser, *parser.parse(argv))


@command
def review_command(argv: Sequence[str]) -> None:
    """Go through a file's rows in a web page, the most doubtful first, and accept or correct each answer."""
    parser = _page_parser("review", review_command.__doc__, FileOptions)
    parser.add_argument("models", nargs=1, metavar="MODEL", help="A model or an adapter.")
    parser.add_argument("file", help="Rows with or without answers. It is never changed.")
    parser.add_argument(
        "--columns", help="Which columns to read, as in prompt=A,completion=B. By default as in training."
    )
    options, sampling, device_options, file_options, args = parser.parse(argv)
    _serve_page(parser, options, sampling, device_options, args, file_options)


def _page_parser(name: str, description: str | None, *classes: type) -> Parser:
    parser = Parser(name, description, AnswerOptions, Sampling, DeviceOptions, *classes)
    parser.add_argument("--votes", type=Path, default="votes.jsonl", metavar="FILE", help="Votes are added to it.")
    parser.add_argument(
        "--corrections", type=Path, default="corrections.jsonl", metavar="FILE", help="Corrections are added to it."
    )
    parser.add_argument("--port", type=int, help="By default the first free one from 7860.")
    return parser


def _serve_page(
    parser: Parser,
    options: AnswerOptions,
    sampling: Sampling,
    device_options: DeviceOptions,
    args: Namespace,
    file_options: FileOptions | None = None,
) -> None:
    """Run the playground until Ctrl-C. With `file_options`, it has a tab that reviews `args.file`."""
    if not find_spec("gradio"):
        raise SproutError("the playground needs Gradio: pip install gradio")
    if args.port is not None and not 0 < args.port < 2**16:
        parser.error("--port is from 1 to 65535")
    from sprout_hf.stories.form import StoryForm
    from sprout_hf.tasks.pages.files import Corrections, Votes
    from sprout_hf.tasks.pages.playground import ReviewedFile, load_playground

    votes, corrections = Votes(args.votes), Corrections(args.corrections)
    reviewed = None
    if file_options:
        if args.corrections.resolve() == Path(args.file).resolve():
            parser.error(f"{args.file} is never changed, so choose another --corrections")
        reading = DataOptions(columns=args.columns, **vars(file_options), **values_of(options, TaskOptions))
        reviewed = ReviewedFile(args.file, reading)
        tune_process()
    page = load_playground(
        args.models,
        options,
        sampling,
        device_options,
        parser.given,
        votes=votes,
        corrections=corrections,
        reviewed=reviewed,
        form=StoryForm(),
    )
    try:
        show(f"Open {page.serve(args.port)} in a browser. Ctrl-C ends it.")
        show(f"Corrections go to {args.corrections}, and votes to {args.votes}.")
        while True:
            time.sleep(60)
    finally:
        page.blocks.close(verbose=False)
        if corrections.rows:
            show(f"To train on the corrections, add {args.corrections} to the --dataset_name of `sprout sft`.")


@command
def tinker_server_command(argv: Sequence[str]) -> None:
    """Serve models to programs that use the `tinker` SDK. They need only the variables that this prints."""
    parser = Parser("tinker-server", tinker_server_command.__doc__, DeviceOptions)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="The only models that it serves.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one.")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"Any other than loopback needs a key: {KEY_VARIABLE}, or a new one."
    )
    parser.add_argument("--root", type=Path, default=Path("runs/tinker"), metavar="DIR", help="Where states are saved.")
    parser.add_argument("--session_timeout", type=float, default=300, help="Seconds of silence that end a session.")
    device_options, args = parser.parse(argv)
    if not args.session_timeout > 0:
        parser.error("--session_timeout must be above 0")
    if not all(map(find_spec, ("fastapi", "uvicorn", "tinker"))):
        raise SproutError("the server needs its extra: pip install 'sprout-hf[tinker]'")
    from sprout_hf.tinker.server.app import serve
    from sprout_hf.tinker.server.service import Service
    from sprout_hf.tinker.server.sessions import Sessions
    from sprout_hf.tinker.server.store import Store

    tune_process()
    with listen(args.host, args.port) as listener:
        key = api_key(required=not is_loopback(listener.getsockname()[0]))
        service = Service(Store(args.root, args.models, device_options), Sessions(args.session_timeout, release_memory))
        show(f"Serving {', '.join(args.models)}. States are saved in {args.root}. Where your program runs, set:\n")
        for name, value in client_variables(listener, key).items():
            show(f'$env:{name}="{value}"' if sys.platform == "win32" else f"export {name}={value}")
        show("\nCtrl-C stops it.")
        serve(service, key, listener)
