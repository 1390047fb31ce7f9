"""The commands that run a model: generate, chat, predict, evaluate, playground and tinker-server. None imports TRL."""

import logging
import os
import secrets
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser, release_memory, tune_process
from sprout_hf.cli.console import command, show
from sprout_hf.data.formats import message
from sprout_hf.data.records import Message, UnusableRecord
from sprout_hf.data.settings import FileOptions
from sprout_hf.data.stories import split_words, story_instruction
from sprout_hf.data.task import StatedTask
from sprout_hf.display import counted
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.jobs import SETTINGS, PredictionJob
from sprout_hf.inference.models import CONTEXT_IS_FULL, AnswerOptions, LocalModel
from sprout_hf.inference.predict import predict_file
from sprout_hf.inference.prompts import GUIDE_HELP, Prompt, Stream, required_by
from sprout_hf.loading.models import DeviceOptions, load_on_device, row_tokenizer_of
from sprout_hf.loading.tasks import load_task

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "SPROUT_TINKER_KEY"
_SHORTEST_KEY = 20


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
    words, features = (", ".join(split_words(",".join(given))) for given in (args.words, args.features))
    fields = {"summary": args.summary, "words": words, "sentence": args.sentence, "features": features}
    unread = fields.keys() - {"words", "sentence"} if args.guide else fields
    if (args.prompt is not None or args.plain) and any(fields[name] for name in unread):
        parser.error("give either story fields, or --prompt and --plain")
    instruction = story_instruction(**fields)
    required = required_by(instruction) or required_by(args.prompt or "") if args.guide else None
    if args.guide and not required:
        parser.error("--guide needs --words or --sentence")

    model, tokenizer = load_on_device(args.model, device_options)
    row_tokenizer = row_tokenizer_of(model, tokenizer)
    if args.plain:
        prompt = row_tokenizer.plain_prompt(args.prompt or "")
        show(args.prompt or "", end="")
    else:
        prompt = row_tokenizer.prompt([message("user", args.prompt or instruction)])
    show_stream(Stream(model, tokenizer, prompt, sampling, args.seed, required))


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
    task = StatedTask(options).override(load_task(args.model))
    sampling = sampling.greedy_by_default(parser.given) if task.has_one_answer else sampling
    model = LocalModel.load(args.model, device_options, task, options.constrain)
    model.require_chat()
    turns, unanswered, remembers = list[Message](), 0, args.history or not task.one_turn
    for line in _lines(remembers):
        if line.strip() == "/new":
            turns = []
            continue
        try:
            asked = model.within_context([*turns, message("user", line)], sampling)
            if len(asked) <= len(turns):
                logger.warning("Note: %s", CONTEXT_IS_FULL)
            stream = model.stream(Prompt(asked), sampling, args.seed)
            try:
                show_stream(stream)
            except KeyboardInterrupt:
                show(" [stopped]")
            model.row_tokenizer.check(stream.text)
            turns = [*asked, message("assistant", stream.text)] if remembers else []
        except (SproutError, UnusableRecord) as error:
            unanswered += isinstance(error, SproutError)
            logger.warning("Left out of the conversation: %s", getattr(error, "cause", error))
    if unanswered and not sys.stdin.isatty():  # in a terminal, the user has seen each and could ask again
        raise SproutError(f"{unanswered} of the messages got no answer")


def _lines(remembers: bool) -> Iterator[str]:
    if typed := sys.stdin.isatty():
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
    parser.add_argument("file", help="A table, JSON, Parquet, or text with a prompt in each line.")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="A new .csv, .xlsx, .jsonl or .parquet file."
    )
    *settings, args = parser.parse(argv)
    job = PredictionJob(args.model, args.file, settings, parser.given)
    tune_process()
    count = predict_file(job, args.out)
    show(f"Wrote {counted(count, 'row')} to {args.out}")


@command
def evaluate_command(argv: Sequence[str]) -> None:
    """Measure models side by side, with the scores that suit the data: labels, JSON, text, pairs or stories."""
    from sprout_hf.evaluation import compare  # `predict` and `chat` need none of it

    parser = Parser("evaluate", evaluate_command.__doc__, *compare.SETTINGS)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    *settings, args = parser.parse(argv)
    tune_process()
    show(f"\n{compare.compare(args.models, settings, parser.given, args.config)!r}")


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
    from sprout_hf.playground.conversation import Contender
    from sprout_hf.playground.files import Corrections, Votes
    from sprout_hf.playground.page import Page
    from sprout_hf.playground.ranking import rank_rows, read_review_rows

    votes, corrections = Votes(args.votes), Corrections(args.corrections)
    stated = StatedTask(replace(options, system=None))  # the page holds the system message, so that a vote has it
    tasks = {name: stated.override(load_task(name)) for name in args.models}
    rows = []
    if file_options:
        if args.corrections.resolve() == Path(args.file).resolve():
            parser.error(f"{args.file} is never changed, so choose another --corrections")
        rows = read_review_rows(args.file, args.columns, file_options, options, tasks[args.models[0]])
        tune_process()
    greedy, contenders = sampling.greedy_by_default(parser.given), []
    for name, task in tasks.items():
        model = LocalModel.load(name, device_options, task, options.constrain)
        contenders.append(Contender(name, model, greedy if task.has_one_answer else sampling))
    ranked = rank_rows(rows, contenders[0].name, contenders[0].model, greedy, args.corrections) if rows else []
    page = Page(contenders, votes, corrections, options.system or "", ranked)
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
        "--host", default="127.0.0.1", help=f"Any other than loopback needs a key: {_KEY_VARIABLE}, or a new one."
    )
    parser.add_argument("--root", type=Path, default=Path("runs/tinker"), metavar="DIR", help="Where states are saved.")
    parser.add_argument("--session_timeout", type=float, default=300, help="Seconds of silence that end a session.")
    device_options, args = parser.parse(argv)
    if not args.session_timeout > 0:
        parser.error("--session_timeout must be above 0")
    if not all(map(find_spec, ("fastapi", "uvicorn", "tinker"))):
        raise SproutError("the server needs its extra: pip install 'sprout-hf[tinker]'")
    import uvicorn

    from sprout_hf.server.app import create_app, is_loopback
    from sprout_hf.server.service import Service
    from sprout_hf.server.sessions import Sessions, Store

    tune_process()
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        key = _key(required=not is_loopback(address))
        service = Service(Store(args.root, args.models, device_options), Sessions(args.session_timeout, release_memory))
        host = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
        show(f"Serving {', '.join(args.models)}. States are saved in {args.root}. Where your program runs, set:\n")
        variables = {"TINKER_BASE_URL": f"http://{host}:{port}", "TINKER_API_KEY": key or "tml-local"}
        for name, value in variables.items():
            show(f'$env:{name}="{value}"' if sys.platform == "win32" else f"export {name}={value}")
        show("\nCtrl-C stops it.")
        options = {"log_level": "warning", "timeout_keep_alive": 120, "timeout_graceful_shutdown": 2}
        uvicorn.Server(uvicorn.Config(create_app(service, key), **options)).run([listener])  # type: ignore[arg-type]


def _listen(host: str, port: int) -> socket.socket:
    with as_sprout_error(f"cannot listen on {host}, port {port}"):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer would wait 40 ms
    return listener


def _key(required: bool) -> str | None:
    """Return the API key from the environment, or a new one if the server needs one."""
    if not (key := os.environ.get(_KEY_VARIABLE)):
        return f"tml-{secrets.token_hex(24)}" if required else None
    if not key.startswith("tml-") or len(key) < _SHORTEST_KEY:
        raise SproutError(f"{_KEY_VARIABLE} must start with tml- and have at least {_SHORTEST_KEY} characters")
    return key
