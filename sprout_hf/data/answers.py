"""What kind of answers a task has: labels, JSON or text."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from sprout_hf.data.records import Row

_MOST_LABELS = 1000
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


def _loosely(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".").strip("\"'*` ")


@dataclass(frozen=True)
class AnswerKind:
    name: Literal["labels", "json", "text"] = "text"
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, answers: Iterable[str]) -> Self:
        """Read the kind from all of a file's answers, in one pass that holds no more than the labels."""
        total, structures, keys, counts, short = 0, 0, dict[str, None](), Counter[str](), True
        for answer in answers:
            total += 1
            if (value := as_json(answer)) is not None:
                structures += 1
                keys |= dict.fromkeys(value) if isinstance(value, dict) and len(keys) <= _MOST_KEYS else {}
            short = short and len(answer) <= _LONGEST_LABEL and "\n" not in answer and len(counts) <= _MOST_LABELS
            counts.update([answer] if short else [])
        if 2 * structures > total:
            return cls("json", keys=list(keys) if len(keys) <= _MOST_KEYS else [])
        # A handful of rows can hardly repeat each label.
        few = len(counts) <= _FEW_LABELS and len(counts) < total and all(len(own.split()) <= 3 for own in counts)
        return (
            cls("labels", sorted(counts)) if short and len(counts) > 1 and (few or 2 * len(counts) <= total) else cls()
        )

    def label_of(self, text: str) -> str | None:
        """The label that a prediction means. Case, quotes and a full stop count only if labels differ by them."""
        alike = self._by_loose_form.get(_loosely(text), [])
        return text if text in alike else alike[0] if len(alike) == 1 and _loosely(text) else None

    @cached_property
    def _by_loose_form(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for label in self.labels:
            found[_loosely(label)].append(label)
        return found
