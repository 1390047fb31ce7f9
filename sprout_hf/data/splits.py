"""Sources in, clean rows of each split out, with every dropped record accounted for."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Self

import numpy as np

from sprout_hf.data.encoding import Encoder, TextCheck, Tokens
from sprout_hf.data.records import Record, Row, Unusable
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.shapes import Columns, Kind, Purpose, Shape, recognise
from sprout_hf.data.sources import SPLITS, Source, Sources, find_sources, memory_source
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.data.workers import parallel_map, usable_cores
from sprout_hf.errors import SproutError
from sprout_hf.progress import progress_bar

logger = logging.getLogger(__name__)

Expand = Callable[[Row], list[Row]]

_KINDS: dict[Purpose, tuple[Kind, ...]] = {
    "any": ("preference", "supervised", "text"),
    "supervised": ("supervised", "text"),
    "preference": ("preference",),
    "text": ("supervised", "text"),
    "prompts": ("preference", "supervised", "text", "prompt"),
}
_SHAPE_RECORDS = 200  # looked at to recognise a file
_HEAD_RECORDS = 20_000  # looked at to size the validation split and for a task to learn from
_PARALLEL_BYTES = 4_000_000
_CHUNK_RECORDS = 250
_EXCLUDED = Unusable("it is in the excluded file", "excluded")


@dataclass(frozen=True, slots=True)
class Example:
    row: Row
    tokens: tuple[Tokens, ...]  # empty without an encoder, and for plain text that will be cut into windows


@dataclass(frozen=True, slots=True)
class _Outcome:
    file: str
    line: int
    identity: int | None  # None for a record that could not be read
    results: list[Example | Unusable]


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
    ) -> None:
        self.purpose, self.options, self.encoder, self.seed = purpose, options or self.default_options(), encoder, seed
        self.task = task = self.options.task
        self.tallies = {split: Tally() for split in SPLITS}
        self.on_drop: Callable[[Drop], object] = lambda drop: None
        self.share_read, self._workers = 0.0, workers
        self._columns = Columns(self.options.columns, task.columns, task.aliases)
        self._check = encoder.check if encoder else TextCheck()
        self._seen: dict[str, set[int]] = {split: set() for split in SPLITS}

        found = [self._find(item, splits) for item in data]
        self._prepared = bool(found) and all(sources.prepared for sources in found)
        self.sources = {split: [source for sources in found for source in getattr(sources, split)] for split in SPLITS}
        if self.options.validation:
            named = find_sources(self.options.validation, task, splits=["validation"])
            self.sources["validation"] = named.validation or named.train
        self.shapes = {source.name: self._recognise(source) for split in SPLITS for source in self.sources[split]}
        self._require_one_kind()
        self._excluded = self._read_excluded(self.options.exclude) if self.options.exclude else set()

    @classmethod
    def of(cls, data: str | Sequence[Row], purpose: Purpose, **settings: object) -> Self:
        """From one name, or from rows in memory."""
        return cls([data if isinstance(data, str) else memory_source(data)], purpose, **settings)  # type: ignore[arg-type]

    def examples(self, split: str, limit: int | None = None) -> Iterator[Example]:
        """The split's rows in the order of the files, from at most `limit` records."""
        tally, seen = self.tallies[split], self._seen[split]
        keep_repeats = self.options.keep_duplicates or self._prepared
        for outcome in islice(self._outcomes(split), limit):
            tally.source += 1
            results, identity = outcome.results, outcome.identity
            if split == "train" and identity in self._seen["validation"] and not self._prepared:
                results = [Unusable("it is also in the validation split", "duplicate")]
            elif identity in seen and not keep_repeats:
                results = [Unusable("it repeats an earlier row", "duplicate")]
            elif identity is not None:
                seen.add(identity)
            for result in results:
                if isinstance(result, Unusable):
                    self._drop(Drop(split, outcome.file, outcome.line, result.reason, result.cause))
                    continue
                tally.kept += 1
                if result.tokens:
                    scored = sum(int(np.count_nonzero(sequence.weights)) for sequence in result.tokens)
                    tally.assistant_tokens = (tally.assistant_tokens or 0) + scored
                yield result

    def nothing_usable(self, split: str) -> SproutError:
        names = ", ".join(source.name for source in self.sources[split] or chain(*self.sources.values()))
        drops = "; ".join(self.tallies[split].describe_drops())
        return SproutError(f"{names}: no usable {split} row" + (f". Dropped: {drops}" if drops else ""))

    def _find(self, item: str | Source | Sources, splits: Sequence[str]) -> Sources:
        if isinstance(item, str):
            return find_sources(item, self.task, self.options.dataset_config, splits, self.options.named_splits)
        return Sources([item]) if isinstance(item, Source) else item

    def _drop(self, drop: Drop) -> None:
        if self.options.strict:
            raise SproutError(f"{drop} (--strict)")
        self.tallies[drop.split].reasons[drop.reason] += 1
        self.tallies[drop.split].first_drops.setdefault(drop.reason, drop)
        self.on_drop(drop)

    def _recognise(self, source: Source) -> Shape:
        records = list(islice(source.read(self._columns.known), _SHAPE_RECORDS))
        rows = [record.value for record in records if not isinstance(record.value, Unusable)]
        if not records:
            raise SproutError(f"{source.name} is empty")
        if not rows:
            first = records[0]
            raise SproutError(f"{source.name}: no usable row; line {first.line}: {first.value.cause}")  # type: ignore[union-attr]
        return recognise(source.name, rows, self._columns, _KINDS[self.purpose], self.task.shapes)

    def _output_kind(self, shape: Shape) -> str:
        return "supervised" if shape.kind == "text" and self.task.makes_prompts(shape) else shape.kind

    def _require_one_kind(self) -> None:
        kinds = {self._output_kind(shape): name for name, shape in self.shapes.items()}
        if self.purpose == "any" and len(kinds) > 1:
            (kind, name), (other_kind, other_name), *_ = kinds.items()
            raise SproutError(f"{name} gives {kind} rows and {other_name} {other_kind} rows; prepare them apart")
        self.kind = next(iter(kinds), "supervised")

    def _read_excluded(self, name: str) -> set[int]:
        other = Corpus([name], "any", type(self.options)(validation_fraction=0))
        rows = other._rows(other.sources["validation"] + other.sources["train"])
        excluded = {_identity(self.task.origin(row)) for row in rows}
        logger.info("Excluding %s rows of %s", f"{len(excluded):,}", name)
        return excluded

    def _convert(self, record: Record) -> Row:
        if isinstance(record.value, Unusable):
            raise record.value
        row = self.shapes[record.file].convert(self._columns.rename(record.value))
        for value in row.values():
            for text in [value] if isinstance(value, str) else [turn["content"] for turn in value]:
                self._check(text)
        return row

    def _rows(self, sources: Iterable[Source]) -> Iterator[Row]:
        for record in chain.from_iterable(source.read(self._columns.known) for source in sources):
            try:
                yield self._convert(record)
            except Unusable:
                continue  # counted when its split is read

    @cached_property
    def _held_out_below(self) -> float:
        """A training record is held out when its `_split_position` is below this."""
        fraction = self.options.validation_fraction
        if self.sources["validation"] or self._prepared or not fraction:
            return 0.0
        head = [_split_position(row) for row in islice(self._rows(self.sources["train"]), _HEAD_RECORDS)]
        if len(head) == _HEAD_RECORDS:
            return fraction
        # Chance would often leave a small file with no validation row, so it gets its exact share.
        positions = sorted(set(head))
        count = min(max(round(fraction * len(positions)), len(positions) >= 20), len(positions) - 1)
        return positions[count] if positions else 0.0

    def _outcomes(self, split: str) -> Iterator[_Outcome]:
        held_out_below = self._held_out_below
        sources = self.sources["train" if held_out_below else split]
        size = sum(source.size for source in sources)
        texts = (row.get("text", "") for row in islice(self._rows(self.sources["train"]), _HEAD_RECORDS))
        process = partial(
            self._process, split, held_out_below, self.task.expander(self.purpose, split, self.seed, texts)
        )
        rows_each = self.task.rows_per_text if split == "train" else 1
        workers = self._workers or (usable_cores() if size * rows_each > _PARALLEL_BYTES else 1)
        return chain.from_iterable(parallel_map(process, self._chunks(sources, size, f"Reading {split}"), workers))

    def _chunks(self, sources: list[Source], size: int, description: str) -> Iterator[list[Record]]:
        done = 0
        with progress_bar(description, size, "B", unit_scale=True) as bar:
            for source in sources:
                records = source.read(self._columns.known)
                while chunk := list(islice(records, _CHUNK_RECORDS)):
                    bar.update(done + int(chunk[-1].progress * source.size) - bar.n)
                    self.share_read = (done + chunk[-1].progress * source.size) / size
                    yield chunk
                done += source.size

    def _process(self, split: str, held_out_below: float, expand: Expand, records: list[Record]) -> list[_Outcome]:
        """All the work that needs no other record, so that it can run in any process."""
        outcomes = []
        for record in records:
            identity, results = None, []
            try:
                row = self._convert(record)
                if held_out_below and (_split_position(row) < held_out_below) != (split == "validation"):
                    continue
                if self._excluded and _identity(self.task.origin(row)) in self._excluded:
                    outcomes.append(_Outcome(record.file, record.line, None, [_EXCLUDED]))
                    continue
                identity = _identity(row)
                results = [self._example(final) for final in self._final_rows(row, expand)]
            except Unusable as problem:
                if identity is None and held_out_below and split == "validation":
                    continue  # it belongs to no split, and is counted once, under train
                results = [problem]
            outcomes.append(_Outcome(record.file, record.line, identity, results))
        return outcomes

    def _final_rows(self, row: Row, expand: Expand) -> list[Row]:
        if self.purpose == "text":
            return [{"text": row.get("text") or row["completion"][0]["content"]}]
        return expand(row) if "text" in row else [row]

    def _example(self, row: Row) -> Example | Unusable:
        try:
            encoded = self.encoder and self.purpose not in ("text", "prompts")
            return Example(row, self.encoder.row(row) if self.encoder and encoded else ())
        except Unusable as problem:
            return problem


def _identity(row: Row) -> int:
    """Equal for the same text, whatever its white space and other columns, or for the same whole row."""
    text = row.get("text")
    return _hash(" ".join(text.split()) if text else json.dumps(row))


def _split_position(row: Row) -> float:
    """Where a row falls in [0, 1). For a text it follows the original's rule, and pairs go by their prompt."""
    text = row.get("text") or json.dumps(row["prompt"] if "chosen" in row else row)
    value = _hash(text, salt=b"sprout-v1-split")
    return (value % 10_000 + (value >> 32) / 2**32) / 10_000


def _hash(text: str, salt: bytes = b"") -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8, salt=salt).digest(), "big")
