"""Sources in, clean rows of each split out, with every dropped record and unused field accounted for."""

import json
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Self, cast

import numpy as np

from sprout_hf.data import version_1
from sprout_hf.data.answers import answer_of
from sprout_hf.data.cases import SOURCE, Case
from sprout_hf.data.conflicts import Conflicts, prompt_and_answer, summarise_conflicts
from sprout_hf.data.encoding import Encoder, TextCheck, Tokens
from sprout_hf.data.files import Source, memory_source
from sprout_hf.data.holdout import HEAD_ROWS, Holdout, prompt_hash, text_hash
from sprout_hf.data.messages import is_trained
from sprout_hf.data.recognition import Columns, Reading, recognise
from sprout_hf.data.records import Note, Record, Row, Unusable, as_written, normal_key
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.shapes import Purpose, has_text_prompt, read_request
from sprout_hf.data.sources import SPLITS, Sources, find_sources
from sprout_hf.data.tally import Drop, Notes, Tally
from sprout_hf.data.values import Fields, strings_in
from sprout_hf.data.workers import parallel_map, usable_cores
from sprout_hf.errors import SproutError
from sprout_hf.progress import progress_bar
from sprout_hf.storage import Json

logger = logging.getLogger(__name__)

Expand = Callable[[Row], list[Row]]

_SHAPE_RECORDS = 200  # drawn to recognise a file
_PARALLEL_BYTES = 4_000_000
_CHUNK_RECORDS = 250


@dataclass(frozen=True, slots=True)
class Example:
    row: Row
    tokens: tuple[Tokens, ...]  # empty without an encoder, and for plain text that will be cut into windows


@dataclass(slots=True)
class _Outcome:
    file: str
    line: int
    identity: int | None = None  # None for a record that could not be read
    split_key: int | None = None  # rows that share it belong in one split
    is_text: bool = False  # a plain text or a story
    prompt_and_answer: tuple[int, int] | None = None
    results: list[Example | Unusable] = field(default_factory=list)
    unused: set[str] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)


class Corpus:
    """Read `examples("validation")` before `examples("train")`: a row that is in both stays in validation."""

    default_options: type[ReadOptions] = ReadOptions

    def __init__(
        self,
        data: Sequence[str | Source | Sources],
        purpose: Purpose = "any",
        options: ReadOptions | None = None,
        encoder: Encoder | None = None,
        seed: int = 0,
        splits: Sequence[str] = SPLITS,
        workers: int | None = None,
        for_reward: bool = False,
    ) -> None:
        """`for_reward` gives each prompt its `Case`."""
        self.for_reward, self._column_names = for_reward, dict[str, None]()
        self.purpose, self.options, self.encoder, self.seed = purpose, options or self.default_options(), encoder, seed
        self.task = task = self.options.task
        self.tallies, self.notes = {split: Tally() for split in SPLITS}, Notes()
        self.on_drop: Callable[[Drop], object] = lambda drop: None
        self.share_read, self._workers = 1.0, workers
        self.columns = Columns(self.options.columns, task.columns, task.aliases)
        self._check = encoder.check if encoder else TextCheck()
        self._seen: dict[str, set[int]] = {split: set() for split in SPLITS}
        self._held_out, self._conflicts, self._record_counts = set[int](), Conflicts(), dict[str, int]()

        found = [self._find(item, splits) for item in data]
        self._prepared = bool(found) and all(sources.prepared for sources in found)
        self.sources = {split: [source for sources in found for source in getattr(sources, split)] for split in SPLITS}
        if self.options.validation:
            found.append(named := find_sources(self.options.validation, self.options.for_other_data(), ["validation"]))
            self.sources["validation"] = named.validation or named.train
        self.notes.general += [note for sources in found for note in sources.notes]
        sources = list(chain(*self.sources.values()))
        other = self._open_excluded(self.options.exclude) if self.options.exclude else None
        self._require_use(sources + (list(chain(*other.sources.values())) if other else []))
        self.shapes = {source.name: self._recognise(source) for source in sources}
        self._require_one_kind()
        if self.options.reader_version > 1:
            task.require_clear_use(self.shapes, purpose)
        self.excluded = set(map(self._split_key, other._rows(chain(*other.sources.values())))) if other else set()

    @classmethod
    def of(cls, data: str | Sequence[Row], purpose: Purpose, **settings: object) -> Self:
        """From one name, or from rows in memory."""
        return cls([data if isinstance(data, str) else memory_source(data)], purpose, **settings)  # type: ignore[arg-type]

    @property
    def inputs(self) -> list[str | Path | None]:
        """All that it reads."""
        paths = (source.path for source in chain(*self.sources.values()))
        return [*paths, self.options.exclude, self.encoder.tokenizer.name_or_path if self.encoder else None]

    def examples(self, split: str, limit: int | None = None) -> Iterator[Example]:
        """The split's rows in the order of the files, from a seeded sample of about `limit` records."""
        tally, seen = self.tallies[split], self._seen[split]
        for outcome in self._outcomes(split, limit):
            tally.source += 1
            results, identity = outcome.results, outcome.identity
            if split == "train" and outcome.split_key in self._held_out and not self._prepared:
                what = "its prompt" if self.options.split_by == "prompt" and not outcome.is_text else "it"
                results = [Unusable(f"{what} is also in the validation split", "duplicate")]
            elif identity in seen:
                results = [Unusable("it repeats an earlier row", "duplicate")]
            elif identity is not None and self._drops_repeats_of(outcome):
                seen.add(identity)
            if split == "validation" and outcome.split_key is not None:
                self._held_out.add(outcome.split_key)
            if outcome.prompt_and_answer:
                self._conflicts.add(*outcome.prompt_and_answer)
            if outcome.unused and (self.options.columns or not self._prepared):  # those of `prepare` are for reading
                self.notes.add_unused(outcome.file, outcome.unused)
            if outcome.notes and any(isinstance(result, Example) for result in results):
                self.notes.add(outcome.file, outcome.line, outcome.notes)
            for result in results:
                if isinstance(result, Unusable):
                    self._drop(Drop(split, outcome.file, outcome.line, result.reason, result.cause))
                    continue
                tally.kept += 1
                if result.tokens:
                    scored = sum(int(np.count_nonzero(sequence.weights)) for sequence in result.tokens)
                    tally.assistant_tokens = (tally.assistant_tokens or 0) + scored
                yield result

    def list_conflicts(self) -> list[Json]:
        """Once the splits have been read, list the prompts that have several answers, and add a note about them."""
        if conflicts := self._conflicts.describe(self._converted(chain(*self.sources.values()))):
            self.notes.general.append(summarise_conflicts(conflicts))
        return conflicts

    def nothing_usable(self, split: str) -> SproutError:
        names = ", ".join(source.name for source in self.sources[split] or chain(*self.sources.values()))
        drops = "; ".join(self.tallies[split].describe_drops())
        return SproutError(f"{names}: no usable {split} row" + (f". Dropped: {drops}" if drops else ""))

    def _find(self, item: str | Source | Sources, splits: Sequence[str]) -> Sources:
        if isinstance(item, str):
            return find_sources(item, self.options, splits)
        return Sources([item]) if isinstance(item, Source) else item

    def _require_use(self, sources: list[Source]) -> None:
        options = self.options
        if not options.is_shared:
            options.require_use({name for source in sources for name in source.settings})
        if options.validation_fraction and self.sources["validation"] and options.reader_version > 1:
            name = self.sources["validation"][0].name
            raise SproutError(f"{name} is the validation split, so --validation_fraction has no use; leave it out")

    def _drops_repeats_of(self, outcome: _Outcome) -> bool:
        """How often an answer is given says how far to trust it. A repeated text would only be learned by heart."""
        keep = self.options.keep_duplicates
        return not self._prepared and (outcome.is_text if keep is None else not keep)

    def _split_key(self, row: Row) -> int:
        row = self.task.origin(row)
        return prompt_hash(row) if "prompt" in row and self.options.split_by == "prompt" else _identity(row)

    def _drop(self, drop: Drop) -> None:
        if self.options.strict and drop.reason != "labelled_false":
            raise SproutError(f"{drop} (--strict)")
        self.tallies[drop.split].reasons[drop.reason] += 1
        self.tallies[drop.split].first_drops.setdefault(drop.reason, drop)
        self.on_drop(drop)

    def _records(self, source: Source) -> Iterator[Record]:
        for record in source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            elif self.options.as_version_1 and isinstance(record.value, dict):
                yield replace(record, value=version_1.as_seen(record.value, self.columns.mapping, self.task.columns))
            else:
                yield record

    def _recognise(self, source: Source) -> Reading:
        records = self._survey(source)
        rows = [record.value for record in records if isinstance(record.value, dict)]
        if not records:
            raise SproutError(f"{source.name} is empty")
        if not rows and isinstance(first := records[0].value, Unusable):
            raise SproutError(f"{source.name}: no usable row; line {records[0].line}: {first.cause}")
        self._column_names |= dict.fromkeys(name for row in rows for name in as_written(row))
        rules = (self.purpose, self.task.shapes, self.options.as_version_1, self.for_reward)
        return recognise(source.name, rows, self.columns, *rules)

    def _survey(self, source: Source) -> list[Record]:
        """Count a file's records, and return a sample of them in which every column appears."""
        with_new_column, columns, count = list[Record](), set[str](), 0

        def watched() -> Iterator[Record]:
            nonlocal count
            for record in chain.from_iterable(self._chunks([source], "Surveying")):
                count += 1
                if isinstance(record.value, dict) and len(with_new_column) < _SHAPE_RECORDS:
                    with_new_column.extend([record] if record.value.keys() - columns else [])
                    columns.update(record.value)
                yield record

        if self.options.reader_version == 1:
            return list(islice(self._records(source), _SHAPE_RECORDS))
        sample = seeded_sample(watched(), _SHAPE_RECORDS)
        self._record_counts[source.name] = count
        return sorted({id(record): record for record in with_new_column + sample}.values(), key=lambda own: own.line)

    def _output_kind(self, reading: Reading) -> str:
        if reading.shape.kind == "text" and self.purpose != "text" and self.task.makes_prompts(reading.shape):
            return "supervised"
        return "unpaired" if reading.labelled else reading.shape.kind

    def _require_one_kind(self) -> None:
        self._kinds = {self._output_kind(reading): name for name, reading in self.shapes.items()}
        if self.purpose == "any" and len(self._kinds) > 1:
            (kind, name), (other_kind, other_name), *_ = self._kinds.items()
            raise SproutError(f"{name} gives {kind} rows and {other_name} {other_kind} rows; prepare them apart")
        self.kind = next(iter(self._kinds), "supervised")

    def _open_excluded(self, name: str) -> "Corpus":
        """It is read with `--columns` if it has those, and else as it comes: it may be a run's `validation.jsonl`."""
        options = self.options.for_other_data()
        options.columns = self.options.columns if options.reader_version > 1 else None
        try:
            return Corpus([name], "any", options)
        except SproutError:
            options.columns = None
            with suppress(SproutError):
                return Corpus([name], "any", options)
            raise

    def _convert(self, record: Record, unused: set[str]) -> Row:
        if not isinstance(record.value, dict):
            raise record.value if isinstance(record.value, Unusable) else TypeError(record)
        try:
            row = self.shapes[record.file].convert(record.value, unused)
        except Unusable:
            if not self.for_reward or self.shapes[record.file].shape.kind == "text":
                raise
            row = read_request(Fields(self.columns.rename(record.value)[0], unused))  # a reward needs no answer
        if self.for_reward:
            unused -= {name for name in unused if name.startswith("column ")}
        self._check("\n".join(strings_in(row)))
        return version_1.tidied(row) if self.options.as_version_1 else row

    def _converted(self, sources: Iterable[Source]) -> Iterator[tuple[Record, Row]]:
        for record in chain.from_iterable(map(self._records, sources)):
            try:
                yield record, self._convert(record, set())
            except Unusable:
                continue  # counted when its split is read

    def _rows(self, sources: Iterable[Source]) -> Iterator[Row]:
        return (row for _, row in self._converted(sources))

    @cached_property
    def _holdout(self) -> Holdout:
        options, rows = self.options, self._rows(self.sources["train"])
        fraction = options.validation_fraction
        keeps_splits = self._prepared and not (fraction and options.reader_version > 1)
        if self.sources["validation"] or keeps_splits or fraction == 0:
            return Holdout()
        if options.split_by == "prompt" and any(reading.shape.kind != "text" for reading in self.shapes.values()):
            return Holdout.by_prompt(rows, fraction, self._split_key)
        return Holdout.by_row(rows, fraction, cuts_texts=self._kinds.keys() == {"text"} and not options.as_version_1)

    def _outcomes(self, split: str, limit: int | None) -> Iterator[_Outcome]:
        holdout = self._holdout
        sources = self.sources["train" if holdout else split]
        count = sum(self._record_counts.get(source.name, 0) for source in sources)
        self.share_read = share = min(1.0, limit / count) if limit and count else 1.0
        chunks, rng = self._chunks(sources, f"Reading {split}"), random.Random(0)
        if share < 1:
            chunks = ([record for record in chunk if rng.random() < share] for chunk in chunks)
        texts = (row.get("text", "") for row in islice(self._rows(self.sources["train"]), HEAD_ROWS))
        process = partial(self._process, split, holdout, self.task.expander(self.purpose, split, self.seed, texts))
        work = share * sum(source.size for source in sources) * (self.task.rows_per_text if split == "train" else 1)
        workers = self._workers or (usable_cores() if work > _PARALLEL_BYTES else 1)
        outcomes = chain.from_iterable(parallel_map(process, chunks, workers))
        return islice(outcomes, limit) if self.options.reader_version == 1 else outcomes

    def _chunks(self, sources: list[Source], description: str) -> Iterator[list[Record]]:
        done = 0
        with progress_bar(description, sum(source.size for source in sources), "B", unit_scale=True) as bar:
            for source in sources:
                records = self._records(source)
                while chunk := list(islice(records, _CHUNK_RECORDS)):
                    bar.update(done + int(chunk[-1].progress * source.size) - bar.n)
                    yield chunk
                done += source.size

    def _process(self, split: str, holdout: Holdout, expand: Expand, records: list[Record]) -> list[_Outcome]:
        """All the work that needs no other record, so that it can run in any process."""
        outcomes = []
        for record in records:
            outcome = _Outcome(record.file, record.line)
            try:
                whole = self._convert(record, outcome.unused)
            except Unusable as problem:
                if not holdout or split == "train":  # it belongs to no split, and is counted once
                    outcomes.append(replace(outcome, results=[problem]))
                continue
            if (row := holdout.part(whole, split) if holdout else whole) is None:
                continue
            try:
                if self.excluded and self._split_key(whole) in self.excluded:
                    raise Unusable("it is in the excluded file", "excluded")
                outcome.identity, outcome.is_text = _identity(row), "text" in self.task.origin(row)
                if "completion" in row and self.purpose in ("any", "supervised", "unpaired") and not outcome.is_text:
                    outcome.prompt_and_answer = prompt_and_answer(row)
                rows = self._final_rows(row, expand, outcome)
                if self.for_reward:
                    rows = [own | self._case(record, own, derived="text" in row).as_columns() for own in rows]
                    outcome.identity = _identity({"rows": [own | {SOURCE: ""} for own in rows]})
                outcome.split_key = self._split_key(row) if self.options.split_by == "prompt" else outcome.identity
                outcome.results = [self._example(own, outcome.notes) for own in rows]
            except Unusable as problem:
                outcome.results = [problem]
            outcomes.append(outcome)
        return outcomes

    def _case(self, record: Record, row: Row, derived: bool) -> Case:
        value, source = cast(Row, record.value), f"{record.file}, line {record.line}"
        written = self._column_names | as_written(value)
        if derived or self.shapes[record.file].shape in self.task.shapes:
            read = ("text", *self.task.columns, *self.task.aliases)
            others = {name: cell for name, cell in written.items() if normal_key(name) not in read}
            return Case(others | {"prompt": row["prompt"][-1]["content"]}, True, answer_of(row), source)
        return Case(written, has_text_prompt(self.columns.rename(value)[0], row["prompt"]), answer_of(row), source)

    def _final_rows(self, row: Row, expand: Expand, outcome: _Outcome) -> list[Row]:
        if self.purpose == "unpaired":
            if len(row.get("completion", ())) > 1:
                outcome.notes.append(Note("its label counts for the last answer, and not for the tool calls before it"))
            return _unpaired(row)
        if self.purpose != "any" and not row.pop("label", True):
            if self.purpose != "prompts":
                raise Unusable("its answer is labelled false", "labelled_false")
            del row["completion"]
        if self.purpose == "text":
            if "text" in row:
                return [{"text": row["text"]}]
            outcome.notes.append(Note("as plain text, only the answers are used"))
            turns = row["prompt"] + row["completion"][:-1] if self.options.reader_version > 1 else []
            earlier = [turn for turn in turns if is_trained(turn) and turn["content"].strip()]
            return [{"text": turn["content"]} for turn in (*earlier, row["completion"][-1])]
        return expand(row) if "text" in row else [row]

    def _example(self, row: Row, notes: list[Note]) -> Example | Unusable:
        try:
            if self.encoder and self.for_reward:
                return Example(row, (self.encoder.request(row, notes),))
            encoded = self.encoder and self.purpose not in ("text", "prompts")
            return Example(row, self.encoder.row(row, notes) if self.encoder and encoded else ())
        except Unusable as problem:
            return problem


def _unpaired(row: Row) -> list[Row]:
    if "label" in row:
        return [row]
    shared = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    return [shared | {"completion": row[side], "label": side == "chosen"} for side in ("chosen", "rejected")]


def _identity(row: Row) -> int:
    """Equal for the same text, whatever its white space and other columns, or for the same whole row."""
    text = row.get("text")
    return text_hash(" ".join(text.split()) if text else json.dumps(row))
