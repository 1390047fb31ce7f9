"""One file as a source of records, read by what it holds."""

import codecs
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from datasets import Dataset

from sprout_hf.data.readers import arrow, workbooks
from sprout_hf.data.readers.delimited import find_dialect, read_cells
from sprout_hf.data.readers.documents import SEPARATOR, read_documents
from sprout_hf.data.readers.json_files import read_json_records
from sprout_hf.data.readers.tables import read_rows
from sprout_hf.data.readers.textfile import TextFile, encoding_of, open_bytes, open_text
from sprout_hf.data.records import Entry, Note, Record, Row, as_row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.stories import read_stories
from sprout_hf.data.transcripts import transcript_messages
from sprout_hf.errors import SproutError, blame

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
MARKDOWN = (".md", ".markdown")
SUFFIXES = (*_JSON, *_TABLES, ".txt", *MARKDOWN, *arrow.SUFFIXES, *workbooks.SUFFIXES)


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[Collection[str]], Iterator[Record]]  # takes the column names that mark a table's header
    size: int = 1
    path: Path | None = None
    settings: tuple[str, ...] = ()  # those of `DataOptions` for particular files that apply to this one


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def dataset_source(rows: Dataset, name: str, path: Path | None = None) -> Source:
    def read(known_columns: Collection[str]) -> Iterator[Record]:
        stored = rows.format["type"] != "custom"  # else a transform makes the rows
        tables = rows.with_format("arrow", rows.format["columns"]).iter(1000)
        return _numbered(name, arrow.rows_of(tables) if stored else iter(rows), len(rows))

    return Source(name, read, max(rows.data.nbytes, 1), path)


def memory_source(rows: Collection[Row], name: str = "the given rows") -> Source:
    if isinstance(rows, Dataset):
        return dataset_source(rows, name)
    return Source(name, lambda known_columns: _numbered(name, iter(rows), len(rows)))


def _numbered(name: str, rows: Iterator[object], count: int) -> Iterator[Record]:
    return (Record(name, number, as_row(row), number / count) for number, row in enumerate(rows, 1))


def file_source(path: Path, options: DataOptions) -> Source:
    size = max(path.stat().st_size, 1)
    with blame(f"cannot read {path}"), open_bytes(path) as (_, content):
        start = content.read(4)
        if start == b"PAR1" or suffix_of(path) in arrow.SUFFIXES:
            return Source(str(path), partial(_read_arrow, path), size, path)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            if suffix_of(path) == ".zip":
                raise SproutError(f"{path} is an archive; unpack it first")
            sheet = _choose_sheet(path, options)
            return Source(f"{path}[{sheet}]", partial(_read_sheet, path, sheet, options), size, path, ("sheet",))
    encoding = cache(partial(_encoding, path, options))
    settings = ("encoding",) if suffix_of(path) in (*_JSON, *MARKDOWN) else ("encoding", "quoting")
    return Source(str(path), partial(_read_text, path, options, encoding), size, path, settings)


def _encoding(path: Path, options: DataOptions) -> str:
    if (
        options.encoding and options.from_other_file
    ):  # the flag was meant for the main file, and Unicode is unmistakable
        with suppress(SproutError):
            if (detected := codecs.lookup(encoding_of(path)).name).startswith("utf"):
                return detected
    return codecs.lookup(options.encoding or encoding_of(path)).name


def _read_arrow(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    with blame(f"cannot read {path}"), open_bytes(path) as (raw, content):
        (count, rows), size = arrow.read_arrow(content), path.stat().st_size
        for number, row in enumerate(rows, 1):
            yield Record(str(path), number, as_row(row), number / count if count else raw.tell() / size)


def _choose_sheet(path: Path, options: DataOptions) -> str:
    sheets = workbooks.filled_sheets(path)
    wanted = None if options.from_other_file and len(sheets) == 1 else options.sheet
    matching = [name for name in sheets if wanted is None or name.casefold() == wanted.casefold()]
    if not sheets:
        raise SproutError(f"{path} is empty")
    if len(matching) != 1:
        found = f"the sheets {', '.join(map(repr, sheets))}" + (f", and not {wanted!r}" if wanted else "")
        raise SproutError(f"{path} has {found}; choose one with --sheet")
    return matching[0]


def _read_sheet(path: Path, sheet: str, options: DataOptions, known_columns: Collection[str]) -> Iterator[Record]:
    name = f"{path}[{sheet}]"
    with blame(f"cannot read {name}"):
        count, rows = workbooks.read_sheet(path, sheet, options.reader_version > 1, rounds=not options.for_predictions)
        for line, value in read_rows(name, rows, known_columns, options.for_predictions):
            yield Record(name, line, value, line / count)


def _read_text(
    path: Path, options: DataOptions, encoding: Callable[[], str], known_columns: Collection[str]
) -> Iterator[Record]:
    name = str(path)
    with blame(f"cannot read {path}"), open_text(path, encoding()) as file:
        if not options.encoding and not encoding().startswith(("utf", "ascii")):
            words = re.findall(r"\S{0,20}[^\0-\x7f]\S{0,20}", file.peek(1 << 15))[:3]
            note = Note(f"its encoding looks like {encoding()}, and --encoding names another", " ".join(words))
            yield Record(name, 1, note)
        for line, value in _read_entries(file, options, known_columns):
            yield Record(name, line, value, file.progress)


def _read_entries(file: TextFile, options: DataOptions, known_columns: Collection[str]) -> Iterator[Entry]:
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
            cells = read_cells(file, dialect, options.quoting, reads_stray_quotes=options.reader_version > 1)
            return read_rows(str(file.path), cells, known_columns, options.for_predictions)
    return _read_prompts(file) if options.for_predictions else read_stories(file)


def _read_prompts(file: TextFile) -> Iterator[Entry]:
    if SEPARATOR in file.peek():
        yield from ((line, {"text": text}) for line, text in read_documents(file))
        return
    last = 0
    for number, line in enumerate(file.lines(), 1):
        if line.strip():  # blank lines before it keep their places, and those at the end of the file are no rows
            yield from ((blank, {"text": ""}) for blank in range(last + 1, number))
            yield (last := number), {"text": line.rstrip("\n")}
