"""Turn the keyword arguments of the Python API into the commands' settings, and their messages into Python's words."""

import csv
import io
import logging
import math
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import fields
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, cast, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.utils.logging import set_tqdm_hook

from sprout_hf.data.columns import columns_option
from sprout_hf.data.records import InMemory, Number, Row, as_text
from sprout_hf.display import SHOW_PROGRESS, MessageHandler
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory

Data = str | Path | pd.DataFrame | Dataset | Collection

_PLAIN = str | bytes | int | np.integer | np.bool_ | None
_STRUCTURE = dict | list | tuple | set | frozenset | np.ndarray

_DATA_SETTINGS = ("validation", "exclude", "replay_dataset", "examples", "baseline_data", "stories")
_KEYWORDS = {"use_peft": "lora", "model_name_or_path": "model", "dataset_name": "data", "prompts": "data"}
_KEYWORDS |= {"num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size", "device_name": "device"}
_SWITCHES = ("lora", "resume", "strict", "overwrite", "packing")
_LONGEST_VALUE = 40  # characters of a wrong value that a message repeats
# A setting's annotation describes its flag. From Python, these settings also take other types.
_ALSO_TAKEN: dict[str, tuple[object, ...]] = {
    "reward": (Callable, list[str | Callable]),
    "reward_funcs": (Callable, list[str | Callable]),
    "choices": (list,),
    "run_name": (int,),
    "resume_from_checkpoint": (bool,),
    "scale_rewards": (bool,),
    "fsdp": (bool, list),
    "accelerator_config": (AcceleratorConfig,),
}
_IS_QUIET = ContextVar("_IS_QUIET", default=False)
_KNOWN_SETTINGS: set[str] = set()  # of the calls so far; any other flag is another program's, or the user's text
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


def as_data(data: object, name: str = "the given data") -> str:
    """Return a path as text, and rows in memory under `name`. Rows that are strings become prompts."""
    if isinstance(data, str | Path):
        return str(data)
    if isinstance(data, pd.DataFrame):
        with as_sprout_error("cannot read the DataFrame"):
            return InMemory.of(name, _rows_of(data))
    if isinstance(data, pd.Series):
        with as_sprout_error("cannot read the Series"):
            pairs = zip(data, _cells_of(data), strict=True)
        return InMemory.of(name, [cell if isinstance(own, dict | list) else {"prompt": cell} for own, cell in pairs])
    if isinstance(data, Dataset):
        return InMemory.of(name, cast(Collection, data))
    if not isinstance(data, Collection) or isinstance(data, Mapping | bytes):
        raise SproutError(f"data must be a path, a list of rows, a DataFrame or a Dataset, not {type(data).__name__}")
    return InMemory.of(name, [row if isinstance(row, dict | list) else {"prompt": row} for row in data])


def _rows_of(frame: pd.DataFrame) -> list[Row]:
    columns = {str(name): _cells_of(column) for name, column in frame.items()}
    if len(columns) < len(frame.columns):
        raise ValueError("two of its columns have the same name")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _cells_of(column: pd.Series) -> list[object]:
    """Return cells that read as those of the column's CSV file do, so that a model gets one prompt from both."""
    is_blank = column.isna().tolist()
    cells = [None if blank else cell for cell, blank in zip(column, is_blank, strict=True)]
    # pandas holds whole numbers as floats only because one of them is missing.
    if any(is_blank) and all(cell is None or _is_whole(cell) for cell in cells):
        return [None if cell is None else int(cell) for cell in cells]
    # How a date or a float is written depends on its dtype and on the rest of its column, so pandas is asked.
    places = [place for place, cell in enumerate(cells) if not isinstance(cell, _PLAIN | _STRUCTURE)]
    written = column.iloc[places].to_csv(index=False, header=False, chunksize=len(column) + 1)
    texts = {place: text for place, (text,) in zip(places, csv.reader(io.StringIO(written)), strict=True)}
    return [_as_cell(cell, texts.get(place)) for place, cell in enumerate(cells)]


def _is_whole(cell: object) -> bool:
    return isinstance(cell, float | np.floating) and float(cell).is_integer() and abs(float(cell)) < 2**63


def _as_cell(value: object, text: str | None = None) -> object:
    """Return a cell, or an item inside one, as values that JSON has. `text` is how pandas writes it."""
    if isinstance(value, dict):
        return {str(key): _as_cell(item) for key, item in value.items()}
    if isinstance(value, _STRUCTURE):
        return [_as_cell(item) for item in value]
    if pd.isna(value) is True:
        return None
    if isinstance(value, bytes):
        return as_text(value)
    if isinstance(value, _PLAIN):
        return value.item() if isinstance(value, np.generic) else value
    text = text or str(value)
    if isinstance(value, float | np.floating | Decimal):
        # A `Number` keeps a spelling that no float has, such as 1.50.
        return float(text) if str(float(text)) == text or not math.isfinite(value) else Number(text)
    return text


def as_several(data: object) -> str | list[str]:
    """Like `as_data`, but a list that holds paths, frames or datasets, and no rows, stands for all of its items."""
    items = data if isinstance(data, list | tuple) else []
    if any(isinstance(item, str | Path | pd.DataFrame | Dataset) for item in items) and dict not in map(type, items):
        return [as_data(item, f"data[{index}]") for index, item in enumerate(items)]
    return as_data(data)


def build_settings(command: str, classes: Sequence[type], given: Mapping[str, object]) -> list:
    """Return an instance of each dataclass, from the values that were `given` and are not None."""
    values = {key: _as_setting(key, value) for key, value in given.items() if value is not None}
    accepted = {cls: {field.name for field in fields(cls) if field.init} for cls in classes}
    _KNOWN_SETTINGS.update(*accepted.values(), _KEYWORDS.values())
    if unknown := sorted(values.keys() - set().union(*accepted.values())):
        raise SproutError(f"{command} has no setting {', '.join(map(repr, unknown))}")
    for cls, names in accepted.items():
        annotations = get_type_hints(cls)  # `HfArgumentParser` narrows the `type` of each field that it has parsed
        for name in sorted(names & values.keys()):
            values[name] = checked(name, values[name], annotations[name])
    with as_sprout_error("bad settings"):
        return [cls(**{key: values[key] for key in names & values.keys()}) for cls, names in accepted.items()]


def _as_setting(key: str, value: object) -> object:
    if key in _DATA_SETTINGS:
        return as_data(value, f"the data of {key}")
    if key == "columns" and not isinstance(value, str):
        if not isinstance(value, Mapping):
            raise SproutError('columns must be a dict, such as {"prompt": "Message", "completion": "Team"}')
        return columns_option(value)
    if key in ("tools", "schema") and isinstance(value, list | dict):
        return InMemory.of(f"the given {key}", value)
    if key in ("tools", "schema") and not isinstance(value, str | Path):
        raise SproutError(f"{key} must be a path or a {'list' if key == 'tools' else 'dict'}, not {_described(value)}")
    if key == "metric" and isinstance(value, str | Path):
        return [str(value)]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Path | torch.device):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def checked(name: str, value: object, annotation: object) -> object:
    """Return a setting's value, or refuse one whose type its `annotation` does not allow."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if int in kinds and isinstance(value, float) and value.is_integer():
        return int(value)
    is_empty = isinstance(value, int | str | list | dict) and not value
    if is_empty and NoneType in kinds and int not in kinds and float not in kinds:  # it is as good as None
        return value
    if any(_fits(value, kind) for kind in (*kinds, *_ALSO_TAKEN.get(name, ()))):
        return value
    name = _KEYWORDS.get(name, name)
    if get_origin(kinds[0]) is Literal:
        raise SproutError(f"{name} is one of {', '.join(map(repr, get_args(kinds[0])))}, not {_described(value)}")
    wanted = dict.fromkeys(_kind_name(kind) for kind in kinds if kind is not NoneType)
    raise SproutError(f"{name} must be {' or '.join(wanted)}, not {_described(value)}")


def _fits(value: object, kind: object) -> bool:
    origin = get_origin(kind) or kind
    if origin is Literal:
        return isinstance(value, str | int) and value in get_args(kind)
    if origin is bool:
        return isinstance(value, int) and value in (0, 1)
    if origin is float:
        return isinstance(value, Real)
    if origin is dict:
        return isinstance(value, Mapping)
    if origin is list:
        item_kinds = get_args(kind) or (object,)
        if isinstance(value, str):  # one name stands for a list of it
            return str in item_kinds
        if isinstance(value, Mapping | bytes) or not isinstance(value, Collection):
            return False
        return all(_fits(item, item_kinds[0]) for item in value)
    if origin is str:
        return isinstance(value, str | Path)
    if get_origin(kind) is UnionType:
        return any(_fits(value, option) for option in get_args(kind))
    return not isinstance(origin, type) or isinstance(value, origin)


def _kind_name(kind: object) -> str:
    if kind == list[str]:
        return "a list of strings"
    if kind == list[float]:
        return "a list of numbers"
    names: dict[object, str] = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
    return names.get(kind, f"a {getattr(get_origin(kind) or kind, '__name__', kind)}")


def _described(value: object) -> str:
    """Return a short value as it is, and name the type of any other, so that the message stays one line."""
    text = repr(value)
    if len(text) <= _LONGEST_VALUE and "\n" not in text and "<" not in text:
        return text
    if isinstance(value, list | tuple) and value:
        return f"a list that holds {' and '.join(sorted({type(item).__name__ for item in value}))}"
    return f"a {'class' if isinstance(value, type) else type(value).__name__}"


def in_keywords(message: str) -> str:
    """Rewrite the flags in a message as keyword arguments. A command that it suggests stays as it is."""
    return _MESSAGE_PART.sub(_as_keyword, message)


def _as_keyword(part: re.Match[str]) -> str:
    if part["columns"]:
        option = part["columns"]
        if option.startswith("'"):
            (option,) = shlex.split(option)
        return f"columns={dict(pair.split('=', 1) for pair in re.split(r',(?=[^,=]*=)', option))}"
    if part["folder"]:
        return f"resume=True output_dir={part['folder']!r}"
    if part["split_by"]:
        return f"split_by={part['split_by']!r}"
    if part["name"] not in _KNOWN_SETTINGS:
        return part[0]
    name = _KEYWORDS.get(part["name"], part["name"])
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
def python_call(progress: bool | None = None) -> Iterator[None]:
    """Raise what the user can fix as a `SproutError` in Python's words.

    With `progress`, show bars and messages. If it is False, show none, and if None, leave warnings to `logging`.
    An application that has set up logging gets the messages there.
    """
    logger = logging.getLogger("sprout_hf")
    level, speaks = logger.level, progress and not _has_set_up_logging(logger)
    handler = MessageHandler(in_keywords) if speaks else _Silence()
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
        raise SproutError(in_keywords(str(error))) from None
    finally:
        SHOW_PROGRESS.reset(shown)
        logger.removeHandler(handler)
        if speaks:
            logger.setLevel(level)
