"""The last stage of reading: drop repeated rows, and give the others the shape that their purpose needs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import cast

from sprout_hf.data.conflicts import prompt_and_answer, summarise_conflicts
from sprout_hf.data.conversion import usable_rows
from sprout_hf.data.formats import has_text_prompt
from sprout_hf.data.holdout import HEAD_ROWS, content_hash
from sprout_hf.data.opening import OpenData
from sprout_hf.data.records import SourcedRow, Transform, as_written
from sprout_hf.storage import Json
from sprout_hf.tokenization.account import Drop
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import SOURCE_COLUMN, Note, Row, UnusableRecord, answer_of, answer_texts, unpaired


def transform_rows(
    data: OpenData, items: Iterable[SourcedRow], seed: int = 0, extra_transforms: Sequence[Transform] = ()
) -> Iterator[SourcedRow]:
    """Apply the transforms of the data's purpose, those of its plain texts, and then `extra_transforms`.

    If a transform refuses a row, its whole record is dropped and counted.
    """
    training_texts = (row.get("text", "") for _, row in islice(usable_rows(data, data.sources.train), HEAD_ROWS))
    for_texts = data.text_reader.transforms(data.readings, data.purpose, seed, training_texts)
    transforms = [*_transforms_for_purpose(data), *for_texts, *extra_transforms]
    for split, record, first_row in items:
        rows = [first_row]
        try:
            for transform in transforms:
                rows = [new for row in rows for new in transform(SourcedRow(split, record, row))]
        except UnusableRecord as problem:
            data.account.drop(Drop(split, record.file, record.line, problem.reason, problem.cause))
            continue
        data.account.counts[split].kept += len(rows)
        for row in rows:
            yield SourcedRow(split, record, row)


def list_conflicts(data: OpenData) -> list[Json]:
    """List the prompts that have several answers, and add a note about them. Call this after reading the rows."""
    conflicts = data.account.conflicts.describe(usable_rows(data, data.sources.all))
    if conflicts:
        data.account.notes.general.append(summarise_conflicts(conflicts))
    return conflicts


def _transforms_for_purpose(data: OpenData) -> list[Transform]:
    note_conflict = partial(_note_conflict, data)
    refuse_duplicate = partial(_refuse_duplicate, data, set())
    match data.purpose:
        case "any":  # `sprout prepare`
            return [note_conflict, refuse_duplicate]
        case "supervised" | "preference":  # SFT, DPO and ORPO
            return [note_conflict, refuse_duplicate, _refuse_false_answer]
        case "unpaired":  # KTO
            return [note_conflict, refuse_duplicate, partial(_as_unpaired, data)]
        case "text":  # pretraining and replay
            return [refuse_duplicate, _refuse_false_answer, partial(_as_texts, data)]
        case "prompts" | "references":  # `sprout pairs` and `sprout evaluate`
            return [refuse_duplicate, _without_false_answer]
        case "rewards":  # GRPO, and any command with --reward
            names = [name for reading in data.readings.values() for row in reading.sample for name in as_written(row)]
            return [_without_false_answer, partial(_with_reward_columns, data, dict.fromkeys(names)), refuse_duplicate]


def _note_conflict(data: OpenData, item: SourcedRow) -> list[Row]:
    if "completion" in item.row and "text" not in data.text_reader.original_row(item.row):
        data.account.conflicts.add(*prompt_and_answer(item.row))
    return [item.row]


def _refuse_duplicate(data: OpenData, seen: set[tuple[str, int]], item: SourcedRow) -> list[Row]:
    row, keep = item.row, data.options.keep_duplicates
    if keep is None:  # a repeated answer is evidence for it, but a repeated text would only be memorised
        keep = "text" not in data.text_reader.original_row(row)
    if keep or data.sources.prepared:
        return [row]
    # A reward sees every column, so rows that differ in any are not duplicates.
    content = {"row": row | {SOURCE_COLUMN: ""}} if SOURCE_COLUMN in row else row
    identity = (item.split, content_hash(content))
    if identity in seen:
        raise UnusableRecord("it repeats an earlier row", "duplicate")
    seen.add(identity)
    return [row]


def _refuse_false_answer(item: SourcedRow) -> list[Row]:
    if not item.row.pop("label", True):
        raise UnusableRecord("its answer is labelled false", "labelled_false")
    return [item.row]


def _without_false_answer(item: SourcedRow) -> list[Row]:
    if not item.row.pop("label", True):
        del item.row["completion"]
    return [item.row]


def _as_unpaired(data: OpenData, item: SourcedRow) -> list[Row]:
    if len(item.row.get("completion", ())) > 1:
        note = Note("its label counts for the last answer, and not for the tool calls before it")
        data.account.notes.add(item.record.file, item.record.line, [note])
    return unpaired(item.row)


def _as_texts(data: OpenData, item: SourcedRow) -> list[Row]:
    if "text" in item.row:
        return [{"text": item.row["text"]}]
    data.account.notes.add(item.record.file, item.record.line, [Note("as plain text, only the answers are used")])
    return answer_texts(item.row)


def _with_reward_columns(data: OpenData, every_column: Row, item: SourcedRow) -> list[Row]:
    """Add what a reward is told about the row's record. A column that only other records have is None."""
    row, cells = item.row, cast(Row, item.record.value)
    as_text = "prompt" not in row or has_text_prompt(data.columns.rename(cells)[0], row["prompt"])
    source = f"{item.record.file}, line {item.record.line}"
    return [row | Example(every_column | as_written(cells), as_text, answer_of(row), source).as_columns()]
