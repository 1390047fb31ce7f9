"""The records that every reader yields, helpers to read their cells, and the counts and notes about dropped data."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from sprout_hf.display import counted, listed

MAX_RECORD_CHARS = 16_000_000
MAX_JSON_DEPTH = 32
TOO_DEEP = f"JSON nested more than {MAX_JSON_DEPTH} levels deep"

Row = dict[str, Any]
Message = dict[str, Any]  # `role` and `content`, and perhaps tool calls, reasoning, a `name` or a `weight`


class UnusableRecord(Exception):
    """A record cannot be used. `cause` explains why to the user, and `reason` is the key that it is counted under."""

    def __init__(self, cause: str, reason: str = "malformed", text: str | None = None) -> None:
        """Pass the raw line as `text` if the record could not be split into cells."""
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason
        # This holds as much of the record as could be read, under the file's column names.
        self.written: Row = {} if text is None else {"unread_text": text}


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


class InMemory(str):
    """A value that Python has passed where a command takes a file's name. Its text is what messages call it."""

    value: Collection

    @classmethod
    def of(cls, name: str, value: Collection) -> Self:
        named = cls(name)
        named.value = value
        return named

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # `asdict` would copy every row


@dataclass(frozen=True, slots=True)
class Note:
    """A remark to the user about a file or a row. Nothing is dropped because of it."""

    text: str
    example: str = ""


Entry = tuple[int, Row | UnusableRecord | Note]  # the number is the line on which the record starts


@dataclass(frozen=True, slots=True)
class Record:
    """A row, an unusable row or a note, with its place in a file. In Arrow data, `line` is the row's number."""

    file: str
    line: int
    value: Row | UnusableRecord | Note
    progress: float = 0.0  # the share of its file that has been read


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


class Number(str):
    """A number from a JSON file, kept as the text that was written, so that `1.50` stays `1.50`."""


class ClassName(str):
    """The name of a value in a `ClassLabel` column. A reward, and a label of true or false, need its `number`."""

    number: int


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


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


# An example is stored as JSON in one column, since Arrow would force one type and one set of keys on each real column.
EXAMPLE_COLUMN, SOURCE_COLUMN = "reward_case", "reward_source"

# A value that JSON cannot hold is stored as `{_TAG: [type name, text]}`.
_TAG = "__not_json__"
_REVIVERS: dict[str, Callable[[str], object]] = {
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime, time)},
    "Decimal": Decimal,
    "bytes": bytes.fromhex,
}


@dataclass(frozen=True)
class Example:
    """What a reward function may need beside a prompt: the record's columns and its reference answer."""

    record: Row = field(default_factory=dict)
    as_text: bool = True  # the prompt is a string in the file, so TRL would pass strings to a reward function
    answer: str | None = None
    source: str = ""  # the file and line

    @classmethod
    def of(cls, row: Row) -> Self:
        """Read the example that `as_columns` stored in `row`, or return an empty one."""
        if not row.get(EXAMPLE_COLUMN):
            return cls()
        record, as_text, answer = json.loads(row[EXAMPLE_COLUMN], object_hook=_revive)
        return cls(record, as_text, answer, row[SOURCE_COLUMN])

    def as_columns(self) -> Row:
        return {
            EXAMPLE_COLUMN: json.dumps([_for_json(self.record), self.as_text, self.answer]),
            SOURCE_COLUMN: self.source,
        }


def _for_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return _for_json(value.tolist())
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, ClassName):
        return value.number
    if isinstance(value, str | int | float | None):
        return value
    kind = next((cls.__name__ for cls in type(value).__mro__ if cls.__name__ in _REVIVERS), None)
    return {_TAG: [kind, value.hex() if isinstance(value, bytes) else str(value)]} if kind else str(value)


def _revive(value: Row) -> object:
    return _REVIVERS[value[_TAG][0]](value[_TAG][1]) if _TAG in value else value


@dataclass(frozen=True)
class Drop:
    """A record that was dropped: where it is, and why."""

    split: str
    file: str
    line: int
    reason: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}"

    def as_dict(self) -> dict[str, str | int]:
        return asdict(self)


@dataclass
class Counts:
    """How many records of a split were read, kept and dropped."""

    source: int = 0
    kept: int = 0
    assistant_tokens: int | None = None  # unknown without a tokenizer
    reasons: Counter[str] = field(default_factory=Counter)
    first_drops: dict[str, Drop] = field(default_factory=dict)  # the first drop for each reason

    def stats(self) -> dict[str, int | None]:
        """Return the original Sprout's six counts, which group drops into three reasons, and any unwanted rows."""
        repeats = ("duplicate", "excluded", "overruled", "undecided", "trained")
        duplicate = sum(self.reasons[reason] for reason in repeats)
        unwanted = {
            reason: self.reasons[reason] for reason in ("labelled_false", "untrained") if reason in self.reasons
        }
        return {
            "source": self.source,
            "malformed": self.reasons.total() - duplicate - self.reasons["over_context"] - sum(unwanted.values()),
            "duplicate": duplicate,
            "over_context": self.reasons["over_context"],
            "kept": self.kept,
            "assistant_tokens": self.assistant_tokens,
            **unwanted,
        }

    def describe_drops(self) -> list[str]:
        return [f"{count:,} {reason} (first: {self.first_drops[reason]})" for reason, count in self.reasons.items()]


_MAX_LISTED_FIELDS = 40


class Notes:
    """The remarks for the user about files and rows, including which fields were not used."""

    def __init__(self, general: Iterable[str] = ()) -> None:
        self.general = list(general)
        self._unused: dict[str, set[str]] = {}
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._file_notes: dict[tuple[str, str], str] = {}

    def add_to_file(self, file: str, note: Note) -> None:
        self._file_notes.setdefault((file, note.text), note.example)

    def add_unused(self, file: str, fields: Collection[str]) -> None:
        self._unused.setdefault(file, set()).update(fields)

    def add(self, file: str, line: int, notes: Iterable[Note]) -> None:
        for text, example in {note.text: note.example for note in notes}.items():
            self._counts[text] += 1
            self._firsts.setdefault(text, f"{file}, line {line}" + (f": {example}" if example else ""))

    def lines(self) -> list[str]:
        """Return one line for each remark, even if it applies to several files or rows."""
        remarks: dict[str, list[str]] = {}
        for (file, text), example in self._file_notes.items():
            remarks.setdefault(f"{text} (first: {example})" if example else text, []).append(file)
        for file, unused in self._unused.items():
            remarks.setdefault(f"unused: {listed(sorted(unused), _MAX_LISTED_FIELDS)}", []).append(file)
        lines = self.general + [f"{listed(files, 1)}: {text}" for text, files in remarks.items()]
        for text, count in self._counts.items():
            lines.append(f"{counted(count, 'row')}: {text} (first: {self._firsts[text]})")
        return lines
