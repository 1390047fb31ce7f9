"""Split the lines of a CSV or TSV file into cells, whatever its delimiter and its quoting."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from sprout_hf.data.readers.tables import HEAD_ROWS, Cells, count_known, filled, find_header
from sprout_hf.data.readers.text_files import TextFile, suffix_of
from sprout_hf.data.records import MAX_RECORD_CHARS
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Note, UnusableRecord


@dataclass(frozen=True)
class Dialect:
    """How a CSV file separates its cells, and the header that this gives."""

    delimiter: str
    header: Cells
    known_names: int
    spaced: bool  # a space follows each delimiter, and is not part of the cell


def find_dialect(file: TextFile, known: Collection[str]) -> Dialect:
    """Pick the delimiter that gives the header the most known names, and then the most rows of the header's width."""
    start = file.peek()
    by_score: dict[tuple[int, int], Dialect] = {}
    for delimiter in "\t,;|" if suffix_of(file.path) == ".tsv" else ",;\t|":
        rows: list[Cells] = []
        with suppress(csv.Error):
            rows.extend(islice(filter(filled, csv.reader(io.StringIO(start), delimiter=delimiter)), HEAD_ROWS))
        header = rows[find_header(rows, known)] if rows else []
        spaced = delimiter != "\t" and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        dialect = Dialect(delimiter, header, count_known(header, known), spaced)
        matching_rows = sum(len(cells) == len(header) for cells in rows) if len(header) > 1 else 0
        by_score.setdefault((dialect.known_names, matching_rows), dialect)
    return by_score[max(by_score)]


def read_cells(
    file: TextFile, dialect: Dialect, quoting: str | None
) -> Iterator[tuple[int, Cells | UnusableRecord | Note]]:
    """Yield the cells of each CSV or TSV row with its line, making sure that a stray quote does not swallow other rows.

    `quoting` is the user's `--quoting`: `standard`, `none`, or None to decide from the file.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))  # the module has one limit for all readers
    head = list(_parse(io.StringIO(file.peek()), dialect))
    trusted = quoting == "standard" or any(row.shows_quoting(dialect) for row in head)
    if quoting is None and dialect.delimiter == "\t" and not trusted:
        complete = head if len(file.peek()) < 1 << 18 else head[:-1]  # `peek` may have cut the last row short
        strays = (row for row in complete if row.error or (len(row.lines) > 2 and row.looks_like_rows(dialect)))
        stray = next(strays, None)
        if stray:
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
            elif "expected after" in row.error:
                yield row.line, _split_around_quotes(row.lines[0], dialect)
            else:
                yield row.line, UnusableRecord(f"broken quoting: {row.error}", text=row.lines[0].rstrip("\n"))
        elif row.error and quoting:
            for line, text in enumerate(row.lines, row.line):
                yield (
                    line,
                    UnusableRecord(f"broken quoting in lines {row.line}-{last}: {row.error}", text=text.rstrip("\n")),
                )
        elif row.error or (not trusted and row.looks_like_rows(dialect)):
            advice = "close it" if row.error else "if they are one cell, pass --quoting standard"
            raise SproutError(
                f'{file.path}, line {row.line}: a quote (") opens here and takes in the rows down to line {last}; '
                f"{advice}, or pass --quoting none to read quotes as text"
            )
        else:
            if not quoting and row.looks_like_rows(dialect):
                yield row.line, Note("a quoted cell has lines that look like rows", f"lines {row.line}-{last}")
            yield row.line, row.cells


@dataclass(frozen=True)
class _ParsedRow:
    """A row as the `csv` module parsed it, with the raw lines that it spans and any error."""

    line: int
    lines: list[str]
    cells: Cells
    error: str = ""

    def looks_like_rows(self, dialect: Dialect) -> bool:
        """Return whether this row spans several lines that could each be a row, which suggests a stray quote."""
        if len(self.lines) == 1 or len(dialect.header) == 1:
            return False
        rows = [_split(line, replace(dialect, spaced=False)) for line in self.lines if line.strip()]
        # A delimiter followed by a space is punctuation, unless it is a tab or the whole file is written that way.
        may_be_prose = dialect.delimiter != "\t" and not dialect.spaced
        widths = [1 + sum(not (may_be_prose and cell.startswith(" ")) for cell in cells[1:]) for cells in rows]
        return (
            set(widths) == {len(dialect.header)}
            and all(cells[0][:1].strip() for cells in rows[1:])
            and bool(rows[0][-1])
        )

    def shows_quoting(self, dialect: Dialect) -> bool:
        """Return whether an escaped quote or a true multi-line cell shows that a program did the quoting."""
        if self.error or self.looks_like_rows(dialect):
            return False
        escaped = any('"' in cell and '"{}"'.format(cell.replace('"', '""')) in self.lines[0] for cell in self.cells)
        return escaped or len(self.lines) > 1


def _parse(lines: Iterable[str], dialect: Dialect) -> Iterator[_ParsedRow]:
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
        yield _ParsedRow(line, taken.copy(), cells, error)
        taken.clear()


def _split(line: str, dialect: Dialect) -> Cells:
    cells = line.removesuffix("\n").split(dialect.delimiter)
    return [cell.removeprefix(" ") for cell in cells] if dialect.spaced else cells


def _split_around_quotes(line: str, dialect: Dialect) -> Cells:
    """Split a line, keeping the quotes of a cell that goes on after its closing quote, like `"Urgent" it leaks`."""
    delimiter, space = re.escape(dialect.delimiter), " ?" if dialect.spaced else ""
    cell = rf'{delimiter}{space}(?:"((?:[^"]|"")*)"(?={delimiter}|$)|((?:"[^"]*")?[^{delimiter}]*))'
    matches = re.findall(cell, dialect.delimiter + line.removesuffix("\n"))
    return [quoted.replace('""', '"') or as_typed for quoted, as_typed in matches]
