"""What a reward is told of a prompt's record: every column, as the file has it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Self

import numpy as np

from sprout_hf.data.records import Row
from sprout_hf.data.values import Number

# A case is one column of text, since Arrow would give the cells of a real column one type, and its objects one shape.
CASE, SOURCE = "reward_case", "reward_source"

_TAG = "__not_json__"
_REVIVERS: dict[str, Callable[[str], object]] = {
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime, time)},
    "Decimal": Decimal,
    "bytes": bytes.fromhex,
}


@dataclass(frozen=True)
class Case:
    record: Row = field(default_factory=dict)
    as_text: bool = True  # the file has the prompt as a string, so TRL would give a reward strings
    answer: str | None = None
    source: str = ""  # the file and line

    @classmethod
    def of(cls, row: Row) -> Self:
        if not row.get(CASE):
            return cls()
        record, as_text, answer = json.loads(row[CASE], object_hook=_revive)
        return cls(record, as_text, answer, row[SOURCE])

    def as_columns(self) -> Row:
        return {CASE: json.dumps([_for_json(self.record), self.as_text, self.answer]), SOURCE: self.source}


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
