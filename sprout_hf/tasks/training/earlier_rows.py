"""Continue a task on new rows: mix in some of the earlier ones, and keep out those that were held out."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import cast

from sprout_hf.data.conversion import sample_rows
from sprout_hf.data.holdout import prompt_hash
from sprout_hf.data.opening import OpenData
from sprout_hf.data.records import Record, SourcedRow
from sprout_hf.data.splitting import excluded_prompts, validation_prompts
from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.answers import AnswerKind, reference_of
from sprout_hf.tasks.definition.files import run_folder
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.reading import given_task
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.runs.held_out import IS_EARLIER, as_chats
from sprout_hf.tasks.runs.trained_rows import (
    SAMPLE_FILE,
    TrainedRows,
    fingerprint,
    held_out_fingerprints,
    load_training_sample,
)
from sprout_hf.tasks.scoring.tags import labels_of, tag_names
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.tokenization.account import Drop
from sprout_hf.tokenization.rows import Note, Row, UnusableRecord, as_json
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.utils.display import counted, listed

_FEWEST_ROWS = 200  # so that a handful of new rows does not outweigh all that came before
_WAS_HELD_OUT = "an earlier run held its prompt out"


def with_earlier_rows(
    items: Iterable[SourcedRow], data: OpenData, stated: StatedTask, args: RecipeConfig, start: str, inherited: Task
) -> Iterable[SourcedRow]:
    """Return a run's rows, followed by earlier ones if it continues the task of the model `start`."""
    if args.method != "sft" or not isinstance(args, TaskTrainingOptions):
        return items
    if args.earlier_rows is not None and args.earlier_rows < 0:
        raise SproutError("--earlier_rows cannot be negative")
    if args.recorded and args.earlier_rows is None:  # a paused run goes on as it began
        return items
    if _continues(data, stated, inherited):
        return _Mixer(data, stated, args, start, inherited).mix(items)
    if args.earlier_rows:
        raise SproutError(f"--earlier_rows has no use, since {start} was not trained on this task; leave it out")
    return items


def _continues(data: OpenData, stated: StatedTask, inherited: Task) -> bool:
    """Return whether the rows are more of the `inherited` task, and not another job for the same model."""
    if not inherited.has_one_answer:
        return False
    rows = [stated.apply(row, set(), drops_misfits=False) for row in as_chats(sample_rows(data))]
    given = Task.from_json(given_task(data, stated))
    task = learn_task(rows.__iter__, given, inherited, trains_on_answers=True)
    if not task or task.kind != inherited.kind or not task.has_one_answer:
        return False
    known = _known_labels(inherited)
    has_known_labels = 2 * sum(bool(_labels_of(row, inherited) & known) for row in rows) > len(rows)
    return has_known_labels or not inherited.has_other_answers(given.columns)


def _labels_of(row: Row, task: Task) -> set[str]:
    return labels_of(reference_of(row) or "", AnswerKind(task.kind, tags=task.tags))


def _known_labels(task: Task) -> set[str]:
    if task.kind == "labels":
        return set(task.labels)
    return tag_names(task.tags) | set(argument_schemas(task.tools))


class _Mixer:
    def __init__(self, data: OpenData, stated: StatedTask, args: RecipeConfig, start: str, inherited: Task) -> None:
        self.data, self.stated, self.args, self.inherited = data, stated, args, inherited
        self.start, self.name = start, run_folder(start).name
        self.kept_out = 0

    def mix(self, items: Iterable[SourcedRow]) -> Iterator[SourcedRow]:
        answered, labels, count = set[int](), set[str](), 0
        fields: set[str] = set()
        for item in self._keeping_held_out(items):
            if "prompt" in item.row:
                answered.add(fingerprint(item.row))
            if item.split == "train":
                labels |= _labels_of(item.row, self.inherited)
                fields = fields or self._answer_columns(item.row)
                count += 1
            yield item
        if self.kept_out and not count:
            raise SproutError(
                f"{self.name} or a run before it held out every one of these prompts, so none is trained on; "
                "add other rows, or start from the base model with all your files"
            )
        if count:
            self._describe_labels(labels)
            yield from self._earlier_rows(answered, count, fields)

    def _keeping_held_out(self, items: Iterable[SourcedRow]) -> Iterator[SourcedRow]:
        """Validate on a row that an earlier run held out, or drop it if this run holds out none of its own."""
        account, options = self.data.account, self.data.options
        held_out, trained = held_out_fingerprints(self.start), TrainedRows.of(self.start)
        for split, record, row in items:
            if split == "validation" or "prompt" not in row or fingerprint(row) not in held_out or row in trained:
                yield SourcedRow(split, record, row)
                continue
            account.counts["train"].kept -= 1
            self.kept_out += 1
            if self.data.sources.validation or options.validation_fraction == 0:
                account.drop(Drop("train", record.file, record.line, "held_out", _WAS_HELD_OUT))
                continue
            account.counts["train"].source -= 1
            account.counts["validation"].source += 1
            account.counts["validation"].kept += 1
            account.notes.add(record.file, record.line, [Note(f"not trained on, since {_WAS_HELD_OUT}")])
            yield SourcedRow("validation", record, row)

    def _answer_columns(self, row: Row) -> set[str]:
        """Return the fields of a row's answer if it is made of a table's columns, of which every row has all."""
        value = as_json(reference_of(row) or "")
        has_columns = "+" in self.data.columns.mapping.get("completion", "")
        return set(value) if has_columns and isinstance(value, dict) else set()

    def _describe_labels(self, labels: set[str]) -> None:
        known = _known_labels(self.inherited)
        noun = {"labels": "labels", "tool_calls": "tools"}.get(self.inherited.kind, "tags")
        for names, remark in ((labels - known, f"new since {self.name}"), (known - labels, "absent from the new rows")):
            if known and names:
                self.data.account.notes.general.append(f"{noun} that are {remark}: {listed(sorted(names))}")

    def _earlier_rows(self, answered: set[int], new_rows: int, fields: set[str]) -> Iterator[SourcedRow]:
        """Yield the rows to mix in. None has a prompt that is answered anew, excluded, or in a validation file."""
        account, options = self.data.account, cast(TaskTrainingOptions, self.args)
        if options.earlier_rows is None or options.is_unset("earlier_rows"):
            options.set_default("earlier_rows", max(new_rows, _FEWEST_ROWS))
        if not options.earlier_rows:
            return
        sample = load_training_sample(self.start)
        excluded = excluded_prompts(self.data) | validation_prompts(self.data)
        if not sample:
            account.notes.general.append(
                f"{self.name} has none of its training rows, as an export never does, so it may forget what the new "
                "rows lack; start from its run's folder, or add the earlier files to --dataset_name"
            )
            return
        usable: dict[int, Row] = {}
        for line, row in enumerate(sample, 1):
            if fingerprint(row) not in answered and prompt_hash(row) not in excluded:
                with suppress(UnusableRecord):  # it does not fit a new --schema
                    usable[line] = self.stated.apply(row, set())
        complete = {line: row for line, row in usable.items() if fields <= self._answer_columns(row)}
        if len(complete) < len(usable):
            rows = counted(len(usable) - len(complete), "earlier row")
            account.notes.general.append(
                f"{rows} cannot be mixed in, for lack of an answer column that the new rows have"
            )
        labels = {line: _labels_of(row, self.inherited) for line, row in complete.items()}
        lines = _rare_labels_first(labels)[: options.earlier_rows]
        if lines:
            rows = counted(len(lines), "row")
            account.notes.general.append(
                f"mixed in {rows} of {self.name}, so that the model does not forget (--earlier_rows 0 mixes in none)"
            )
        for line in sorted(lines):
            account.counts["train"].source += 1
            account.counts["train"].kept += 1
            record = Record(str(run_folder(self.start) / SAMPLE_FILE), line, {})
            yield SourcedRow("train", record, usable[line] | {IS_EARLIER: "yes"})


def _rare_labels_first(labels: dict[int, set[str]]) -> list[int]:
    """Shuffle the rows with these labels, so that every label has one row before any has a second."""
    uses, turns = Counter[str](), {}
    for line in random.Random(0).sample(list(labels), len(labels)):
        own = labels[line] or {""}
        uses.update(own)
        turns[line] = min(uses[label] for label in own)
    return sorted(turns, key=turns.__getitem__)
