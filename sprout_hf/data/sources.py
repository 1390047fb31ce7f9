"""Choose the reader for a file, or for rows in memory. Either becomes a `Source`, which streams records."""

import codecs
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from datasets import Dataset

from sprout_hf.data.formats import transcript_messages
from sprout_hf.data.readers.arrow import ARROW_SUFFIXES, read_arrow, rows_of
from sprout_hf.data.readers.delimited import find_dialect, read_cells
from sprout_hf.data.readers.tables import read_table
from sprout_hf.data.readers.text_files import (
    SEPARATOR,
    TextFile,
    encoding_of,
    open_bytes,
    open_text,
    read_documents,
    read_json_records,
    suffix_of,
)
from sprout_hf.data.readers.workbooks import WORKBOOK_SUFFIXES, filled_sheets, read_sheet
from sprout_hf.data.records import Entry, Record, as_row
from sprout_hf.data.settings import ReadOptions
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.tokenization.rows import Note, Row

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
MARKDOWN = (".md", ".markdown")
SUFFIXES = (*_JSON, *_TABLES, ".txt", *MARKDOWN, *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)


@dataclass(frozen=True)
class Source:
    """A file, a sheet or a dataset split whose records can be read any number of times."""

    name: str
    read: Callable[[Collection[str]], Iterator[Record]]  # takes the column names that mark a table's header
    size: int = 1
    path: Path | None = None
    settings: tuple[str, ...] = ()  # the names of the `FileOptions` that apply to this source

    @property
    def is_table(self) -> bool:
        """Whether a list may stand in a cell as text. That includes rows in memory, which may come from a table."""
        return self.path is None or suffix_of(self.path) not in (*_JSON, *ARROW_SUFFIXES)


def dataset_source(rows: Dataset, name: str, path: Path | None = None) -> Source:
    def read(known_columns: Collection[str]) -> Iterator[Record]:
        stored = rows.format["type"] != "custom"  # a custom format has a transform, which must be applied
        tables = rows.with_format("arrow", rows.format["columns"]).iter(1000)
        return _numbered(name, rows_of(tables) if stored else iter(rows), len(rows))

    return Source(name, read, max(rows.data.nbytes, 1), path)


def memory_source(rows: Collection[Row], name: str = "the given rows") -> Source:
    if isinstance(rows, Dataset):
        return dataset_source(rows, name)
    return Source(name, lambda known_columns: _numbered(name, iter(rows), len(rows)))


def _numbered(name: str, rows: Iterator[object], count: int) -> Iterator[Record]:
    return (Record(name, number, as_row(row), number / count) for number, row in enumerate(rows, 1))


def file_source(path: Path, options: ReadOptions) -> Source:
    size = max(path.stat().st_size, 1)
    with as_sprout_error(f"cannot read {path}"), open_bytes(path) as (_, content):
        start = content.read(4)
        if start == b"PAR1" or suffix_of(path) in ARROW_SUFFIXES:
            return Source(str(path), partial(_read_arrow, path), size, path)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            if suffix_of(path) == ".zip":
                raise SproutError(f"{path} is an archive; unpack it first")
            sheet = _choose_sheet(path, options)
            return Source(f"{path}[{sheet}]", partial(_read_sheet, path, sheet, options), size, path, ("sheet",))
    encoding = cache(partial(_encoding, path, options))
    settings = ("encoding",) if suffix_of(path) in (*_JSON, *MARKDOWN) else ("encoding", "quoting")
    return Source(str(path), partial(_read_text, path, options, encoding), size, path, settings)


def _encoding(path: Path, options: ReadOptions) -> str:
    # `--encoding` was given for the main file, so ignore it if this one is Unicode, which is detected reliably.
    if options.encoding and options.from_other_file:
        with suppress(SproutError):
            detected = codecs.lookup(encoding_of(path)).name
            if detected.startswith("utf"):
                return detected
    return codecs.lookup(options.encoding or encoding_of(path)).name


def _read_arrow(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    with as_sprout_error(f"cannot read {path}"), open_bytes(path) as (raw, content):
        (count, rows), size = read_arrow(content), path.stat().st_size
        for number, row in enumerate(rows, 1):
            yield Record(str(path), number, as_row(row), number / count if count else raw.tell() / size)


def _choose_sheet(path: Path, options: ReadOptions) -> str:
    sheets = filled_sheets(path)
    wanted = None if options.from_other_file and len(sheets) == 1 else options.sheet
    matching = [name for name in sheets if wanted is None or name.casefold() == wanted.casefold()]
    if not sheets:
        raise SproutError(f"{path} is empty")
    if len(matching) != 1:
        contents = f"the sheets {', '.join(map(repr, sheets))}" + (f", and not {wanted!r}" if wanted else "")
        raise SproutError(f"{path} has {contents}; choose one with --sheet")
    return matching[0]


def _read_sheet(path: Path, sheet: str, options: ReadOptions, known_columns: Collection[str]) -> Iterator[Record]:
    name = f"{path}[{sheet}]"
    with as_sprout_error(f"cannot read {name}"):
        count, rows = read_sheet(path, sheet)
        for line, value in read_table(name, rows, known_columns, options.keeps_blank_rows):
            yield Record(name, line, value, line / count)


def _read_text(
    path: Path, options: ReadOptions, encoding: Callable[[], str], known_columns: Collection[str]
) -> Iterator[Record]:
    name = str(path)
    with as_sprout_error(f"cannot read {path}"), open_text(path, encoding()) as file:
        if not options.encoding and not encoding().startswith(("utf", "ascii")):
            words = re.findall(r"\S{0,20}[^\0-\x7f]\S{0,20}", file.peek(1 << 15))[:3]
            note = Note(f"its encoding looks like {encoding()}, and --encoding names another", " ".join(words))
            yield Record(name, 1, note)
        for line, value in _read_entries(file, options, known_columns):
            yield Record(name, line, value, file.progress)


def _read_entries(file: TextFile, options: ReadOptions, known_columns: Collection[str]) -> Iterator[Entry]:
    """Pick the reader for a text file from its suffix and from how it starts."""
    suffix, start = suffix_of(file.path), file.peek()
    if suffix in _JSON or re.match(r'\s*\[?\s*\{\s*"', start):
        return read_json_records(file)
    if suffix in MARKDOWN or transcript_messages(start.partition(SEPARATOR)[0]):
        return ((line, {"text": text}) for line, text in read_documents(file))
    if suffix in _TABLES or SEPARATOR not in start:
        dialect = find_dialect(file, known_columns)
        # Spreadsheets also save tables as .txt.
        named = dialect.known_names > 1 or (options.columns and dialect.known_names)
        if suffix in _TABLES or named:
            cells = read_cells(file, dialect, options.quoting)
            return read_table(str(file.path), cells, known_columns, options.keeps_blank_rows)
    return options.plain_texts().read(file)
