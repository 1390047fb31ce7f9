"""Read a row's reference answer, and detect whether a dataset's answers are labels, JSON or free text."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from sprout_hf.data.cells import cell_text
from sprout_hf.data.records import as_text
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.definition.words import count_words, length_of
from sprout_hf.tokenization.chat import calls_of
from sprout_hf.tokenization.rows import Row, answer_of, as_json

_MAX_LABELS = 1000
_FEW_LABELS = 10
_MAX_LABEL_CHARS = 60
_BRIEF_WORDS = 3
_MAX_KEYS = 30

FieldPath = tuple[str, ...]  # the keys that lead to a place in a JSON value
ITEMS = "[]"  # in a path, it stands for any item of a list
Place = tuple[str | int, ...]  # like a path, but with the index of each item


def reference_of(row: Row) -> str | None:
    """Return what a prediction for `row` should be: the calls that its answer opens with, as JSON, or else its text."""
    turns = row.get("completion") or row.get("chosen")
    calls = calls_of(turns[0]) if turns else []
    return as_text(calls) if calls else answer_of(row)


def as_calls(text: str) -> list[Row]:
    """Return the tool calls in a text that `reference_of` could have written, and none for any other."""
    match as_json(text):
        case [{"name": str(), "arguments": _}, *_] as calls if all(isinstance(call, dict) for call in calls):
            return [{"name": str(call.get("name")), "arguments": call.get("arguments")} for call in calls]
    return []


def could_be_a_label(answer: str) -> bool:
    return length_of(answer) <= _MAX_LABEL_CHARS and "\n" not in answer


def is_brief(answer: str) -> bool:
    return could_be_a_label(answer) and count_words(answer) <= _BRIEF_WORDS


def _loose_form(text: str) -> str:
    return cell_text(" ".join(text.casefold().split()).removesuffix(".").strip("\"'*` "))  # so 1.0 is 1


@dataclass(frozen=True)
class AnswerKind:
    """Whether a dataset's answers are labels, tags, JSON, tool calls or free text, with the labels or the JSON keys."""

    name: Literal["labels", "tags", "json", "tool_calls", "text"] = "text"
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    # The rest says how the answers are scored.
    sets: set[FieldPath] = field(default_factory=set)  # the lists whose order does not count
    usual_values: dict[Place, str] = field(default_factory=dict)  # they earn nothing, like null
    from_columns: bool = False  # the JSON is made of a table's cells
    majority: str | None = None  # an answer that so many rows have that always giving it would score well
    are_edits: bool = False  # the answers are their inputs with changes
    tags: list[TagSet] = field(default_factory=list)

    @classmethod
    def of(cls, answers: Iterable[str]) -> Self:
        """Detect the kind from all of a file's answers, in one pass that keeps only the labels and keys in memory."""
        total, structures, short = 0, 0, True
        keys: dict[str, None] = {}
        counts: Counter[str] = Counter()
        for answer in answers:
            total += 1
            value = as_json(answer)
            if value is not None:
                structures += 1
                if isinstance(value, dict) and len(keys) <= _MAX_KEYS:
                    keys |= dict.fromkeys(value)
            short = short and could_be_a_label(answer) and len(counts) <= _MAX_LABELS
            if short:
                counts[answer] += 1
        if 2 * structures > total:
            return cls("json", keys=list(keys) if len(keys) <= _MAX_KEYS else [])
        # Labels should occur twice on average. A small file cannot show that, so a few brief answers need one repeat.
        few = len(counts) <= _FEW_LABELS and len(counts) < total and all(map(is_brief, counts))
        if short and len(counts) > 1 and (few or 2 * len(counts) <= total):
            return cls("labels", sorted(counts))
        return cls()

    def label_of(self, text: str) -> str | None:
        """Return the label that `text` means. Case, quotes and a full stop matter only if labels differ by them."""
        alike = self._by_loose_form.get(_loose_form(text), []) if self.labels else []
        if text in alike:
            return text
        return alike[0] if len(alike) == 1 and _loose_form(text) else None

    def labels_that_look_alike(self) -> list[list[str]]:
        """Return each group of labels that differ only in case, quotes or a full stop."""
        return [group for form, group in self._by_loose_form.items() if form and len(group) > 1]

    @cached_property
    def _by_loose_form(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for label in self.labels:
            groups[_loose_form(label)].append(label)
        return groups
