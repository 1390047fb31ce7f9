"""Detect a file's dataset format from a sample of its records, or say which `--columns` would read it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from sprout_hf.data.cells import answer_converter
from sprout_hf.data.columns import (
    ANSWERS_TO_A_TEXT,
    LABELS,
    Columns,
    columns_hint,
    guess_columns,
    is_metadata,
    varying_fields,
)
from sprout_hf.data.exports import with_correction
from sprout_hf.data.formats import PROMPTS, ROLES, SYSTEMS, TEXT, DatasetFormat, Kind
from sprout_hf.data.records import Fields, as_flag, as_text, is_blank, is_missing, normalise_key
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import PROMPT_PURPOSES, Purpose, Row, UnusableRecord

_EVERY_KIND: tuple[Kind, ...] = ("preference", "supervised", "text", "prompt")
_KINDS: dict[Purpose, tuple[Kind, ...]] = {
    "any": ("preference", "supervised", "text"),
    "supervised": ("supervised", "text"),
    "preference": ("preference",),
    "unpaired": ("preference", "supervised"),
    "text": ("supervised", "text"),
    "prompts": _EVERY_KIND,
    "rewards": _EVERY_KIND,
    "references": _EVERY_KIND,
}
_PASSAGES = ("text", "story", "article", "document", "paragraph")


@dataclass(frozen=True)
class Reading:
    """How the records of one file become rows."""

    dataset_format: DatasetFormat
    columns: Columns
    labelled: bool  # its answers are unpaired preferences
    sample: list[Row]  # the records that it was recognised from
    converters: dict[str, Callable[[object], object]]  # for the cells of the answer's columns, by their key

    @property
    def name(self) -> str:
        return f"unpaired preferences ({self.dataset_format.name})" if self.labelled else self.dataset_format.name

    def convert(self, record: Row, unused: set[str]) -> Row:
        """Convert a record to a row, and add the fields that were not read to `unused`."""
        converted = {key: convert(record[key]) for key, convert in self.converters.items() if key in record}
        readable, others = self.columns.rename(record | converted)
        for cell in readable.values():
            if isinstance(cell, UnusableRecord):
                raise cell
        fields = Fields(readable, unused)
        row = self.dataset_format.convert(fields)
        if self.dataset_format.kind == "supervised" and (self.labelled or "label" in fields.left):
            label = as_flag(fields.left.get("label"), bits=self.labelled)
            if label is not None:
                row["label"] = label
                fields.take("label")
            elif self.labelled:
                raise UnusableRecord("its label is neither true nor false")
        for key in fields.left.keys() & self.columns.mapping.keys():  # report it as unused under the file's name
            others[normalise_key(self.columns.mapping[key])] = fields.take(key)
        fields.close()
        if others:
            Fields(others, unused).close()
        return row


def recognise(
    name: str,
    records: list[Row],
    columns: Columns,
    purpose: Purpose,
    formats: Sequence[DatasetFormat],
    is_table: bool,
    resumed: bool,
) -> Reading:
    """Decide how to read the file `name` from a sample of its `records`, or raise an error that says what to do.

    A `resumed` run has already read the file, so where there is doubt, the file's first row decides.
    """
    present = list(dict.fromkeys(key for record in records for key in record))
    keys = ", ".join(present[:20]) + (", ..." if len(present) > 20 else "") or "none"
    absent = columns.absent(records, or_predicted=True)
    if absent:
        raise SproutError(f"{name} has no column {absent[0]!r}; its keys are: {keys}")
    renamed = (columns.rename(record)[0] for record in records)
    rows = [{key: cell for key, cell in row.items() if not is_missing(cell)} for row in renamed]
    if not columns.mapping:
        _refuse_ungrouped_messages(name, rows)

    fitting = _fitting_formats(rows, formats, purpose)
    if not fitting and len(present) == 1 and present[0] in PROMPTS:
        raise SproutError(f"{name} has prompts and no answers: its only key is {keys}")
    if not fitting:
        placeholders = {"preference": "prompt=A,chosen=B,rejected=C", "unpaired": "prompt=A,completion=B,label=C"}
        _refuse_nested_rows(name, records)
        flag = placeholders.get(purpose) or columns_hint(guess_columns([with_correction(row) for row in records]))
        if purpose in PROMPT_PURPOSES:
            flag = flag.removesuffix(",completion=B")
        raise SproutError(
            f"{name}: no known dataset format has the keys {keys}; name the columns with --columns {flag}"
        )
    best, *rivals = [dataset_format for dataset_format in fitting if dataset_format.rank == fitting[0].rank]
    with_chosen = [dataset_format for dataset_format in fitting if "chosen" in dataset_format.keys]
    if best.kind != "preference" and with_chosen:
        # In a preference file, `messages` may hold only the prompt, so train on `output` or else on `chosen`.
        best = next((other for other in fitting if "output" in other.keys and other.rank < 3), with_chosen[0])
        rivals = []
    if purpose != "text" and not columns.mapping and not resumed:
        _refuse_lost_answer(name, rows, best, columns.other_names)
    if purpose == "rewards":  # a reward function gets every column, so only the prompt must be unambiguous
        rivals = [dataset_format for dataset_format in rivals if dataset_format.keys[0] != best.keys[0]]
    if rivals and resumed:
        best = next((other for other in (best, *rivals) if rows[0].keys() >= set(other.keys)), best)
    elif rivals:
        flags = [columns_hint(_column_mapping(dataset_format, present)) for dataset_format in (best, rivals[0])]
        raise SproutError(
            f"{name}: the keys {keys} fit both {best.name} and {rivals[0].name}; "
            f"choose with --columns {flags[0]} or --columns {flags[1]}"
        )

    labels = [row["label"] for row in rows if not is_blank(row.get("label", ""))]
    all_boolean = bool(labels) and all(as_flag(label) is not None for label in labels)
    if purpose == "unpaired" and best.kind != "preference" and not all_boolean:
        raise SproutError(
            f"{name} has neither pairs nor a label of true or false among {keys}; "
            "name one with --columns prompt=A,completion=B,label=C"
        )
    converters = {}
    for key, is_field in columns.answer_columns(dict.fromkeys(present)).items():
        converter = answer_converter([record.get(key) for record in records], is_table, is_field)
        if converter:
            converters[key] = converter
    return Reading(best, columns, all_boolean and best.kind == "supervised", records, converters)


def refuse_lost_label(name: str, reading: Reading) -> None:
    """Refuse a text with another column that is not metadata, since that may be a label which training would lose."""
    if reading.dataset_format.kind != "text" or reading.columns.mapping:
        return
    filled = {
        key: None for row in reading.sample for key, cell in row.items() if not (is_missing(cell) or is_blank(cell))
    }
    (text,) = reading.dataset_format.keys
    others = [key for key in filled if key not in (text, *reading.columns.other_names) and not is_metadata(key)]
    if others:
        label = next((key for key in others if key in LABELS), others[-1])
        keep, leave_out = columns_hint({"prompt": text, "completion": label}), columns_hint({text: text})
        raise SproutError(
            f"{name} has the columns {text} and {label}, and {label} would be lost; "
            f"pass --columns {keep}, or to leave it out, --columns {leave_out}"
        )


def _fitting_formats(rows: Sequence[Row], known: Sequence[DatasetFormat], purpose: Purpose) -> list[DatasetFormat]:
    """Return the formats that fit more than half as many rows as the most common one does, best rank first."""
    keys = set().union(*rows)
    possible = [fmt for fmt in known if fmt.kind in _KINDS[purpose] and keys.issuperset(fmt.keys)]
    if purpose == "text" and TEXT in possible:  # read a `text` column as it is, even if it looks like a transcript
        possible = [fmt for fmt in possible if fmt.rank < 3 or fmt.kind == "text"]
    counts = Counter(fmt for fmt in possible for row in rows if row.keys() >= set(fmt.keys) and fmt.holds(row))
    most = max(counts.values(), default=0)
    return sorted((fmt for fmt in possible if 2 * counts[fmt] > most), key=lambda fmt: fmt.rank)


def _refuse_ungrouped_messages(name: str, rows: Sequence[Row]) -> None:
    def is_message(row: object) -> bool:
        return isinstance(row, dict) and normalise_key(as_text(row.get("role"))) in ROLES

    for row in rows:
        if any(isinstance(node, dict) and isinstance(node.get("replies"), list) for node in (row, row.get("prompt"))):
            raise SproutError(f"{name} holds trees of replies; write each path through a tree as one row of messages")
    if all(is_message(row) and row.keys() & {"text", "content", "value", "message"} for row in rows):
        raise SproutError(f"{name} has one message in each row; group each conversation into one row of messages")


def _refuse_nested_rows(name: str, records: Sequence[Row]) -> None:
    """Refuse a file that is one object with its rows inside, as SQuAD's original files are."""
    path, value = [], records[0]
    while lists := [
        key for key, item in value.items() if item and isinstance(item, list) and isinstance(item[0], dict)
    ]:
        path.append(lists[0])
        value = value[lists[0]][0]
    if path and len(records) == 1:
        raise SproutError(
            f"{name} is one object, with its rows nested in lists ({' > '.join(path)}); write one object for each row"
        )


def _refuse_lost_answer(
    name: str, rows: Sequence[Row], dataset_format: DatasetFormat, other_names: Collection[str]
) -> None:
    """Refuse to train on a text without its answer column, or on a question without the passage that it is about."""
    filled = {key for row in rows for key, value in row.items() if not is_blank(value)}
    question = next((key for key in PROMPTS if key in filled), None)
    if dataset_format.kind == "text":
        (passage,) = dataset_format.keys
        candidates = filled if dataset_format is TEXT else filled.difference(other_names)
        answer = next((key for key in ANSWERS_TO_A_TEXT if key in candidates), None)
        if answer is None:
            return
        lost = answer
    elif dataset_format.kind == "supervised" and len(dataset_format.keys) == 2 and dataset_format.rank > 2:
        question, answer = dataset_format.keys
        # A column that usually contains the question is the same row in a prompt template, not a passage.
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
    mapping = {"prompt": question, "context": passage} if question else {"prompt": passage}
    other = {passage: passage} if dataset_format.kind == "text" else _column_mapping(dataset_format, filled)
    mapping["completion"] = answer
    if len(rows) > 1 and answer not in varying_fields(rows) and "completion" in (guess := guess_columns(rows)):
        mapping, answer = guess, guess["completion"]  # such as Prodigy's `answer`, which only says "accept"
        lost = answer
    raise SproutError(
        f"{name} has the columns {', '.join(filter(None, (passage, question, answer)))}, and {lost} would be lost; "
        f"pass --columns {columns_hint(mapping)}, or to leave it out, --columns {columns_hint(other)}"
    )


def _column_mapping(dataset_format: DatasetFormat, present: Collection[str]) -> dict[str, str]:
    """Return the `--columns` mapping that reads the same columns as `dataset_format`."""
    if len(dataset_format.keys) == 1:
        mapping = {key: key for key in dataset_format.keys}
    else:
        mapping = dict(zip(("prompt", "completion"), dataset_format.keys, strict=True))
        mapping |= {
            key: key for key in ("input", "context", "history") if key in present and key not in dataset_format.keys
        }
    system = next((key for key in SYSTEMS if key in present), None)
    return mapping | {"system": system} if system else mapping
