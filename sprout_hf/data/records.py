"""The records that every reader yields, and helpers to read their cells."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sprout_hf.tokenization.examples import ClassName, Number
from sprout_hf.tokenization.rows import Note, Row, UnusableRecord

MAX_RECORD_CHARS = 16_000_000
MAX_JSON_DEPTH = 32
TOO_DEEP = f"JSON nested more than {MAX_JSON_DEPTH} levels deep"


class Renamed(dict):
    """A record with normalised keys, which keeps the file's spelling of them in `names`."""

    __slots__ = ("names",)
    names: Sequence[str]


def with_names(row: Row, names: Sequence[str]) -> Row:
    renamed = Renamed(row)
    renamed.names = names
    return renamed


def as_written(record: Row | UnusableRecord) -> Row:
    """Return the record with its keys spelt as in its file."""
    if isinstance(record, UnusableRecord):
        return record.written
    return dict(zip(record.names, record.values(), strict=False)) if isinstance(record, Renamed) else record


Entry = tuple[int, Row | UnusableRecord | Note]  # the number is the line on which the record starts


@dataclass(frozen=True, slots=True)
class Record:
    """A row, an unusable row or a note, with its place in a file. In Arrow data, `line` is the row's number."""

    file: str
    line: int
    value: Row | UnusableRecord | Note
    progress: float = 0.0  # the share of its file that has been read


class SourcedRow(NamedTuple):
    """One of TRL's rows, with the split that it belongs to and the record that it came from."""

    split: str
    record: Record
    row: Row

    def placed(self) -> tuple[str, str, int, Row]:
        """Return the split, the file, the line and the row, as `load_splits` takes them."""
        return self.split, self.record.file, self.record.line, self.row


# Returns the rows that take a row's place. It raises `UnusableRecord` to have the row's record dropped and counted.
Transform = Callable[[SourcedRow], list[Row]]


@lru_cache(maxsize=1 << 16)
def normalise_key(key: object) -> str:
    """Normalise a column name, so that `" Random Sentence"` and `"random_sentence"` are the same column."""
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def as_row(value: object) -> Row | UnusableRecord:
    """Return a parsed value as a row with normalised keys. A bare list of objects is read as a conversation."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return {"messages": value}
    if not isinstance(value, dict):
        return UnusableRecord("the record is neither an object nor a list of messages", text=str(value))
    row = {normalise_key(key): cell for key, cell in value.items()}
    if len(row) < len(value):
        problem = UnusableRecord(f"two keys differ only in case or spacing: {list(value)}")
        problem.written = value
        return problem
    return row if row.keys() == value.keys() else with_names(row, list(value))


class Formatted(str):
    """A workbook's number as its cell shows it. `exact` has the digits that the format has rounded away."""

    exact: str


DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)  # allows raw tabs and newlines


class Fields:
    """The fields of a record or a message while it is read. Those that are never taken are reported as unused."""

    def __init__(self, values: Row, unused: set[str], kind: str = "column") -> None:
        self.left = {key: value for key, value in values.items() if not is_missing(value)}
        self.unused, self._kind = unused, kind

    def first(self, *names: str) -> str | None:
        """Return the first of `names` whose value is not blank, or else the first that is present."""
        present = [name for name in names if name in self.left]
        return next((name for name in present if not is_blank(self.left[name])), present[0] if present else None)

    def take(self, *names: str) -> Any:
        """Remove and return the value of the field that `first` picks, or return None if there is none."""
        name = self.first(*names)
        value = None if name is None else self.left.pop(name)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def close(self) -> None:
        """Add the non-blank fields that were never taken to `unused`."""
        self.unused.update(f"{self._kind} {key!r}" for key, value in self.left.items() if not is_blank(value))


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else isinstance(value, list | dict) and not value


_FLAGS = {"true": True, "false": False, "yes": True, "no": False}
_BITS = {"1": True, "0": False, "1.0": True, "0.0": False}


def as_flag(value: object, bits: bool = True) -> bool | None:
    """Read true/false or yes/no, and with `bits` also 1/0. Return None for any other value."""
    word = str(value.number if isinstance(value, ClassName) else value).strip().lower()
    return _FLAGS.get(word, _BITS.get(word) if bits else None)


def as_text(value: object) -> str:
    """Return a cell as text. A list, dict or bool becomes JSON, and a missing value becomes an empty string."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, dict | list | tuple | bool):
        return _json_text(value)
    return "" if is_missing(value) else str(value)


def _json_text(value: object) -> str:
    """Serialise like `json.dumps`, but keep a `Number` as it was written, and accept NumPy and pandas values."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(str(key))}: {_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    if isinstance(value, Number):
        return str(value)
    value = value.item() if isinstance(value, np.generic) else value
    return json.dumps(None if is_missing(value) else value, ensure_ascii=False, default=str)


def as_structure(value: object, name: str) -> Any:
    """Convert a cell to plain JSON values, parsing it first if it is text. `name` is for error messages."""
    if isinstance(value, str):
        value = parse_cell(value, name) if value.strip() else None
    try:
        return json.loads(_json_text(value))
    except ValueError as error:
        raise UnusableRecord(f"{name} is not valid JSON: {error}") from error


def parse_json(text: str) -> object:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UnusableRecord(f"invalid JSON at column {error.colno}: {error.msg}") from error
    except RecursionError as error:
        raise UnusableRecord(TOO_DEEP) from error


def parse_cell(text: str, name: str) -> object:
    """Parse JSON, or a list as pandas writes it to CSV: a Python literal, which lacks commas if it came from NumPy."""
    try:
        return parse_json(text)
    except UnusableRecord as problem:
        try:
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", text.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise UnusableRecord(f"{name} has {problem.cause}") from problem
