"""Read a row's reference answer, and detect whether a dataset's answers are labels, JSON or free text."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from sprout_hf.data.records import Row, as_text
from sprout_hf.data.tools import calls_of

_MAX_LABELS = 1000
_FEW_LABELS = 10
_MAX_LABEL_CHARS = 60
_MAX_KEYS = 30


def strip_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def answer_of(row: Row) -> str | None:
    """Return the text of a row's completion or chosen answer without its reasoning, or None if it has none."""
    turns = row.get("completion") or row.get("chosen")
    return (strip_reasoning(turns[-1]["content"]) or None) if turns else None


def reference_of(row: Row) -> str | None:
    """Return what a prediction for `row` should be: the calls that its answer opens with, as JSON, or else its text."""
    turns = row.get("completion") or row.get("chosen")
    return as_text(calls) if turns and (calls := calls_of(turns[0])) else answer_of(row)


def as_json(text: str) -> dict | list | None:
    """Parse a text that is exactly one JSON object or array. Return None for any other text."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def as_calls(text: str) -> list[Row]:
    """Return the tool calls in a text that `reference_of` could have written, and none for any other."""
    match as_json(text):
        case [{"name": str(), "arguments": _}, *_] as calls if all(isinstance(call, dict) for call in calls):
            return [{"name": str(call.get("name")), "arguments": call.get("arguments")} for call in calls]
    return []


def _loose_form(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".").strip("\"'*` ")


@dataclass(frozen=True)
class AnswerKind:
    """Whether a dataset's answers are labels, JSON, tool calls or free text, with the labels or the JSON keys."""

    name: Literal["labels", "json", "tool_calls", "text"] = "text"
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, answers: Iterable[str]) -> Self:
        """Detect the kind from all of a file's answers, in one pass that keeps only the labels and keys in memory."""
        total, structures, short = 0, 0, True
        keys, counts = dict[str, None](), Counter[str]()
        for answer in answers:
            total += 1
            if (value := as_json(answer)) is not None:
                structures += 1
                if isinstance(value, dict) and len(keys) <= _MAX_KEYS:
                    keys |= dict.fromkeys(value)
            short = short and len(answer) <= _MAX_LABEL_CHARS and "\n" not in answer and len(counts) <= _MAX_LABELS
            if short:
                counts[answer] += 1
        if 2 * structures > total:
            return cls("json", keys=list(keys) if len(keys) <= _MAX_KEYS else [])
        # Labels should occur twice on average. A small file cannot show that, so a few brief answers need one repeat.
        few = len(counts) <= _FEW_LABELS and len(counts) < total and all(len(label.split()) <= 3 for label in counts)
        if short and len(counts) > 1 and (few or 2 * len(counts) <= total):
            return cls("labels", sorted(counts))
        return cls()

    def label_of(self, text: str) -> str | None:
        """Return the label that `text` means. Case, quotes and a full stop matter only if labels differ by them."""
        alike = self._by_loose_form.get(_loose_form(text), [])
        if text in alike:
            return text
        return alike[0] if len(alike) == 1 and _loose_form(text) else None

    @cached_property
    def _by_loose_form(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for label in self.labels:
            groups[_loose_form(label)].append(label)
        return groups
