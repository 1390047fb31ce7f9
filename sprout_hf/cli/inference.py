"""The commands that run a model: generate, chat, predict, playground and tinker-server. None imports TRL."""

import difflib
import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser, greedy_by_default, release_memory, tune_process
from sprout_hf.cli.console import command, show
from sprout_hf.data.formats import message
from sprout_hf.data.records import Message, UnusableRecord
from sprout_hf.data.settings import DataOptions, FileOptions
from sprout_hf.data.stated import StatedTask
from sprout_hf.data.stories import split_words, story_instruction
from sprout_hf.data.task import Task
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.examples import DEFAULT_EXAMPLES, read_examples
from sprout_hf.inference.models import AnswerOptions, LocalModel
from sprout_hf.inference.predict import PredictionJob, Requests, predict
from sprout_hf.inference.prompts import GUIDE_HELP, Prompt, Stream, required_by
from sprout_hf.inference.served import BASE_URL_HELP, ServedModel
from sprout_hf.loading.models import DeviceOptions, load_on_device, row_tokenizer_of
from sprout_hf.loading.tasks import load_task

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "SPROUT_TINKER_KEY"
_SHORTEST_KEY = 20
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "max_new_tokens", "seed")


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
    sampling = greedy_by_default(sampling, parser) if task.has_one_answer else sampling
    model = LocalModel.load(args.model, device_options, task, options.constrain)
    model.require_chat()
    answer_tokens = min(sampling.max_new_tokens or DEFAULT_NEW_TOKENS, model.row_tokenizer.max_length // 2)
    turns, unanswered, remembers = list[Message](), 0, args.history or not task.one_turn
    for line in _lines(remembers):
        if line.strip() == "/new":
            turns = []
            continue
        try:
            asked = _within_context(model, [*turns, message("user", line)], answer_tokens)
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


def _within_context(model: LocalModel, turns: list[Message], answer_tokens: int) -> list[Message]:
    """Drop the oldest exchanges until the prompt and an answer fit the context."""
    kept = turns
    while len(kept) > 1 and len(model.tokenize(Prompt(kept))) + answer_tokens > model.row_tokenizer.max_length:
        kept = kept[2:]
    if len(kept) < len(turns):
        logger.warning("Note: the context is full, so the model no longer sees the start of the conversation.")
    return kept


@command
def predict_command(argv: Sequence[str]) -> None:
    """Answer every row of a file, and write it again with a `prediction` column.

    After a stop, run the same line again.
    """
    parser = Parser("predict", predict_command.__doc__, FileOptions, AnswerOptions, Sampling, DeviceOptions)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument("file", type=Path, help="A table, JSON, Parquet, or text with a prompt in each line.")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="A new .csv, .xlsx, .jsonl or .parquet file."
    )
    parser.add_argument("--columns", help="Which columns to read, as in prompt=question. By default as in training.")
    parser.add_argument("--choices", nargs="+", metavar="A,B,C", help="Answer with one of these, and its probability.")
    parser.add_argument("--prediction_column", default="prediction", metavar="NAME", help="The new column's name.")
    parser.add_argument("--seed", type=int, default=0, help="The seed, if you sample.")
    parser.add_argument("--base_url", metavar="URL", help=BASE_URL_HELP.format("the model"))
    parser.add_argument(
        "--examples", metavar="FILE", help="Labelled rows for the prompt. They give the labels or schema."
    )
    parser.add_argument(
        "--max_examples",
        type=int,
        help=f"How many go into the prompt. By default {DEFAULT_EXAMPLES}, or one for each label.",
    )
    file_options, options, sampling, device_options, args = parser.parse(argv)
    words = args.choices or []
    choices = [word.strip() for word in (words[0].split(",") if len(words) == 1 else words)]
    if choices and (len(choices) < 2 or len(set(choices)) < len(choices) or not all(choices)):
        parser.error("--choices takes two or more different labels, as in a,b,c")
    if not args.prediction_column.strip():
        parser.error("--prediction_column needs a name")
    if choices and (unused := parser.given & {*_SAMPLING_FLAGS, "schema", "constrain", "base_url"}):
        parser.error(f"--choices takes the likeliest label, so it has no use for --{min(unused)}")
    if args.base_url and (unused := parser.given & {"device", "dtype"}):
        parser.error(f"the server runs the model, so --{min(unused)} has no use")
    if args.max_examples is not None and (args.max_examples < 1 or not args.examples):
        parser.error("--max_examples must be at least 1, and needs --examples")
    stated, turns = StatedTask(options), []
    task = stated.override(Task() if args.base_url else load_task(args.model))
    if args.examples:
        stating = {name: getattr(options, name) for name in ("system", "tools", "schema")}
        reading = DataOptions(columns=args.columns, validation_fraction=0, **vars(file_options), **stating)
        reading.from_other_file = True
        constrain = options.constrain if "constrain" in parser.given else bool(choices) or None
        examples = read_examples(args.examples, reading, task, args.max_examples, constrain)
        task, turns = examples.task, examples.turns
        logger.info("%s", examples.summary)
    _require_trained(choices, task.labels if task.kind == "labels" else [], complete=task.constrained)
    requests = Requests(args.file, args.columns, file_options, task, stated)
    tune_process()
    job = PredictionJob(task, greedy_by_default(sampling, parser), args.seed, choices, args.prediction_column, turns)
    served = partial(ServedModel, args.model, args.base_url, task, options.constrain)
    local = partial(LocalModel.load, args.model, device_options, task, options.constrain)
    count = predict(served if args.base_url else local, requests, args.out, job)
    show(f"Wrote {count:,} row{'s' * (count > 1)} to {args.out}")


def _require_trained(choices: Sequence[str], labels: Sequence[str], complete: bool) -> None:
    """Refuse a choice that is no trained label, since another spelling has other tokens and a meaningless probability.

    Where the run's list of `labels` is not `complete`, only a near miss is refused.
    """
    by_lower_case = {label.casefold(): label for label in labels}
    for choice in (choice for choice in choices if choice not in labels):
        if nearest := difflib.get_close_matches(choice.casefold(), by_lower_case, 1, 0 if complete else 0.9):
            raise SproutError(
                f"the model was not trained on {choice!r}; its nearest label is {by_lower_case[nearest[0]]!r}"
            )
        if choice.endswith(","):
            raise SproutError(f"the choice {choice!r} ends in a comma; write --choices a,b,c without spaces")


@command
def playground_command(argv: Sequence[str]) -> None:
    """Try models in a web page, two at a time. A vote for the better answer makes a pair for `sprout dpo`."""
    parser = Parser("playground", playground_command.__doc__, AnswerOptions, Sampling, DeviceOptions)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    parser.add_argument("--votes", type=Path, default="votes.jsonl", metavar="FILE", help="Votes are added to it.")
    parser.add_argument("--port", type=int, help="By default the first free one from 7860.")
    options, sampling, device_options, args = parser.parse(argv)
    if not find_spec("gradio"):
        raise SproutError("the playground needs Gradio: pip install gradio")
    if args.port is not None and not 0 < args.port < 2**16:
        parser.error("--port is from 1 to 65535")
    from sprout_hf.playground import Page, Votes

    votes = Votes(args.votes)
    stated = StatedTask(replace(options, system=None))  # the page holds the system message, so that a vote has it
    tasks = {name: stated.override(load_task(name)) for name in args.models}
    if any(task.has_one_answer for task in tasks.values()):
        sampling = greedy_by_default(sampling, parser)
    models = {name: LocalModel.load(name, device_options, task, options.constrain) for name, task in tasks.items()}
    page = Page(models, sampling, votes, options.system or "")
    try:
        show(f"Open {page.serve(args.port)} in a browser. Votes go to {args.votes}. Ctrl-C ends it.")
        while True:
            time.sleep(60)
    finally:
        page.blocks.close(verbose=False)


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
