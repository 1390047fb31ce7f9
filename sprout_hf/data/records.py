"""What every reader yields, and how a record is refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_RECORD_CHARS = 16_000_000
MAX_JSON_DEPTH = 32

Row = dict[str, Any]
Message = dict[str, Any]  # `role` and `content`, and perhaps tool calls, reasoning, a `name` or a `weight`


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
