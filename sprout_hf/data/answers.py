"""What kind of answers a task has: labels, JSON or text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from sprout_hf.data.records import Row

_MOST_LABELS = 100
_FEW_LABELS = 10
_LONGEST_LABEL = 60
_MOST_KEYS = 30


def without_thought(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def answer_of(row: Row) -> str | None:
    turns = row.get("completion") or row.get("chosen")
    return without_thought(turns[-1]["content"]) or None if turns else None


def as_json(text: str) -> dict | list | None:
    """An object or an array, with nothing around it."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def as_label(text: str) -> str:
    """Letter case, quotes and a full stop make no other label."""
    return " ".join(text.casefold().split()).removesuffix(".").strip("\"'*` ")


@dataclass(frozen=True)
class AnswerKind:
    name: Literal["labels", "json", "text"] = "text"
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, answers: Sequence[str]) -> Self:
        structures = [value for value in map(as_json, answers) if value is not None]
        if 2 * len(structures) > len(answers):
            keys = dict.fromkeys(key for value in structures if isinstance(value, dict) for key in value)
            return cls("json", keys=list(keys) if len(keys) <= _MOST_KEYS else [])
        labels = sorted({as_label(answer): answer for answer in reversed(answers)}.values())
        # A handful of rows can hardly repeat each label.
        few = len(labels) <= _FEW_LABELS and len(labels) < len(answers) and all(len(own.split()) <= 3 for own in labels)
        repeated = few or len(labels) <= min(_MOST_LABELS, len(answers) / 2)
        short = all(len(label) <= _LONGEST_LABEL and "\n" not in label for label in labels)
        return cls("labels", labels) if len(labels) > 1 and repeated and short else cls()
