"""The record that a prompt came from, which travels with its row for a reward function to read."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Self

import numpy as np

from sprout_hf.tokenization.rows import EXAMPLE_COLUMN, SOURCE_COLUMN, Row


class Number(str):
    """A number from a JSON file, kept as the text that was written, so that `1.50` stays `1.50`."""


class ClassName(str):
    """The name of a value in a `ClassLabel` column. A reward, and a label of true or false, need its `number`."""

    number: int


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
