"""The stage that converts each record to one of TRL's rows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import cast

from sprout_hf.data.formats import read_request
from sprout_hf.data.opening import OpenData, records_of
from sprout_hf.data.records import Fields, Record
from sprout_hf.data.sources import Source
from sprout_hf.tokenization.rows import Row, UnusableRecord, strings_in
from sprout_hf.tokenization.sequences import refuse_bad_bytes


def convert(data: OpenData, record: Record, unused: set[str]) -> Row:
    """Return a record as a row, or raise `UnusableRecord`. The fields that were not read are added to `unused`."""
    if isinstance(record.value, UnusableRecord):
        raise record.value
    cells = cast(Row, record.value)
    reading = data.readings[record.file]
    try:
        row = reading.convert(cells, unused)
    except UnusableRecord:
        if data.purpose != "rewards" or reading.dataset_format.kind == "text":
            raise
        row = _prompt_of(data, cells, unused)  # a reward needs no answer
    if data.purpose == "rewards":  # a reward gets every column
        unused -= {name for name in unused if name.startswith("column ")}

    text = "\n".join(strings_in(row))
    if data.purpose == "references" and "text" not in row:
        refuse_bad_bytes(text)  # in an evaluation, a row with a control token stays, and counts as wrong
    else:
        data.check(text)
    return row


def usable_rows(data: OpenData, sources: Iterable[Source]) -> Iterator[tuple[Record, Row]]:
    """Yield each record that can be converted, with its row. The others are not counted here."""
    for source in sources:
        for record in records_of(source, data.columns, data.account):
            with suppress(UnusableRecord):
                yield record, convert(data, record, set())


def rows_or_prompts(data: OpenData, sources: Iterable[Source]) -> Iterator[Row]:
    """Yield each record as a row, or only its prompt if its answer is blank or cannot be read."""
    for source in sources:
        for record in records_of(source, data.columns, data.account):
            if not isinstance(record.value, dict):
                continue
            try:
                yield data.readings[record.file].convert(record.value, set())
            except UnusableRecord:
                with suppress(UnusableRecord):
                    yield _prompt_of(data, record.value, set())


def sample_rows(data: OpenData) -> list[Row]:
    """Return the rows of a sample of the records, in which every column appears."""
    rows = []
    for reading in data.readings.values():
        for record in reading.sample:
            with suppress(UnusableRecord):
                rows.append(reading.convert(record, set()))
    return rows


def _prompt_of(data: OpenData, cells: Row, unused: set[str]) -> Row:
    readable, _ = data.columns.rename(cells)
    return read_request(Fields(readable, unused))
