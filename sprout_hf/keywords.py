"""Turn the keyword arguments of the Python API into the commands' settings, and their messages into Python's words."""

import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Literal, cast, get_args, get_origin

import pandas as pd
from datasets import Dataset

from sprout_hf.data.columns import columns_option
from sprout_hf.data.records import InMemory
from sprout_hf.display import SHOW_PROGRESS, MessageHandler
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory

Data = str | Path | pd.DataFrame | Dataset | Collection

_DATA_SETTINGS = ("validation", "exclude", "replay_dataset", "examples", "baseline_data", "stories")
_KEYWORDS = {"use_peft": "lora", "model_name_or_path": "model", "dataset_name": "data", "prompts": "data"}
_KEYWORDS |= {"num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size"}
_SWITCHES = ("lora", "resume", "strict", "overwrite", "packing")
# A flag, with its value if it has one. A flag directly after a quotation mark is the user's text, and is left alone.
_FLAG = re.compile(
    r"--columns (?P<columns>'\w+=[^']*'|\w+=\S*[^\s,;.])"
    r"|--(?P<text_flag>output_dir|split_by) (?P<text>(?!is )\S*[^\s,;.])"
    r"|(?<![\w'\"-])--(?P<name>[a-z]\w+)(?: (?P<value>true|false|\d[\d.e-]*)\b)?"
)


def as_data(data: object, name: str = "the given data") -> str:
    """Return a path as text, and rows in memory under `name`. Rows that are strings become prompts."""
    if isinstance(data, str | Path):
        return str(data)
    if isinstance(data, pd.DataFrame):
        with as_sprout_error("cannot read the DataFrame"):
            # As in a CSV file, a date has no needless time, and whole numbers beside a blank cell are no floats.
            dates = {column: data[column].astype("string") for column in data.select_dtypes(["datetime", "datetimetz"])}
            floats = data.select_dtypes("float")
            cells = data.copy(deep=False)
            for column, values in (dates | dict(floats.loc[:, floats.isna().any()].convert_dtypes().items())).items():
                cells[column] = values.array
            text = cells.to_json(orient="records", double_precision=15, date_format="iso", default_handler=str)
        return InMemory.of(name, json.loads(text))
    if isinstance(data, Dataset):
        return InMemory.of(name, cast(Collection, data))
    if not isinstance(data, Collection) or isinstance(data, Mapping | bytes):
        raise SproutError(f"data must be a path, a list of rows, a DataFrame or a Dataset, not {type(data).__name__}")
    return InMemory.of(name, [row if isinstance(row, dict | list) else {"prompt": row} for row in data])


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
    if unknown := sorted(values.keys() - set().union(*accepted.values())):
        raise SproutError(f"{command} has no setting {', '.join(map(repr, unknown))}")
    for field in (field for cls in classes for field in fields(cls) if field.name in values):
        literals = [kind for kind in (field.type, *get_args(field.type)) if get_origin(kind) is Literal]
        if literals and values[field.name] not in (choices := get_args(literals[0])):
            raise SproutError(f"{field.name} is one of {', '.join(map(repr, choices))}, not {values[field.name]!r}")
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
    return str(value) if isinstance(value, Path) else value


def in_keywords(message: str) -> str:
    """Rewrite the flags in a message as keyword arguments. A command that it suggests stays as it is."""

    def keyword(flag: re.Match[str]) -> str:
        if flag["columns"]:
            pairs = (pair.partition("=") for pair in flag["columns"].strip("'").split(","))
            return f"columns={ {name: column for name, _, column in pairs} }"
        if flag["text_flag"]:
            return f"{flag['text_flag']}={flag['text']!r}"
        name = _KEYWORDS.get(flag["name"], flag["name"])
        value = flag["value"] or ("true" if name in _SWITCHES else "")
        return f"{name}={value.capitalize()}" if value else f"`{name}`"

    text, *command = re.split(r"(?=\bsprout [a-z]+ )", message, maxsplit=1)
    return _FLAG.sub(keyword, text) + "".join(command)


class _Silence(logging.NullHandler):
    """Drops messages. With no handler at all, `logging` would print the warnings itself."""


def _has_set_up_logging(logger: logging.Logger) -> bool:
    """Return whether messages have a place to go. A quiet call in another thread does not count."""
    is_handled = any(not isinstance(handler, _Silence) for handler in logger.handlers)
    return is_handled or (logger.propagate and logging.getLogger().hasHandlers())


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
        with if_out_of_memory("use a smaller model, or dtype='bfloat16'"):
            yield
    except (SproutError, OSError) as error:
        raise SproutError(in_keywords(str(error))) from None
    finally:
        SHOW_PROGRESS.reset(shown)
        logger.removeHandler(handler)
        if speaks:
            logger.setLevel(level)
