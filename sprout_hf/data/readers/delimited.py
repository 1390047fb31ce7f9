"""Stream the cells of CSV and TSV files. A stray quote never takes other rows with it."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from sprout_hf.data.readers.tables import HEAD_ROWS, Cells, count_known, filled, find_header
from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import MAX_RECORD_CHARS, Note, Unusable
from sprout_hf.errors import SproutError


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header: Cells
    known_names: int
    spaced: bool  # a space follows each delimiter, and is no part of the cell


def find_dialect(file: TextFile, known: Collection[str]) -> Dialect:
    """The delimiter whose header has the most known names, or else under which most rows are as wide as it."""
    start = file.peek()
    found: dict[tuple[int, int], Dialect] = {}
    for delimiter in "\t,;|" if ".tsv" in file.path.suffixes else ",;\t|":
        rows: list[Cells] = []
        with suppress(csv.Error):
            rows.extend(islice(filter(filled, csv.reader(io.StringIO(start), delimiter=delimiter)), HEAD_ROWS))
        header = rows[find_header(rows, known)] if rows else []
        spaced = delimiter != "\t" and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        dialect = Dialect(delimiter, header, count_known(header, known), spaced)
        found.setdefault(
            (dialect.known_names, len(header) > 1 and sum(len(own) == len(header) for own in rows)), dialect
        )
    return found[max(found)]


def read_cells(
    file: TextFile, dialect: Dialect, quoting: str | None, reads_stray_quotes: bool
) -> Iterator[tuple[int, Cells | Unusable | Note]]:
    """`quoting` is the user's word, `standard` or `none`, for a file that leaves it in doubt."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))  # the module has one limit for all readers
    head = list(_parse(io.StringIO(file.peek()), dialect))
    # An escaped quote, or a cell of several lines that are plainly no rows, shows that a program did the quoting.
    trusted = quoting == "standard" or any(own.shows_quoting(dialect) for own in head)
    if quoting is None and dialect.delimiter == "\t" and not trusted:
        whole = head if len(file.peek()) < 1 << 18 else head[:-1]
        if stray := next(
            (own for own in whole if own.error or (len(own.lines) > 2 and own.looks_like_rows(dialect))), None
        ):
            quoting = "none"
            yield stray.line, Note(f"quotes are read as text, since the one in line {stray.line} opens no cell")
    if quoting == "none":
        yield from ((number, _split(line, dialect)) for number, line in enumerate(file.lines(), 1))
        return

    for row in _parse(file.lines(), dialect):
        last = row.line + len(row.lines) - 1
        if "field limit" in row.error:
            raise file.too_long(row.line)
        if row.error and len(row.lines) == 1:
            if dialect.delimiter == "\t":  # TSV is often written with no quoting at all
                yield row.line, _split(row.lines[0], dialect)
            elif reads_stray_quotes and "expected after" in row.error:
                yield row.line, _split_around_quotes(row.lines[0], dialect)
            else:
                yield row.line, Unusable(f"broken quoting: {row.error}", text=row.lines[0].rstrip("\n"))
        elif row.error and quoting:
            for line, text in enumerate(row.lines, row.line):
                yield line, Unusable(f"broken quoting in lines {row.line}-{last}: {row.error}", text=text.rstrip("\n"))
        elif row.error or (not trusted and row.looks_like_rows(dialect)):
            cure = "close it" if row.error else "if they are one cell, pass --quoting standard"
            raise SproutError(
                f'{file.path}, line {row.line}: a quote (") opens here and takes in the rows down to line {last}; '
                f"{cure}, or pass --quoting none to read quotes as text"
            )
        else:
            if not quoting and row.looks_like_rows(dialect):
                yield row.line, Note("a quoted cell has lines that look like rows", f"lines {row.line}-{last}")
            yield row.line, row.cells


@dataclass(frozen=True)
class _Parsed:
    line: int
    lines: list[str]
    cells: Cells
    error: str = ""

    def looks_like_rows(self, dialect: Dialect) -> bool:
        if len(self.lines) == 1 or len(dialect.header) == 1:
            return False
        rows = [_split(line, replace(dialect, spaced=False)) for line in self.lines if line.strip()]
        is_prose = dialect.delimiter != "\t" and not dialect.spaced  # there, a space after the delimiter gives it away
        widths = [1 + sum(not (is_prose and cell.startswith(" ")) for cell in cells[1:]) for cells in rows]
        return (
            set(widths) == {len(dialect.header)}
            and all(cells[0][:1].strip() for cells in rows[1:])
            and bool(rows[0][-1])
        )

    def shows_quoting(self, dialect: Dialect) -> bool:
        if self.error or self.looks_like_rows(dialect):
            return False
        escaped = any('"' in cell and '"{}"'.format(cell.replace('"', '""')) in self.lines[0] for cell in self.cells)
        return escaped or len(self.lines) > 1


def _parse(lines: Iterable[str], dialect: Dialect) -> Iterator[_Parsed]:
    taken: list[str] = []

    def taking() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(taking(), delimiter=dialect.delimiter, strict=True, skipinitialspace=dialect.spaced)
    while True:
        line = reader.line_num + 1
        try:
            cells, error = next(reader), ""
        except StopIteration:
            return
        except csv.Error as problem:
            cells, error = [], str(problem)
        yield _Parsed(line, taken.copy(), cells, error)
        taken.clear()


def _split(line: str, dialect: Dialect) -> Cells:
    cells = line.removesuffix("\n").split(dialect.delimiter)
    return [cell.removeprefix(" ") for cell in cells] if dialect.spaced else cells


def _split_around_quotes(line: str, dialect: Dialect) -> Cells:
    """A cell that goes on after its closing quote, as `"Urgent" it leaks` does, was typed so and keeps its quotes."""
    delimiter, space = re.escape(dialect.delimiter), " ?" if dialect.spaced else ""
    cell = rf'{delimiter}{space}(?:"((?:[^"]|"")*)"(?={delimiter}|$)|((?:"[^"]*")?[^{delimiter}]*))'
    found = re.findall(cell, dialect.delimiter + line.removesuffix("\n"))
    return [quoted.replace('""', '"') or as_typed for quoted, as_typed in found]
