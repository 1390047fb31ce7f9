"""What a file holds, told from a sample of its rows: its dataset format, and the kind of its answers."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal, Self

from sprout_hf.data.formats import (
    ANSWERS,
    CONVERSATIONS,
    DATASET_FORMATS,
    MEDIA_COLUMNS,
    PROMPTS,
    ROLES,
    SYSTEMS,
    TEMPLATE_COLUMNS,
    TEXT,
    DatasetFormat,
    Kind,
    Purpose,
)
from sprout_hf.data.records import Fields, Number, Row, Unusable, as_flag, as_text, is_blank, is_missing, normal_key
from sprout_hf.data.stories import STORY_COLUMNS, STORY_FORMATS
from sprout_hf.errors import SproutError

_KINDS: dict[Purpose, tuple[Kind, ...]] = {
    "any": ("preference", "supervised", "text"),
    "supervised": ("supervised", "text"),
    "preference": ("preference",),
    "unpaired": ("preference", "supervised"),
    "text": ("supervised", "text"),
    "prompts": ("preference", "supervised", "text", "prompt"),
}
_ALIASES = {
    **dict.fromkeys(["chosen_messages", "preferred_output", "chosen_response", "response_chosen"], "chosen"),
    **dict.fromkeys(
        ["rejected_messages", "non_preferred_output", "rejected_response", "response_rejected"], "rejected"
    ),
    "kto_tag": "label",
    "random_sentence": "sentence",
}
_MAIN_NAMES = ("prompt", "completion", "context", "system", "messages", "chosen", "rejected", "label", "text")
_NAMES = (
    *_MAIN_NAMES,
    "history",
    "reasoning",
    *CONVERSATIONS,
    *PROMPTS,
    *ANSWERS,
    *SYSTEMS,
    *TEMPLATE_COLUMNS,
)
_ALWAYS_READ = (*TEMPLATE_COLUMNS, "functions", *MEDIA_COLUMNS)
_ANSWERS_TO_A_TEXT = (*ANSWERS, "summary", "highlights", "translation")
_PASSAGES = ("text", "story", "article", "document", "paragraph")
_LABELS = ("label", "labels", "category", "class", "intent")
_METADATA = re.compile(
    r"^unnamed|(^|_)(ids?|idx|index|uuid|hash|url|path|file|filename|source|dump|date|time|timestamp|meta|metadata"
    r"|title|author|licen[cs]e|length|count|split)$"
)

_MOST_LABELS = 1000
_FEW_LABELS = 10
_LONGEST_LABEL = 60
_MOST_KEYS = 30


class Columns:
    """The user's `--columns ours=theirs,...`. With any given, no other column supplies text."""

    def __init__(self, option: str | None) -> None:
        self.mapping: dict[str, str] = {}
        for pair in option.split(",") if option else []:
            ours, _, theirs = map(normal_key, pair.partition("="))
            if not theirs or ours not in (*_NAMES, *STORY_COLUMNS):
                names = ", ".join((*_MAIN_NAMES, *TEMPLATE_COLUMNS, *STORY_COLUMNS[:-1]))
                raise SproutError(f"--columns takes NAME=COLUMN with a name among {names}; got {pair!r}")
            if self.mapping.setdefault(ours, theirs) != theirs:
                raise SproutError(f"--columns gives {ours} twice")
        self.known = set(self.mapping.values()) or {*_NAMES, *STORY_COLUMNS, *_ALIASES}

    def rename(self, row: Row) -> tuple[Row, Row]:
        """The columns that may be read, under our names, and the others."""
        if not self.mapping:
            renamed = {_ALIASES.get(key, key): value for key, value in row.items()}
            return renamed if len(renamed) == len(row) else row, {}
        others = {key: value for key, value in row.items() if key not in self.known}
        ours = {name: row[theirs] for name, theirs in self.mapping.items() if theirs in row}
        # A label of 0 or 1 could be a class, but one that is false is never something to train on.
        labelled = ["label"] if as_flag(others.get("label"), bits=False) is not None else []
        ours |= {key: others.pop(key) for key in (*_ALWAYS_READ, *labelled) if key in others and key not in ours}
        return ours, others


@dataclass(frozen=True)
class Reading:
    """How the records of one file become rows."""

    dataset_format: DatasetFormat
    columns: Columns
    labelled: bool  # its answers are unpaired preferences
    sample: list[Row]  # the records that it was recognised from

    @property
    def name(self) -> str:
        return f"unpaired preferences ({self.dataset_format.name})" if self.labelled else self.dataset_format.name

    def convert(self, record: Row, unused: set[str]) -> Row:
        ours, others = self.columns.rename(record)
        fields = Fields(ours, unused)
        row = self.dataset_format.convert(fields)
        if self.dataset_format.kind == "supervised" and (self.labelled or "label" in fields.left):
            if (label := as_flag(fields.left.get("label"), bits=self.labelled)) is not None:
                row["label"] = label
                fields.take("label")
            elif self.labelled:
                raise Unusable("its label is neither true nor false")
        for key in fields.left.keys() & self.columns.mapping.keys():  # reported under the file's own name
            others[self.columns.mapping[key]] = fields.take(key)
        fields.close()
        if others:
            Fields(others, unused).close()
        return row


def recognise(
    name: str,
    records: list[Row],
    columns: Columns,
    purpose: Purpose,
    for_reward: bool = False,
) -> Reading:
    """How to read the file `name`, from a sample of its `records`."""
    found = list(dict.fromkeys(key for record in records for key in record))
    keys = ", ".join(found[:20]) + (", ..." if len(found) > 20 else "") or "none"
    if absent := [column for column in columns.mapping.values() if column not in found]:
        raise SproutError(f"{name} has no column {absent[0]!r}; its keys are: {keys}")
    rows = [{key: own for key, own in columns.rename(record)[0].items() if not is_missing(own)} for record in records]
    if not columns.mapping:
        _refuse_loose_messages(name, rows)

    fitting = _fitting(rows, [*DATASET_FORMATS, *STORY_FORMATS], purpose)
    if not fitting and len(found) == 1 and found[0] in PROMPTS:
        raise SproutError(f"{name} has prompts and no answers: its only key is {keys}")
    if not fitting:
        flag = "prompt=A,chosen=B,rejected=C" if purpose == "preference" else _guess_columns(records)
        flag = {"unpaired": "prompt=A,completion=B,label=C", "prompts": flag.removesuffix(",completion=B")}.get(
            purpose, flag
        )
        raise SproutError(f"{name}: no usable shape has the keys {keys}; name the columns with --columns {flag}")
    best, *rivals = [dataset_format for dataset_format in fitting if dataset_format.rank == fitting[0].rank]
    if best.kind != "preference" and (
        chosen := [dataset_format for dataset_format in fitting if "chosen" in dataset_format.keys]
    ):
        # In a preference file, messages may be the prompt alone.
        best, rivals = next((own for own in fitting if "output" in own.keys and own.rank < 3), chosen[0]), []
    if purpose != "text" and not columns.mapping:
        _refuse_lost_answer(name, rows, best)
    if for_reward:  # it gets every candidate for the answer
        rivals = [dataset_format for dataset_format in rivals if dataset_format.keys[0] != best.keys[0]]
    if rivals:
        flags = [_flag(_naming(dataset_format, found)) for dataset_format in (best, rivals[0])]
        raise SproutError(
            f"{name}: the keys {keys} fit both {best.name} and {rivals[0].name}; "
            f"choose with --columns {flags[0]} or --columns {flags[1]}"
        )

    labels = [row["label"] for row in rows if not is_blank(row.get("label", ""))]
    flags_alone = bool(labels) and all(as_flag(label) is not None for label in labels)
    if purpose == "unpaired" and best.kind != "preference" and not flags_alone:
        raise SproutError(
            f"{name} has neither pairs nor a label of true or false among {keys}; "
            "name one with --columns prompt=A,completion=B,label=C"
        )
    return Reading(best, columns, flags_alone and best.kind == "supervised", records)


def refuse_lost_label(name: str, reading: Reading) -> None:
    """Beside a text, any column but metadata may be its label, and training on the text alone would lose that."""
    if reading.dataset_format.kind != "text" or reading.columns.mapping:
        return
    filled = {
        key: None for row in reading.sample for key, cell in row.items() if not (is_missing(cell) or is_blank(cell))
    }
    (text,) = reading.dataset_format.keys
    if others := [key for key in filled if key not in (text, *STORY_COLUMNS) and not _is_metadata(key)]:
        label = next((key for key in others if key in _LABELS), others[-1])
        raise SproutError(
            f"{name} has the columns {text} and {label}, and {label} would be lost; pass --columns "
            f"{_flag({'prompt': text, 'completion': label})}, or to leave it out, --columns {_flag({text: text})}"
        )


def _is_metadata(column: str) -> bool:
    return bool(_METADATA.search(column)) and not set(column.split("_")) & {*_LABELS, "tag", "target"}


def _fitting(rows: Sequence[Row], known: Sequence[DatasetFormat], purpose: Purpose) -> list[DatasetFormat]:
    """The shapes that at least half as many rows have as the commonest, best first."""
    keys = set().union(*rows)
    possible = [own for own in known if own.kind in _KINDS[purpose] and keys.issuperset(own.keys)]
    if purpose == "text" and TEXT in possible:  # then no text is taken for a transcript
        possible = [own for own in possible if own.rank < 3 or own.kind == "text"]
    counts = Counter(own for own in possible for row in rows if row.keys() >= set(own.keys) and own.holds(row))
    most = max(counts.values(), default=0)
    return sorted((own for own in possible if 2 * counts[own] > most), key=lambda own: own.rank)


def _refuse_loose_messages(name: str, rows: Sequence[Row]) -> None:
    def is_message(row: object) -> bool:
        return isinstance(row, dict) and normal_key(as_text(row.get("role"))) in ROLES

    for row in rows:
        if any(isinstance(own, dict) and isinstance(own.get("replies"), list) for own in (row, row.get("prompt"))):
            raise SproutError(f"{name} holds trees of replies; write each path through a tree as one row of messages")
    if all(is_message(row) and row.keys() & {"text", "content", "value", "message"} for row in rows):
        raise SproutError(f"{name} has one message in each row; group each conversation into one row of messages")


def _refuse_lost_answer(name: str, rows: Sequence[Row], dataset_format: DatasetFormat) -> None:
    """A text would be trained without the answer to it, or a question without the passage that it is about."""
    filled = {key for row in rows for key, value in row.items() if not is_blank(value)}
    question = next((key for key in PROMPTS if key in filled), None)
    if dataset_format.kind == "text":
        (passage,), own_fields = dataset_format.keys, set(STORY_COLUMNS) if dataset_format is not TEXT else set()
        answer = next((key for key in _ANSWERS_TO_A_TEXT if key in filled - own_fields), None)
        if answer is None:
            return
        lost = answer
    elif dataset_format.kind == "supervised" and len(dataset_format.keys) == 2 and dataset_format.rank > 2:
        question, answer = dataset_format.keys
        # A text that repeats the question is only the same row again, in some template.
        passages = [
            key
            for key in _PASSAGES
            if key in filled and fmean(as_text(row.get(question)) in as_text(row.get(key)) for row in rows) <= 0.5
        ]
        if not passages:
            return
        lost = passage = passages[0]
    else:
        return
    naming = {"prompt": question, "context": passage} if question else {"prompt": passage}
    other = {passage: passage} if dataset_format.kind == "text" else _naming(dataset_format, filled)
    raise SproutError(
        f"{name} has the columns {', '.join(filter(None, (passage, question, answer)))}, and {lost} would be lost; "
        f"pass --columns {_flag(naming | {'completion': answer})}, or to leave it out, --columns {_flag(other)}"
    )


def _naming(dataset_format: DatasetFormat, found: Collection[str]) -> dict[str, str]:
    """The `--columns` that reads all that `dataset_format` would."""
    if len(dataset_format.keys) == 1:
        naming = {key: key for key in dataset_format.keys}
    else:
        naming = dict(zip(("prompt", "completion"), dataset_format.keys, strict=True))
        naming |= {
            key: key for key in ("input", "context", "history") if key in found and key not in dataset_format.keys
        }
    system = next((key for key in SYSTEMS if key in found), None)
    return naming | {"system": system} if system else naming


def _guess_columns(records: Sequence[Row]) -> str:
    """Known names where there are any. Else the longest text is the prompt, and the last other one the answer."""
    cells: dict[str, list[object]] = {}
    for record in records:
        for key, value in record.items():
            cells.setdefault(key, []).append(value)
    lengths = {key: fmean(len(as_text(value)) for value in own) for key, own in cells.items()}
    named = [key for key in cells if not key.startswith("unnamed") and key.split("_")[-1] not in ("id", "idx", "index")]
    worded = [key for key in named if not all(isinstance(value, Number | int | float) for value in cells[key])]
    texts = worded if len(worded) > 1 else named
    if len(texts) < 2:
        return _flag({"text": texts[0]}) if texts else "prompt=A,completion=B"
    answer = next((key for key in _ANSWERS_TO_A_TEXT if key in texts), None)
    prompt = next((key for key in PROMPTS if key in texts), None)
    answer = answer or next(key for key in reversed(texts) if key != prompt)
    prompt = prompt or max((key for key in texts if key != answer), key=lambda key: lengths[key])
    return _flag({"prompt": prompt, "completion": answer})


def guess_prompt_column(cells: Mapping[str, Sequence[object]]) -> str:
    return _flag({"prompt": max(cells, key=lambda key: sum(len(as_text(value)) for value in cells[key]))})


def _flag(naming: Mapping[str, str]) -> str:
    return shlex.quote(",".join(f"{ours}={theirs}" for ours, theirs in naming.items()))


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
