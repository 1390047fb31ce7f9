"""Read files into the rows of each split, and account for every dropped record and unused field."""

import json
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, product
from operator import attrgetter
from pathlib import Path
from typing import Self, cast

from sprout_hf.data.answers import answer_of, each_turn
from sprout_hf.data.columns import Columns, only_inputs
from sprout_hf.data.corrections import CORRECTED, Precedence
from sprout_hf.data.formats import Purpose, has_text_prompt, is_trained, read_request
from sprout_hf.data.holdout import (
    HEAD_ROWS,
    Conflicts,
    Holdout,
    find_common_openings,
    loose_hash,
    prompt_and_answer,
    prompt_hash,
    seeded_sample,
    summarise_conflicts,
    text_hash,
)
from sprout_hf.data.recognition import Reading, recognise, refuse_lost_label
from sprout_hf.data.records import (
    SOURCE_COLUMN,
    Counts,
    Drop,
    Example,
    Fields,
    Note,
    Notes,
    Record,
    Row,
    UnusableRecord,
    as_written,
    normalise_key,
    strings_in,
)
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import SPLITS, Source, Sources, find_sources, memory_source
from sprout_hf.data.stories import (
    STORIES,
    STORY_COLUMNS,
    STORY_FORMATS,
    Instructions,
    derives_instructions,
    require_stories,
    source_story,
    text_use_is_given,
)
from sprout_hf.data.task import StatedTask
from sprout_hf.data.tokenization import TextCheck
from sprout_hf.display import progress_bar
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json

logger = logging.getLogger(__name__)

_SAMPLED_RECORDS = 200  # how many records are drawn to recognise a file's format
_NOTHING_HELD_OUT = Holdout()
_LISTED_DROPS = 1_000_000  # further dropped records are only counted


class Corpus:
    """Reads files, folders or Hub datasets as TRL's conversational rows.

    Args:
        data: Names, or sources that are already open.
        purpose: What the rows are for, which decides the formats that are accepted.
        options: Columns, splits and the like.
        check: Refuses text that holds a model's control tokens. By default Sprout's.
        seed: The seed of derived instructions.
        splits: The splits that will be read. Others are not downloaded.
        for_reward: Give each prompt all columns of its record, for a reward.
        for_scoring: Keep the rows that a model cannot get right, and take only a person's answers for references.
    """

    def __init__(
        self,
        data: Sequence[str | Source | Sources],
        purpose: Purpose = "any",
        options: DataOptions | None = None,
        check: TextCheck | None = None,
        seed: int = 0,
        splits: Sequence[str] = SPLITS,
        for_reward: bool = False,
        for_scoring: bool = False,
    ) -> None:
        self.purpose, self.seed, self.for_reward, self.for_scoring = purpose, seed, for_reward, for_scoring
        self.options = options = options or DataOptions()
        unwraps, self._check = options.reader_version > 1, check or TextCheck()
        reads_predictions = unwraps and (for_scoring or purpose in ("any", "supervised"))
        self.columns = Columns(options.columns, unwraps, reads_predictions, for_scoring)
        self.stated = StatedTask(options)
        try:
            self._check("\n".join(strings_in([self.stated.system, self.stated.tools])))
        except UnusableRecord as problem:
            raise SproutError(f"--system or --tools is refused: {problem.cause}") from problem
        self.counts, self.notes, self.drops = {split: Counts() for split in SPLITS}, Notes(), list[Drop]()
        self.fraction_read = 1.0
        self._seen: dict[str, set[int]] = {split: set() for split in SPLITS}  # the hashes of rows that must not repeat
        self._conflicts = Conflicts()
        self.was_trained: Callable[[Row], bool] | None = None  # whether the starting model was trained on a row
        self.refused_validation: list[Row] = []  # rows that cannot be trained on, but still count in a score
        self._record_counts, self._column_names = dict[str, int](), dict[str, None]()

        opened = [self._find(item, splits) for item in data]
        self._prepared = bool(opened) and all(sources.prepared for sources in opened)
        self.sources = {split: [source for sources in opened for source in getattr(sources, split)] for split in SPLITS}
        if options.validation:
            opened.append(named := find_sources(options.validation, options.for_other_data(), ["validation"]))
            self.sources["validation"] = named.validation or named.train
        self._keeps_splits = self._prepared and len(opened) == 1
        self._prepared_from_predictions = any(sources.model_labelled for sources in opened) and not options.validation
        self._prepared_with = next((sources.prepared_with for sources in opened if sources.prepared_with), {})
        self.notes.general += [note for sources in opened for note in sources.notes]
        excluded = self._open_excluded(options.exclude) if options.exclude else None
        self._require_use(self.all_sources + (excluded.all_sources if excluded else []))
        self.readings = {source.name: self._recognise(source) for source in self.all_sources}
        self._require_columns()
        self._require_clear_use()
        self.excluded: set[int] = set()
        if excluded:
            rows = list(excluded._rows_or_prompts(excluded.all_sources))
            self.excluded = set(map(self._match_key, rows))
            logger.info("Excluding %s prompts or texts of %s", f"{len(self.excluded):,}", options.exclude)
            # A column of texts may be another file's prompts.
            self.excluded.update(loose_hash([row["text"]]) for row in rows if "text" in row)

    @classmethod
    def of(cls, data: str | Sequence[Row], purpose: Purpose, options: DataOptions | None = None) -> Self:
        """Open a single file, folder or Hub dataset, or rows that are in memory."""
        return cls([data if isinstance(data, str) else memory_source(data)], purpose, options)

    @property
    def all_sources(self) -> list[Source]:
        return list(chain(*self.sources.values()))

    @property
    def inputs(self) -> list[str | Path | None]:
        """Return every file that the corpus reads, so that no output replaces one."""
        return [
            *(source.path for source in self.all_sources),
            self.options.exclude,
            self.options.tools,
            self.options.schema,
        ]

    @property
    def columns_and_schema(self) -> Json:
        """Return the `columns` and the `schema` that the user gave, here or to `sprout prepare`."""
        given = {"columns": self.columns.mapping, "schema": self.stated.schema}
        return self._prepared_with | {name: value for name, value in given.items() if value}

    @property
    def is_model_labelled(self) -> bool:
        """Whether the answers of the validation split are, at least in part, a model's predictions."""
        if self._prepared_from_predictions:
            return True
        if not self.sources["validation"]:
            return self.precedence.has_only_predictions
        sample = (record for source in self.sources["validation"] for record in self.readings[source.name].sample)
        return any(map(self.columns.is_predicted, sample))

    @property
    def uses_tools(self) -> bool:
        """Whether a sample of the rows, in which every column appears, has tools or calls."""
        rows = self._sample_rows
        turns = (turn for row in rows for key in ("prompt", "completion", "chosen") for turn in row.get(key, ()))
        return bool(self.stated.tools) or any("tools" in row for row in rows) or any("tool_calls" in t for t in turns)

    def rows(self, split: str, limit: int | None = None) -> Iterator[Row]:
        return (row for _, _, row in self.read([split], limit))

    def read(self, splits: Sequence[str] = SPLITS, limit: int | None = None) -> Iterator[tuple[str, Record, Row]]:
        """Stream each row with its split and its record, from all records or a seeded sample of about `limit`."""
        holdout = self._holdout
        # With a holdout, the training files supply the rows of both splits.
        for file_split in ["train"] if holdout else [split for split in SPLITS if split in splits]:
            description = f"Reading {'the data' if holdout else file_split}"
            for record in self._sample_records(self.sources[file_split], limit, description):
                if limit and self.options.reader_version == 1 and self.counts[file_split].source >= limit:
                    break
                unused: set[str] = set()
                try:
                    whole = self._convert(record, unused)
                except UnusableRecord as problem:
                    if problem.reason == "control_token":
                        row = self.readings[record.file].convert(cast(Row, record.value), set())
                        if file_split == "validation" or self._rule_for(record, row).part(row, "validation"):
                            self.refused_validation.append(row)
                    if file_split in splits:
                        self.counts[file_split].source += 1
                        self.drop(Drop(file_split, record.file, record.line, problem.reason, problem.cause))
                    continue
                if unused and (self.options.columns or not self._prepared):  # `prepare` adds columns for people to read
                    self.notes.add_unused(record.file, unused)
                rule = self._rule_for(record, whole)
                for split in splits if holdout else (file_split,):
                    if (part := rule.part(whole, split) if holdout else whole) is not None:
                        yield from ((split, record, row) for row in self._accept(record, whole, part, split))

    def drop(self, drop: Drop) -> None:
        """Count a dropped record. Under `--strict`, raise instead, unless the user meant it to be left out."""
        if self.options.strict and drop.reason not in ("labelled_false", "overruled", "undecided", "trained"):
            raise SproutError(f"{drop} (--strict)")
        self.counts[drop.split].reasons[drop.reason] += 1
        self.counts[drop.split].first_drops.setdefault(drop.reason, drop)
        if len(self.drops) < _LISTED_DROPS:
            self.drops.append(drop)

    def list_conflicts(self) -> list[Json]:
        """List the prompts that have several answers, and add a note about them. Call this after `read`."""
        if conflicts := self._conflicts.describe(self._usable_rows(self.all_sources)):
            self.notes.general.append(summarise_conflicts(conflicts))
        return conflicts

    def log_remarks(self, split: str) -> None:
        """Warn of the records that were dropped from `split`, and give the notes on the files."""
        for line in self.counts[split].describe_drops():
            logger.warning("Dropped: %s", line)
        for line in self.notes.lines():
            logger.warning("Note: %s", line)

    def no_rows_error(self, split: str) -> SproutError:
        names = ", ".join(source.name for source in self.sources[split] or self.all_sources)
        drops = "; ".join(self.counts[split].describe_drops())
        return SproutError(f"{names}: no usable {split} row" + (f". Dropped: {drops}" if drops else ""))

    # Opening the files

    def _find(self, item: str | Source | Sources, splits: Sequence[str]) -> Sources:
        if isinstance(item, str):
            return find_sources(item, self.options, splits)
        return Sources([item]) if isinstance(item, Source) else item

    def _open_excluded(self, name: str) -> "Corpus":
        """Open the `--exclude` file with `--columns`, with only their inputs, or else without any."""
        options, errors = self.options.for_other_data(), []
        given = self.options.columns if options.reader_version > 1 else None
        purposes: tuple[Purpose, ...] = ("any", "prompts")  # only the second takes a file that has no answers
        for columns, purpose in product((given, only_inputs(Columns(given).mapping), None), purposes):
            options.columns = columns
            try:
                return Corpus([name], purpose, options)
            except SproutError as error:
                errors.append(error)
        raise errors[0]

    def _require_use(self, sources: list[Source]) -> None:
        """Refuse options that would have no effect on these sources."""
        options = self.options
        if not options.from_other_file:
            options.require_use({name for source in sources for name in source.settings})
        if options.validation_fraction and self.sources["validation"] and options.reader_version > 1:
            name = self.sources["validation"][0].name
            raise SproutError(f"{name} is the validation split, so --validation_fraction has no use; leave it out")

    def _recognise(self, source: Source) -> Reading:
        records = self._survey(source)
        rows = [record.value for record in records if isinstance(record.value, dict)]
        if not records:
            raise SproutError(f"{source.name} is empty")
        if not rows and isinstance(first := records[0].value, UnusableRecord):
            raise SproutError(f"{source.name}: no usable row; line {records[0].line}: {first.cause}")
        self._column_names |= dict.fromkeys(name for row in rows for name in as_written(row))
        return recognise(source.name, rows, self.columns, self.purpose, self.for_reward, source.is_table)

    def _survey(self, source: Source) -> list[Record]:
        """Count a file's records, and return a sample of them in which every column appears."""
        if self.options.reader_version == 1:
            return list(islice(self._records(source), _SAMPLED_RECORDS))
        with_new_column, columns = list[Record](), set[str]()

        def watched() -> Iterator[Record]:
            for count, record in enumerate(self._sample_records([source], None, "Surveying"), 1):
                self._record_counts[source.name] = count
                is_new = isinstance(record.value, dict) and not columns.issuperset(record.value)
                if is_new and len(with_new_column) < _SAMPLED_RECORDS:
                    with_new_column.append(record)
                    columns.update(cast(Row, record.value))
                yield record

        sample = seeded_sample(watched(), _SAMPLED_RECORDS)
        return sorted({id(record): record for record in with_new_column + sample}.values(), key=attrgetter("line"))

    def _require_columns(self) -> None:
        """Refuse an answer's column that no file has. A teacher's file may lack it only beside one that has it."""
        records = [record for reading in self.readings.values() for record in reading.sample]
        has_corrections = self.for_scoring and any("correction" in record for record in records)
        if absent := self.columns.absent(records, or_predicted=has_corrections):
            names = ", ".join(self.readings)
            raise SproutError(f"{names} has no column {absent[0]!r}; to use predictions, name completion=prediction")

    def _require_clear_use(self) -> None:
        """Refuse files that would give rows of several kinds, or whose use could only be guessed."""
        self._kinds = {self._output_kind(reading): name for name, reading in self.readings.items()}
        if self.purpose == "any" and len(self._kinds) > 1:
            (kind, name), (other_kind, other_name), *_ = self._kinds.items()
            raise SproutError(f"{name} gives {kind} rows and {other_name} {other_kind} rows; prepare them apart")
        self.kind = next(iter(self._kinds), "supervised")
        stated = [name for name in ("system", "tools", "schema") if getattr(self.options, name)]
        if stated and (self.purpose == "text" or (self.purpose == "any" and self.kind == "text")):
            raise SproutError(
                f"--{stated[0]} is for prompts and answers, and these rows are plain text; "
                "leave it out, or name a prompt and an answer with --columns"
            )
        texts = {
            name: reading.dataset_format
            for name, reading in self.readings.items()
            if reading.dataset_format.kind == "text"
        }
        if self.options.reader_version > 1 and not text_use_is_given(self.options, texts, self.purpose):
            for name in texts:
                refuse_lost_label(name, self.readings[name])
            require_stories(texts, {name: self.readings[name].sample for name in texts}, self.purpose)

    def _output_kind(self, reading: Reading) -> str:
        is_text = reading.dataset_format.kind == "text" and self.purpose != "text"
        if is_text and derives_instructions(self.options, reading.dataset_format is STORIES, "any"):
            return "supervised"
        return "unpaired" if reading.labelled else reading.dataset_format.kind

    # From a record to its rows

    def _records(self, source: Source) -> Iterator[Record]:
        for record in source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            else:
                yield record

    def _sample_records(self, sources: list[Source], limit: int | None, description: str) -> Iterator[Record]:
        """Stream all records, or a seeded sample of about `limit`, with a progress bar."""
        count = sum(self._record_counts.get(source.name, 0) for source in sources)
        self.fraction_read = share = min(1.0, limit / count) if limit and count else 1.0
        rng, done = random.Random(0), 0
        with progress_bar(description, sum(source.size for source in sources), "B", unit_scale=True) as bar:
            for source in sources:
                for record in self._records(source):
                    bar.update(done + int(record.progress * source.size) - bar.n)
                    if share == 1 or rng.random() < share:
                        yield record
                done += source.size

    def _convert(self, record: Record, unused: set[str]) -> Row:
        """Return a record as a row, or raise `UnusableRecord`. The fields that were not read are added to `unused`."""
        if not isinstance(record.value, dict):
            raise record.value if isinstance(record.value, UnusableRecord) else TypeError(record)
        try:
            row = self.readings[record.file].convert(record.value, unused)
        except UnusableRecord:
            if not self.for_reward or self.readings[record.file].dataset_format.kind == "text":
                raise
            row = read_request(Fields(self.columns.rename(record.value)[0], unused))  # a reward needs no answer
        if self.for_reward:
            unused -= {name for name in unused if name.startswith("column ")}
        if not self.for_scoring or "text" in row:
            self._check("\n".join(strings_in(row)))
        return row

    def _usable_rows(self, sources: Iterable[Source]) -> Iterator[tuple[Record, Row]]:
        for record in chain.from_iterable(map(self._records, sources)):
            try:
                yield record, self._convert(record, set())
            except UnusableRecord:
                continue  # `read` counts it as dropped

    def _rows_or_prompts(self, sources: Iterable[Source]) -> Iterator[Row]:
        """Yield each record as a row, or only its prompt if its answer is blank or cannot be read."""
        for record in chain.from_iterable(map(self._records, sources)):
            if isinstance(record.value, dict):
                try:
                    yield self.readings[record.file].convert(record.value, set())
                except UnusableRecord:
                    with suppress(UnusableRecord):
                        yield read_request(Fields(self.columns.rename(record.value)[0], set()))

    @cached_property
    def _validation_keys(self) -> set[int]:
        """Return the keys of the validation files' rows, whether or not that split is read."""
        return (
            set()
            if self._keeps_splits
            else set(map(self._match_key, self._rows_or_prompts(self.sources["validation"])))
        )

    def _rule_for(self, record: Record, row: Row) -> Holdout:
        """Return the rule that gives a training file's row its split."""
        if not self._holdout or self.precedence.is_never_held_out(row):
            return _NOTHING_HELD_OUT
        if self.was_trained and self._holdout.part(row, "validation") and self._is_known(row):
            self.notes.add(
                record.file,
                record.line,
                [Note("not held out, since the starting model was trained on the same prompt")],
            )
            return _NOTHING_HELD_OUT
        return self._holdout

    def _is_known(self, row: Row) -> bool:
        """Return whether the starting model was trained on any answer of a row, but for a greeting that many share."""
        if not self.was_trained or "prompt" not in row:
            return False
        turns = each_turn(row)
        if len(turns) > 1 and prompt_hash(row) in self._common_openings:
            turns = turns[1:]
        return any(map(self.was_trained, turns))

    @cached_property
    def precedence(self) -> Precedence:
        sample = (record for source in self.sources["train"] for record in self.readings[source.name].sample)
        has_rivals = self.columns.reads_predictions and any(
            CORRECTED in record or self.columns.is_predicted(record) for record in sample
        )
        rows = self._usable_rows(self.sources["train"]) if has_rivals else ()
        return Precedence(rows, self.columns.is_predicted, self._prompt_key, self.stated.to_prompt)

    def _prompt_key(self, row: Row) -> int:
        return prompt_hash(row, self._common_openings) if "prompt" in row else _content_hash(row)

    @cached_property
    def _holdout(self) -> Holdout:
        options, fraction = self.options, self.options.validation_fraction
        rows = (
            row for _, row in self._usable_rows(self.sources["train"]) if not self.precedence.is_never_held_out(row)
        )
        keeps_splits = self._prepared and not (fraction and options.reader_version > 1)
        if self.sources["validation"] or keeps_splits or fraction == 0:
            return Holdout()
        if options.split_by == "prompt" and any(
            reading.dataset_format.kind != "text" for reading in self.readings.values()
        ):
            return Holdout.by_prompt(rows, fraction, self._split_key)
        return Holdout.by_row(rows, fraction, cuts_texts=self._kinds.keys() == {"text"})

    @cached_property
    def _instructions(self) -> Instructions:
        texts = (row.get("text", "") for _, row in islice(self._usable_rows(self.sources["train"]), HEAD_ROWS))
        return Instructions(self.options, self.purpose, self.seed, texts)

    @cached_property
    def _common_openings(self) -> set[int]:
        return find_common_openings(self._sample_rows)

    @cached_property
    def _sample_rows(self) -> list[Row]:
        rows = []
        for reading in self.readings.values():
            for record in reading.sample:
                with suppress(UnusableRecord):
                    rows.append(reading.convert(record, set()))
        return rows

    def _split_key(self, row: Row) -> int:
        """Return a hash that is equal for rows that belong in the same split."""
        row = source_story(row)
        return self._prompt_key(row) if self.options.split_by == "prompt" else _content_hash(row)

    def _match_key(self, row: Row) -> int:
        """Return the hash by which a row of one file is found in another, which may already have `--system`."""
        if "prompt" in row and self.options.split_by == "prompt":
            row = row | {"prompt": self.stated.with_system(row["prompt"])}
        return self._prompt_key(row) if _has_only_a_prompt(row) else self._split_key(row)

    def _is_among(self, row: Row, keys: set[int]) -> bool:
        if not keys:
            return False
        return self._match_key(row) in keys or ("prompt" in row and self._match_key({"prompt": row["prompt"]}) in keys)

    def _accept(self, record: Record, whole: Row, part: Row, split: str) -> list[Row]:
        """Count the `part` of a row that belongs to `split`, and return its final rows, or none if it is dropped."""
        self.counts[split].source += 1
        try:
            if self._is_among(whole, self.excluded):
                raise UnusableRecord("it is in the excluded file", "excluded")
            if split == "train" and self._is_among(whole, self._validation_keys):
                subject = (
                    "its prompt" if self.options.split_by == "prompt" and "prompt" in source_story(whole) else "it"
                )
                raise UnusableRecord(f"{subject} is also in the validation split", "duplicate")
            if split == "validation" and self._is_known(whole):
                raise UnusableRecord("the starting model was trained on it", "trained")
            if split == "train" or not self.sources["validation"]:  # a validation file keeps its own answers
                self.precedence.refuse_if_overruled(record, whole)
            is_text = "text" in source_story(part)
            if "completion" in part and self.purpose in ("any", "supervised", "unpaired") and not is_text:
                self._conflicts.add(*prompt_and_answer(part))
            if self.for_reward:  # a reward sees every column, so rows that differ in any are not duplicates
                rows = [
                    row | self._example(record, row, "text" in part).as_columns()
                    for row in self._final_rows(record, part, split)
                ]
                self._refuse_duplicate({"rows": [row | {SOURCE_COLUMN: ""} for row in rows]}, split, is_text)
            else:
                self._refuse_duplicate(part, split, is_text)
                rows = self._final_rows(record, part, split)
            if self.options.reader_version > 1:
                rows = [self._with_stated_task(record, row) if "prompt" in row else row for row in rows]
        except UnusableRecord as problem:
            if split == "validation" and problem.reason == "schema":
                self.refused_validation.append(self.stated.apply(part, set(), drops_misfits=False))
            self.drop(Drop(split, record.file, record.line, problem.reason, problem.cause))
            return []
        self.counts[split].kept += len(rows)
        return rows

    def _with_stated_task(self, record: Record, row: Row) -> Row:
        unused: set[str] = set()
        row = self.stated.apply(row, unused, drops_misfits=not self.for_scoring)
        if unused:
            self.notes.add_unused(record.file, unused)
        return row

    def _refuse_duplicate(self, content: Row, split: str, is_text: bool) -> None:
        """Refuse a repeated `content`, if duplicates are dropped."""
        if self._prepared:
            return
        keep = self.options.keep_duplicates
        # By default a repeated answer is kept, as evidence for it. A repeated text would only be memorised.
        drops_duplicates = is_text if keep is None else not keep
        if drops_duplicates:
            if (identity := _content_hash(content)) in self._seen[split]:
                raise UnusableRecord("it repeats an earlier row", "duplicate")
            self._seen[split].add(identity)

    def _final_rows(self, record: Record, row: Row, split: str) -> list[Row]:
        """Return the rows that `row` gives for this corpus's purpose."""
        if self.purpose == "unpaired":
            if len(row.get("completion", ())) > 1:
                note = Note("its label counts for the last answer, and not for the tool calls before it")
                self.notes.add(record.file, record.line, [note])
            return _unpaired(row)
        if self.purpose != "any" and not row.pop("label", True):
            if self.purpose != "prompts":
                raise UnusableRecord("its answer is labelled false", "labelled_false")
            del row["completion"]
        if "text" in row:
            return [{"text": row["text"]}] if self.purpose == "text" else self._instructions(row, split)
        if self.purpose != "text":
            return [row]
        self.notes.add(record.file, record.line, [Note("as plain text, only the answers are used")])
        turns = row["prompt"] + row["completion"][:-1] if self.options.reader_version > 1 else []
        earlier = [turn for turn in turns if is_trained(turn) and turn["content"].strip()]
        return [{"text": turn["content"]} for turn in (*earlier, row["completion"][-1])]

    def _example(self, record: Record, row: Row, derived: bool) -> Example:
        """Return what a reward is told about the record that `row` came from."""
        value, source = cast(Row, record.value), f"{record.file}, line {record.line}"
        written = self._column_names | as_written(value)
        if derived or self.readings[record.file].dataset_format in STORY_FORMATS:
            others = {
                name: cell for name, cell in written.items() if normalise_key(name) not in ("text", *STORY_COLUMNS)
            }
            return Example(others | {"prompt": row["prompt"][-1]["content"]}, True, answer_of(row), source)
        return Example(written, has_text_prompt(self.columns.rename(value)[0], row["prompt"]), answer_of(row), source)


def _has_only_a_prompt(row: Row) -> bool:
    return row.keys().isdisjoint(("text", "completion", "chosen"))


def _unpaired(row: Row) -> list[Row]:
    """Split a preference pair into two labelled rows. A row that has a label stays as it is."""
    if "label" in row:
        return [row]
    shared = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    return [shared | {"completion": row[side], "label": side == "chosen"} for side in ("chosen", "rejected")]


def _content_hash(row: Row) -> int:
    """Hash a text row by its text alone, with white space collapsed, and any other row as a whole."""
    text = row.get("text")
    return text_hash(" ".join(text.split()) if text else json.dumps(row))
