"""What every reader yields, how its cells are read, and how a record is refused and counted."""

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

MAX_RECORD_CHARS = 16_000_000
MAX_JSON_DEPTH = 32

Row = dict[str, Any]
Message = dict[str, Any]  # `role` and `content`, and perhaps tool calls, reasoning, a `name` or a `weight`

TOO_DEEP = f"JSON nested more than {MAX_JSON_DEPTH} levels deep"
_FLAGS = {"true": True, "false": False, "yes": True, "no": False}
_BITS = {"1": True, "0": False, "1.0": True, "0.0": False}

# A case is one column of text, since Arrow would give the cells of a real column one type, and its objects one shape.
EXAMPLE, SOURCE = "reward_case", "reward_source"

_TAG = "__not_json__"
_REVIVERS: dict[str, Callable[[str], object]] = {
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime, time)},
    "Decimal": Decimal,
    "bytes": bytes.fromhex,
}

_NAMED_FIELDS = 40


class Unusable(Exception):
    """Why one record cannot be used. `reason` is what it is counted under."""

    def __init__(self, cause: str, reason: str = "malformed", text: str | None = None) -> None:
        """`text` is the line of a record that has no cells to tell apart."""
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason
        # As much of the record as could be read, under the file's own names.
        self.written: Row = {} if text is None else {"unread_text": text}


class Renamed(dict):
    """A record whose keys are not spelt as in its file."""

    __slots__ = ("names",)
    names: Sequence[str]


def with_names(row: Row, names: Sequence[str]) -> Row:
    renamed = Renamed(row)
    renamed.names = names
    return renamed


def as_written(record: Row | Unusable) -> Row:
    if isinstance(record, Unusable):
        return record.written
    return dict(zip(record.names, record.values(), strict=False)) if isinstance(record, Renamed) else record


@dataclass(frozen=True, slots=True)
class Note:
    """What the user should know of a file or a row, though nothing is dropped for it."""

    text: str
    example: str = ""


Entry = tuple[int, Row | Unusable | Note]  # with the line where it starts; in Arrow data, the row's number


@dataclass(frozen=True, slots=True)
class Record:
    file: str
    line: int
    value: Row | Unusable | Note
    progress: float = 0.0  # the share of its file that has been read


@lru_cache(maxsize=1 << 16)
def normal_key(key: object) -> str:
    """`" Random Sentence"` and `random_sentence` are one column."""
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def as_row(value: object) -> Row | Unusable:
    """A bare list is a conversation."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return {"messages": value}
    if not isinstance(value, dict):
        return Unusable("the record is neither an object nor a list of messages", text=str(value))
    row = {normal_key(key): cell for key, cell in value.items()}
    if len(row) < len(value):
        problem = Unusable(f"two keys differ only in case or spacing: {list(value)}")
        problem.written = value
        return problem
    return row if row.keys() == value.keys() else with_names(row, list(value))


class Number(str):
    """A number of a JSON file, as it was written: `1.50` stays `1.50`."""


DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)  # raw tabs and newlines pass


class Fields:
    """A record or a message while it is read. What is never taken out of it is reported as unused."""

    def __init__(self, values: Row, unused: set[str], kind: str = "column") -> None:
        self.left = {key: value for key, value in values.items() if not is_missing(value)}
        self.unused, self._kind = unused, kind

    def first(self, *names: str) -> str | None:
        """The first of `names` that holds something, or else that is there at all."""
        found = [name for name in names if name in self.left]
        return next((name for name in found if not is_blank(self.left[name])), found[0] if found else None)

    def take(self, *names: str) -> Any:
        name = self.first(*names)
        value = None if name is None else self.left.pop(name)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def close(self) -> None:
        self.unused.update(f"{self._kind} {key!r}" for key, value in self.left.items() if not is_blank(value))


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else isinstance(value, list | dict) and not value


def as_flag(value: object, bits: bool = True) -> bool | None:
    """None if it is none. With `bits`, 0 and 1 count."""
    word = str(value).strip().lower()
    return _FLAGS.get(word, _BITS.get(word) if bits else None)


def as_text(value: object) -> str:
    """Text as it is, and a structure as its JSON."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, dict | list | tuple | bool):
        return _json_text(value)
    return "" if is_missing(value) else str(value)


def _json_text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(str(key))}: {_json_text(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    if isinstance(value, Number):
        return str(value)
    value = value.item() if isinstance(value, np.generic) else value
    return json.dumps(None if is_missing(value) else value, ensure_ascii=False, default=str)


def as_structure(value: object, name: str) -> Any:
    """Plain lists, dicts, strings and numbers, also from a cell that has them as text."""
    if isinstance(value, str):
        value = parse_cell(value, name) if value.strip() else None
    try:
        return json.loads(_json_text(value))
    except ValueError as error:
        raise Unusable(f"{name} is not valid JSON: {error}") from error


def parse_json(text: str) -> object:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Unusable(f"invalid JSON at column {error.colno}: {error.msg}") from error
    except RecursionError as error:
        raise Unusable(TOO_DEEP) from error


def parse_cell(text: str, name: str) -> object:
    """JSON, or a list as pandas writes it to CSV: Python's notation, and from NumPy, without the commas."""
    try:
        return parse_json(text)
    except Unusable as problem:
        try:
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", text.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise Unusable(f"{name} has {problem.cause}") from problem


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for own in value.values() if isinstance(value, dict) else value:
            yield from strings_in(own)


@dataclass(frozen=True)
class Example:
    record: Row = field(default_factory=dict)
    as_text: bool = True  # the file has the prompt as a string, so TRL would give a reward strings
    answer: str | None = None
    source: str = ""  # the file and line

    @classmethod
    def of(cls, row: Row) -> Self:
        if not row.get(EXAMPLE):
            return cls()
        record, as_text, answer = json.loads(row[EXAMPLE], object_hook=_revive)
        return cls(record, as_text, answer, row[SOURCE])

    def as_columns(self) -> Row:
        return {EXAMPLE: json.dumps([_for_json(self.record), self.as_text, self.answer]), SOURCE: self.source}


def _for_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return _for_json(value.tolist())
    if isinstance(value, dict):
        return {str(key): _for_json(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, str | int | float | None):
        return value
    kind = next((cls.__name__ for cls in type(value).__mro__ if cls.__name__ in _REVIVERS), None)
    return {_TAG: [kind, value.hex() if isinstance(value, bytes) else str(value)]} if kind else str(value)


def _revive(value: Row) -> object:
    return _REVIVERS[value[_TAG][0]](value[_TAG][1]) if _TAG in value else value


@dataclass(frozen=True)
class Drop:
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
    source: int = 0
    kept: int = 0
    assistant_tokens: int | None = None  # unknown without a tokenizer
    reasons: Counter[str] = field(default_factory=Counter)
    first_drops: dict[str, Drop] = field(default_factory=dict)  # one example for each reason

    def stats(self) -> dict[str, int | None]:
        """The original's six counts, which fold the finer reasons into three, and the rows marked as unwanted."""
        duplicate = self.reasons["duplicate"] + self.reasons["excluded"]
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


class Notes:
    """What was not used of the rows, and whatever else the user should know."""

    def __init__(self, general: Iterable[str] = ()) -> None:
        self.general = list(general)
        self._unused: dict[str, set[str]] = {}
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._said_of_files: dict[tuple[str, str], str] = {}

    def add_to_file(self, file: str, note: Note) -> None:
        self._said_of_files.setdefault((file, note.text), note.example)

    def add_unused(self, file: str, fields: Collection[str]) -> None:
        self._unused.setdefault(file, set()).update(fields)

    def add(self, file: str, line: int, notes: Iterable[Note]) -> None:
        for text, example in {note.text: note.example for note in notes}.items():
            self._counts[text] += 1
            self._firsts.setdefault(text, f"{file}, line {line}" + (f": {example}" if example else ""))

    def lines(self) -> list[str]:
        """The same remark on several files is made once."""
        remarks: dict[str, list[str]] = {}
        for (file, text), example in self._said_of_files.items():
            remarks.setdefault(f"{text} (first: {example})" if example else text, []).append(file)
        for file, unused in self._unused.items():
            more = f" and {len(unused) - _NAMED_FIELDS:,} more" if len(unused) > _NAMED_FIELDS else ""
            remarks.setdefault(f"unused: {', '.join(sorted(unused)[:_NAMED_FIELDS])}{more}", []).append(file)
        return [
            *self.general,
            *(f"{own[0]}{f' and {len(own) - 1:,} more' * (len(own) > 1)}: {text}" for text, own in remarks.items()),
            *(f"{n:,} row{'s' * (n > 1)}: {text} (first: {self._firsts[text]})" for text, n in self._counts.items()),
        ]
