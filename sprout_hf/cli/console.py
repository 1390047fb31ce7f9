"""What every command shares: its messages, the libraries' silence, and its exit status."""

import functools
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sprout_hf.errors import SproutError, if_a_process_is_lost, if_out_of_memory
from sprout_hf.utils.display import SHOW_PROGRESS, MessageHandler, printable

_NOISY_LOGGERS = (
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "bitsandbytes",
    "huggingface_hub",
    "evaluate",
)


def show(text: str = "", end: str = "\n") -> None:
    """Print `text`, with anything that could steer the terminal escaped."""
    print(printable(text), end=end, flush=True)  # noqa: T201


def command(function: Callable[[Sequence[str]], None]) -> Callable[..., None]:
    """Make `function(argv)` an entry point: what the user can fix ends it with one line and status 2."""

    @functools.wraps(function)
    def main(argv: Sequence[str] | None = None) -> None:
        try:
            with (
                _package_output_only(),
                if_out_of_memory("use a smaller model, or --dtype bfloat16"),
                if_a_process_is_lost(),
            ):
                function(sys.argv[1:] if argv is None else [str(word) for word in argv])
        except BrokenPipeError:  # as in `sprout generate | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (SproutError, OSError) as error:
            print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)  # noqa: T201
            sys.exit(2)
        except KeyboardInterrupt as interrupt:
            sys.exit(128 + getattr(interrupt, "signal", signal.SIGINT))

    return main


@contextmanager
def _package_output_only() -> Iterator[None]:
    """Show the package's messages, and unless SPROUT_VERBOSE is set, not the libraries' warnings and bars."""
    for stream in (sys.stdout, sys.stderr):
        # Windows gives redirected output a code page, which lacks most of what a model can write.
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=stream.encoding if chosen else "utf-8", errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    if "huggingface_hub.constants" in sys.modules:  # a recipe's imports came first
        sys.modules["huggingface_hub.constants"].HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]
    logger, handler = logging.getLogger("sprout_hf"), MessageHandler()
    level, handlers = logger.level, logger.handlers
    logger.handlers = [handler]
    speaks = os.environ.get("RANK", "0") == "0"
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    shown = SHOW_PROGRESS.set(speaks)
    try:
        with warnings.catch_warnings():
            if not os.environ.get("SPROUT_VERBOSE"):
                _silence_libraries()
            yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        SHOW_PROGRESS.reset(shown)


def _silence_libraries() -> None:
    warnings.simplefilter("ignore")
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    if "transformers" in sys.modules:
        from huggingface_hub.utils import enable_progress_bars
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        if sys.stdout.isatty():
            enable_progress_bars()  # downloads and uploads are long work
    if "datasets" in sys.modules:
        sys.modules["datasets"].disable_progress_bars()
