"""Show a Python call's messages and raise its errors, with keyword arguments in place of flags."""

import logging
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial

from transformers.utils.logging import set_tqdm_hook

from sprout_hf.errors import SproutError, if_out_of_memory
from sprout_hf.utils.display import SHOW_PROGRESS, MessageHandler

KEYWORDS = {"use_peft": "lora", "model_name_or_path": "model", "dataset_name": "data", "prompts": "data"}
_SWITCHES = ("lora", "resume", "strict", "overwrite", "packing")
_IS_QUIET = ContextVar("_IS_QUIET", default=False)
KNOWN_SETTINGS: set[str] = set()  # of the calls so far; any other flag is another program's, or the user's text
_MESSAGE_PART = re.compile(
    r"""
    # A quotation is the user's text, and a suggested command is for the shell, so both are passed over.
      (?<!\w) (?: '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" ) (?!\w)
    | \bsprout\ [a-z]+\ .*
    # A flag is a word of its own, and not a part of a file's name.
    | (?<![^\s(]) (?:
          --columns\ (?P<columns> '\w+=[^']*'(?:"'"'[^']*')* | \w+=\S*[^\s,;.] )
        | --resume\ --output_dir\ (?P<folder> .+ )
        | --split_by\ (?P<split_by> prompt|row )\b
        | --(?P<name> [a-z]\w+ ) (?! [\w/\\-] | \.\w ) (?: \ (?P<value> true|false|\d[\d.e-]* )\b )?
    )
    """,
    re.VERBOSE | re.DOTALL,
)


def in_keywords(message: str, keywords: Mapping[str, str] = KEYWORDS) -> str:
    """Rewrite the flags in a message as keyword arguments. A command that it suggests stays as it is."""
    return _MESSAGE_PART.sub(partial(_as_keyword, keywords), message)


def _as_keyword(keywords: Mapping[str, str], part: re.Match[str]) -> str:
    if part["columns"]:
        option = part["columns"]
        if option.startswith("'"):
            (option,) = shlex.split(option)
        return f"columns={dict(pair.split('=', 1) for pair in re.split(r',(?=[^,=]*=)', option))}"
    if part["folder"]:
        return f"resume=True output_dir={part['folder']!r}"
    if part["split_by"]:
        return f"split_by={part['split_by']!r}"
    if part["name"] not in KNOWN_SETTINGS:
        return part[0]
    name = keywords.get(part["name"], part["name"])
    value = part["value"] or ("true" if name in _SWITCHES else "")
    return f"{name}={value.capitalize()}" if value else f"`{name}`"


class _Silence(logging.NullHandler):
    """Drops messages. With no handler at all, `logging` would print the warnings itself."""


def _has_set_up_logging(logger: logging.Logger) -> bool:
    """Return whether messages have a place to go. A quiet call in another thread does not count."""
    is_handled = any(not isinstance(handler, _Silence) for handler in logger.handlers)
    return is_handled or (logger.propagate and logging.getLogger().hasHandlers())


@contextmanager
def _without_transformers_bars() -> Iterator[None]:
    """Hide the bars of loading and saving weights, for this call and not for the application's other threads."""

    def make_bar(factory: Callable[..., object], args: tuple, options: dict[str, object]) -> object:
        options = options | {"disable": True} if _IS_QUIET.get() else options
        return earlier_hook(factory, args, options) if earlier_hook else factory(*args, **options)

    earlier_hook, was_quiet = set_tqdm_hook(make_bar), _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(was_quiet)
        set_tqdm_hook(earlier_hook)


@contextmanager
def python_call(progress: bool | None = None, keywords: Mapping[str, str] = KEYWORDS) -> Iterator[None]:
    """Raise what the user can fix as a `SproutError` in Python's words.

    With `progress`, show bars and messages. If it is False, show none, and if None, leave warnings to `logging`.
    An application that has set up logging gets the messages there. `keywords` has those that differ from their flags.
    """
    logger = logging.getLogger("sprout_hf")
    level, speaks = logger.level, progress and not _has_set_up_logging(logger)
    handler = MessageHandler(partial(in_keywords, keywords=keywords)) if speaks else _Silence()
    shown = SHOW_PROGRESS.set(bool(progress))
    if progress is not None:
        logger.addHandler(handler)
    if speaks:
        logger.setLevel(logging.INFO)
    try:
        bars = _without_transformers_bars() if progress is False else nullcontext()
        with bars, if_out_of_memory("use a smaller model, or dtype='bfloat16'"):
            yield
    except (SproutError, OSError) as error:
        raise SproutError(in_keywords(str(error), keywords)) from None
    finally:
        SHOW_PROGRESS.reset(shown)
        logger.removeHandler(handler)
        if speaks:
            logger.setLevel(level)
