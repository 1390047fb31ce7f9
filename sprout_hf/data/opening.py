"""The first stages of reading: open the sources of each split, and recognise the format of each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter
from typing import cast

from sprout_hf.data.columns import Columns, only_inputs, parse_columns
from sprout_hf.data.conflicts import Conflicts
from sprout_hf.data.locations import Sources, find_sources
from sprout_hf.data.recognition import Reading, recognise
from sprout_hf.data.records import Record
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.sources import Source
from sprout_hf.data.texts import PlainTexts
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.account import SPLITS, Account
from sprout_hf.tokenization.rows import Note, Purpose, Row, UnusableRecord
from sprout_hf.tokenization.sequences import TextCheck
from sprout_hf.utils.display import progress_bar
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.sampling import seeded_sample

_SAMPLED_RECORDS = 200  # how many records are drawn to recognise a file's format


@dataclass
class DataAccount(Account):
    """What the stages have found out about the data. It is complete once the rows have been read."""

    record_counts: dict[str, int] = field(default_factory=dict)  # by source
    fraction_read: float = 1.0
    conflicts: Conflicts = field(default_factory=Conflicts)
    corrected_model: str | None = None  # the model whose predictions were corrected
    is_model_labelled: bool = False  # whether any answers of the validation split are a model's predictions


@dataclass(frozen=True)
class OpenData:
    """Sources whose formats are known. Every later stage reads from this, and writes only to its `account`."""

    purpose: Purpose
    options: ReadOptions
    sources: Sources
    readings: dict[str, Reading]  # by source
    columns: Columns
    text_reader: PlainTexts
    check: TextCheck
    account: DataAccount
    excluded: "OpenData | None"  # the data of `--exclude`

    @property
    def kinds(self) -> dict[str, str]:
        """Return each kind of row that the sources give, with the name of a source that gives it."""
        kinds: dict[str, str] = {}
        for name, reading in self.readings.items():
            kind = "unpaired" if reading.labelled else reading.dataset_format.kind
            if kind == "text" and self.purpose != "text" and self.text_reader.yields_conversations(reading):
                kind = "supervised"
            kinds[kind] = name
        return kinds

    def sample(self, split: str) -> list[Row]:
        """Return the records from which the formats of a split's sources were recognised."""
        return [record for source in self.sources[split] for record in self.readings[source.name].sample]

    def no_rows_error(self, split: str) -> SproutError:
        names = ", ".join(source.name for source in self.sources[split] or self.sources.all)
        return self.account.no_rows_error(names, split)


def open_data(
    data: Sequence[NameOrData | Source | Sources],
    purpose: Purpose = "any",
    options: ReadOptions | None = None,
    check: TextCheck | None = None,
    splits: Sequence[str] = SPLITS,
) -> OpenData:
    """Open files, folders or Hub datasets, and refuse those that cannot serve the `purpose`.

    Args:
        data: Names, or sources that are already open.
        purpose: What the rows are for, which decides the formats that are accepted.
        options: Columns, splits and the like.
        check: Refuses text that holds a model's control tokens. By default Sprout's.
        splits: The splits that will be read. Others are not downloaded.
    """
    options = options or ReadOptions()
    texts = options.plain_texts()
    columns = Columns(options.columns, purpose, texts.column_names)
    sources = _find_all(data, options, splits)
    excluded = _open_excluded(options.exclude, options) if options.exclude else None
    if not options.from_other_file:
        opened = sources.all + (excluded.sources.all if excluded else [])
        options.require_use({name for source in opened for name in source.settings})
    if options.validation_fraction and sources.validation and not options.resumed:
        name = sources.validation[0].name
        raise SproutError(f"{name} is the validation split, so --validation_fraction has no use; leave it out")

    account = DataAccount(options.strict)
    account.notes.general += sources.notes
    readings = {}
    for source in sources.all:
        records = _survey(source, columns, account)
        readings[source.name] = recognise(
            source.name, records, columns, purpose, texts.formats, source.is_table, options.resumed
        )

    opened_data = OpenData(purpose, options, sources, readings, columns, texts, check or TextCheck(), account, excluded)
    _require_columns(opened_data)
    _refuse_ambiguous_data(opened_data)
    return opened_data


def records_of(source: Source, columns: Columns, account: Account) -> Iterator[Record]:
    """Stream the records of a source, and pass its reader's notes on to the `account`."""
    for record in source.read(columns.known):
        if isinstance(record.value, Note):
            account.notes.add_to_file(record.file, record.value)
        else:
            yield record


def read_records(
    sources: list[Source], columns: Columns, account: Account, description: str, share: float = 1.0
) -> Iterator[Record]:
    """Stream all records, or a seeded `share` of them, with a progress bar."""
    rng, done = random.Random(0), 0
    with progress_bar(description, sum(source.size for source in sources), "B", unit_scale=True) as bar:
        for source in sources:
            for record in records_of(source, columns, account):
                bar.update(done + int(record.progress * source.size) - bar.n)
                if share == 1 or rng.random() < share:
                    yield record
            done += source.size


def _find_all(data: Sequence[NameOrData | Source | Sources], options: ReadOptions, splits: Sequence[str]) -> Sources:
    """Join the sources of all `data`, with those of `--validation` in place of their own validation splits."""
    found = []
    for item in data:
        if isinstance(item, Source):
            found.append(Sources([item]))
        elif isinstance(item, Sources):
            found.append(item)
        else:
            found.append(find_sources(item, options, splits))

    joined = Sources(prepared=bool(found) and all(sources.prepared for sources in found))
    joined.is_disjoint = len(found) == 1 and found[0].is_disjoint
    for sources in found:
        joined.train += sources.train
        joined.validation += sources.validation
        joined.notes += sources.notes
        joined.prepared_with = joined.prepared_with or sources.prepared_with
        joined.model_labelled |= sources.model_labelled
        joined.excluded_prompts |= sources.excluded_prompts
    if options.validation:
        named = find_sources(options.validation, options.for_other_data(), ["validation"])
        joined.validation = named.validation or named.train
        joined.notes += named.notes
        joined.prepared_with = joined.prepared_with or named.prepared_with
        joined.is_disjoint, joined.model_labelled = False, named.model_labelled
    return joined


def _open_excluded(name: NameOrData, options: ReadOptions) -> OpenData:
    """Open the `--exclude` file with `--columns`, or else with only their prompt columns, or else with none."""
    choices = (options.columns, only_inputs(parse_columns(options.columns)), None)
    purposes: tuple[Purpose, ...] = ("any", "prompts")  # only the second takes a file that has no answers
    errors = []
    for columns, purpose in product(choices, purposes):
        other = options.for_other_data()
        other.columns = columns
        try:
            return open_data([name], purpose, other)
        except SproutError as error:
            errors.append(error)
    raise errors[0]


def _survey(source: Source, columns: Columns, account: DataAccount) -> list[Row]:
    """Count a source's records, and return a sample of the usable ones in which every column appears."""
    with_new_column: list[Record] = []
    seen_columns: set[str] = set()

    def watched() -> Iterator[Record]:
        for count, record in enumerate(read_records([source], columns, account, "Surveying"), 1):
            account.record_counts[source.name] = count
            is_new = isinstance(record.value, dict) and not seen_columns.issuperset(record.value)
            if is_new and len(with_new_column) < _SAMPLED_RECORDS:
                with_new_column.append(record)
                seen_columns.update(cast(Row, record.value))
            yield record

    drawn = seeded_sample(watched(), _SAMPLED_RECORDS)
    distinct = {id(record): record for record in with_new_column + drawn}
    records = sorted(distinct.values(), key=attrgetter("line"))
    if not records:
        raise SproutError(f"{source.name} is empty")
    usable = [record.value for record in records if isinstance(record.value, dict)]
    first = records[0]
    if not usable and isinstance(first.value, UnusableRecord):
        raise SproutError(f"{source.name}: no usable row; line {first.line}: {first.value.cause}")
    return usable


def _require_columns(data: OpenData) -> None:
    """Require that at least one file has the answer column. A teacher's file may have predictions in its place."""
    records = data.sample("validation") + data.sample("train")
    has_corrections = data.purpose == "references" and any("correction" in record for record in records)
    absent = data.columns.absent(records, or_predicted=has_corrections)
    if absent:
        names = ", ".join(data.readings)
        raise SproutError(f"{names} has no column {absent[0]!r}; to use predictions, name completion=prediction")


def _refuse_ambiguous_data(data: OpenData) -> None:
    """Refuse files that would give rows of several kinds, or whose use could only be guessed."""
    if data.purpose == "any" and len(data.kinds) > 1:
        (kind, name), (other_kind, other_name), *_ = data.kinds.items()
        raise SproutError(f"{name} gives {kind} rows and {other_name} {other_kind} rows; prepare them apart")
    if not data.options.resumed:
        texts = {name: reading for name, reading in data.readings.items() if reading.dataset_format.kind == "text"}
        data.text_reader.refuse_ambiguous_texts(texts, data.purpose)
