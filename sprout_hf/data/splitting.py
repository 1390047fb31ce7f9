"""The stage that gives each row its split, and keeps the prompts of validation out of training.

Raw and prepared rows both go through `split_rows`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from sprout_hf.data.conversion import convert, rows_or_prompts, sample_rows, usable_rows
from sprout_hf.data.corrections import CORRECTED, Precedence
from sprout_hf.data.holdout import Holdout, content_hash, find_common_openings, prompt_hash
from sprout_hf.data.opening import OpenData, read_records
from sprout_hf.data.records import Record, SourcedRow
from sprout_hf.tokenization.account import SPLITS, Drop
from sprout_hf.tokenization.rows import Note, Row, UnusableRecord, each_turn
from sprout_hf.utils.sampling import loose_hash

logger = logging.getLogger(__name__)

_NOTHING_HELD_OUT = Holdout()
_ALREADY_TRAINED = Note("not held out, since the starting model was trained on the same prompt")


def split_rows(
    data: OpenData,
    splits: Sequence[str] = SPLITS,
    limit: int | None = None,
    was_trained: Callable[[Row], bool] | None = None,
    with_system_and_tools: Callable[[Row], Row] = dict,
) -> Iterator[SourcedRow]:
    """Stream the rows of `splits`, and count those that cannot be converted or must be left out.

    Args:
        data: The result of `open_data`.
        splits: The splits to read.
        limit: Read only a seeded sample of about this many records.
        was_trained: Says whether the starting model was trained on a row, which is then not held out.
        with_system_and_tools: Gives a row the system message and tools that a later transform will put in place of
            its own. Rows of different files are compared in that form.
    """
    account = data.account
    rules = _Rules(data, splits, was_trained, with_system_and_tools)
    # With a holdout, the training files supply the rows of both splits.
    file_splits = ["train"] if rules.holdout else [split for split in SPLITS if split in splits]
    for file_split in file_splits:
        description = "Reading the data" if rules.holdout else f"Reading {file_split}"
        for record in _records(data, file_split, limit, description):
            unused: set[str] = set()
            try:
                row = convert(data, record, unused)
            except UnusableRecord as problem:
                if problem.reason == "control_token":  # if it is held out, it still counts in a score, as wrong
                    row = data.readings[record.file].convert(cast(Row, record.value), set())
                    if file_split == "validation" or rules.holdout_for(record, row).part(row, "validation"):
                        account.refused_validation.append(row)
                if file_split in splits:
                    account.counts[file_split].source += 1
                    account.drop(Drop(file_split, record.file, record.line, problem.reason, problem.cause))
                continue
            if unused and (data.options.columns or not data.sources.prepared):  # `prepare` adds columns for people
                account.notes.add_unused(record.file, unused)

            if rules.holdout:
                holdout = rules.holdout_for(record, row)
                parts = {split: holdout.part(row, split) for split in splits}
            else:
                parts = {file_split: row}
            for split, part in parts.items():
                if part is None:
                    continue
                account.counts[split].source += 1
                try:
                    rules.refuse_if_unwanted(record, row, split)
                except UnusableRecord as problem:
                    account.drop(Drop(split, record.file, record.line, problem.reason, problem.cause))
                else:
                    yield SourcedRow(split, record, part)


def excluded_prompts(data: OpenData) -> set[int]:
    """Return the `prompt_hash` of each row of `--exclude`, here or in `sprout prepare`. A text counts as a prompt."""
    rows = rows_or_prompts(data.excluded, data.excluded.sources.all) if data.excluded else ()
    hashes = {prompt_hash(row) if "prompt" in row else loose_hash([row["text"]]) for row in rows}
    return hashes | data.sources.excluded_prompts


def validation_prompts(data: OpenData) -> set[int]:
    """Return the `prompt_hash` of each row of the validation files, even of those that are not scored."""
    return {prompt_hash(row) for row in rows_or_prompts(data, data.sources.validation) if "prompt" in row}


def _records(data: OpenData, split: str, limit: int | None, description: str) -> Iterator[Record]:
    sources, account = data.sources[split], data.account
    count = sum(account.record_counts[source.name] for source in sources)
    account.fraction_read = min(1.0, limit / count) if limit and count else 1.0
    return read_records(sources, data.columns, account, description, account.fraction_read)


class _Rules:
    """Decides which rows are held out and which are left out. Setting it up may take a pass over the files."""

    def __init__(
        self,
        data: OpenData,
        splits: Sequence[str],
        was_trained: Callable[[Row], bool] | None,
        with_system_and_tools: Callable[[Row], Row],
    ) -> None:
        self.data, self.was_trained, self.with_system_and_tools = data, was_trained, with_system_and_tools
        self.by_prompt = data.options.split_by == "prompt"
        self.common_openings = find_common_openings(sample_rows(data))
        self.excluded = self._keys_of_excluded(data.excluded) if data.excluded else set()
        self.in_validation: set[int] = set()
        if "train" in splits and not data.sources.is_disjoint:
            self.in_validation = set(map(self._match_key, rows_or_prompts(data, data.sources.validation)))
        self.precedence = self._find_precedence()
        self.holdout = self._choose_holdout()

        data.account.corrected_model = self.precedence.corrected_model
        if data.sources.validation:
            is_predicted = any(map(data.columns.is_predicted, data.sample("validation")))
        else:
            is_predicted = self.precedence.has_only_predictions
        data.account.is_model_labelled = data.sources.model_labelled or is_predicted

    def holdout_for(self, record: Record, row: Row) -> Holdout:
        """Return the rule that gives a training file's row its split."""
        if not self.holdout or self.precedence.is_never_held_out(row):
            return _NOTHING_HELD_OUT
        if self.was_trained and self.holdout.part(row, "validation") and self._was_trained_on(row):
            self.data.account.notes.add(record.file, record.line, [_ALREADY_TRAINED])
            return _NOTHING_HELD_OUT
        return self.holdout

    def refuse_if_unwanted(self, record: Record, row: Row, split: str) -> None:
        if self._is_among(row, self.excluded):
            raise UnusableRecord("it is in the excluded file", "excluded")
        if split == "train" and self._is_among(row, self.in_validation):
            subject = "its prompt" if self.by_prompt and "prompt" in self.data.text_reader.original_row(row) else "it"
            raise UnusableRecord(f"{subject} is also in the validation split", "duplicate")
        if split == "validation" and self._was_trained_on(row):
            raise UnusableRecord("the starting model was trained on it", "trained")
        if split == "train" or not self.data.sources.validation:  # a validation file keeps its own answers
            self.precedence.refuse_if_overruled(record, row)

    def _keys_of_excluded(self, excluded: OpenData) -> set[int]:
        keys, as_prompts = set(), set()
        for row in rows_or_prompts(excluded, excluded.sources.all):
            keys.add(self._match_key(row))
            if "text" in row:  # a column of texts may be another file's prompts
                as_prompts.add(loose_hash([row["text"]]))
        if self.data.options.exclude:
            logger.info("Excluding %s prompts or texts of %s", f"{len(keys):,}", self.data.options.exclude)
        return keys | as_prompts

    def _find_precedence(self) -> Precedence:
        columns = self.data.columns
        has_predictions_or_corrections = columns.reads_predictions and any(
            CORRECTED in record or columns.is_predicted(record) for record in self.data.sample("train")
        )
        rows = usable_rows(self.data, self.data.sources.train) if has_predictions_or_corrections else ()
        return Precedence(rows, columns.is_predicted, self._prompt_key, self.with_system_and_tools)

    def _choose_holdout(self) -> Holdout:
        data, fraction = self.data, self.data.options.validation_fraction
        if data.sources.validation or fraction == 0 or (data.sources.prepared and not fraction):
            return _NOTHING_HELD_OUT
        rows = (row for _, row in usable_rows(data, data.sources.train) if not self.precedence.is_never_held_out(row))
        has_prompts = any(reading.dataset_format.kind != "text" for reading in data.readings.values())
        if self.by_prompt and has_prompts:
            return Holdout.by_prompt(rows, fraction, self._split_key)
        return Holdout.by_row(rows, fraction, cuts_texts=data.kinds.keys() == {"text"})

    def _was_trained_on(self, row: Row) -> bool:
        """Return whether the starting model was trained on any answer of a row, ignoring a common opening turn."""
        if not self.was_trained or "prompt" not in row:
            return False
        turns = each_turn(row)
        if len(turns) > 1 and prompt_hash(row) in self.common_openings:
            turns = turns[1:]
        return any(map(self.was_trained, turns))

    def _is_among(self, row: Row, keys: set[int]) -> bool:
        if not keys:
            return False
        return self._match_key(row) in keys or ("prompt" in row and self._match_key({"prompt": row["prompt"]}) in keys)

    def _prompt_key(self, row: Row) -> int:
        return prompt_hash(row, self.common_openings) if "prompt" in row else content_hash(row)

    def _split_key(self, row: Row) -> int:
        """Return a hash that is equal for rows that belong in the same split."""
        row = self.data.text_reader.original_row(row)
        return self._prompt_key(row) if self.by_prompt else content_hash(row)

    def _match_key(self, row: Row) -> int:
        """Return the hash by which a row of one file is found in another, which may already have `--system`."""
        if "prompt" in row and self.by_prompt:
            row = row | {"prompt": self.with_system_and_tools({"prompt": row["prompt"]})["prompt"]}
        has_only_a_prompt = row.keys().isdisjoint(("text", "completion", "chosen"))
        return self._prompt_key(row) if has_only_a_prompt else self._split_key(row)
