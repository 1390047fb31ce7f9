"""Read tables: CSV and TSV, Excel and OpenDocument workbooks, Parquet and Arrow.

A workbook's cells are read as the text that they show. calamine reads the values of every kind of workbook, but leaves
out number formats and error cells, so those come from openpyxl.
"""

import csv
import datetime
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, count, dropwhile, islice, tee
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features
from python_calamine import CalamineSheet, CalamineWorkbook

from sprout_hf.data.records import (
    MAX_RECORD_CHARS,
    ClassName,
    Entry,
    Formatted,
    Note,
    Row,
    UnusableRecord,
    normalise_key,
    with_names,
)
from sprout_hf.data.text_files import TextFile, suffix_of
from sprout_hf.errors import SproutError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
HEAD_ROWS = 60  # the header is looked for in this many rows

Cells = list[str]


def read_table(
    name: str, rows: Iterable[tuple[int, Cells | UnusableRecord | Note]], known: Collection[str], keeps_blank_rows: bool
) -> Iterator[Entry]:
    """Find a table's header, and yield the rows below it as records. `known` holds column names that mark a header.

    With `keeps_blank_rows`, a blank row is yielded as `UnusableRecord`, except for empty lines at the file's end.
    """
    rows, ahead = tee(rows)
    non_blank = ((line, cells) for line, cells in ahead if not isinstance(cells, list) or filled(cells))
    head = list(islice(non_blank, HEAD_ROWS))
    del ahead, non_blank  # otherwise `tee` would buffer every row for them
    table = [cells if isinstance(cells, list) else [] for _, cells in head]
    if not any(table):
        yield from ((line, cells) for line, cells in head if not isinstance(cells, list))
        return
    index = find_header(table, known)
    header_line, header_cells = head[index]
    titles = list(map(normalise_key, table[index]))
    header = [title or f"unnamed_{number}" for number, title in enumerate(titles, 1)]
    if repeated := [title for title, times in Counter(header).items() if times > 1]:
        raise SproutError(f"{name}, line {header_line}: the column {repeated[0]!r} appears twice; rename one of them")
    width = max(number for number, title in enumerate(titles, 1) if title)

    for line, cells in head[:index]:
        if not isinstance(cells, list):
            yield line, cells
        elif filled(cells) >= max(filled(titles), 2):
            yield line, UnusableRecord(f"it stands above the header in line {header_line}", text=", ".join(cells))
        else:
            yield line, Note(f"the title above the header in line {header_line} is not read")
    names = [written if title else name for written, title, name in zip(table[index], titles, header, strict=True)]

    def unusable(cause: str, cells: Cells) -> UnusableRecord:
        extra_names = (f"unnamed_{number}" for number in count(len(names) + 1))
        problem = UnusableRecord(cause)
        problem.written = dict(zip(chain(names, extra_names), cells, strict=False))
        return problem

    empty_lines: list[int] = []  # held back until another row shows that they do not end the file
    for line, cells in islice(dropwhile(lambda row: row[1] is not header_cells, rows), 1, None):
        is_blank = isinstance(cells, list) and not filled(cells)
        if is_blank and not keeps_blank_rows:
            continue
        if isinstance(cells, list) and is_blank and len(cells) < 2:
            empty_lines.append(line)
            continue
        yield from ((number, unusable("the row is blank", [])) for number in empty_lines)
        empty_lines.clear()
        if not isinstance(cells, list):
            yield line, cells
        elif is_blank:
            yield line, unusable("the row is blank", cells[: len(names)])
        elif filled(cells[len(header) :]) or len(cells) < width:
            yield line, unusable(f"{len(cells)} cells under a header of {len(header)}", cells)
        elif len(cells[width - 1]) < 80 and all(
            normalise_key(a) == b for a, b in zip(cells[::-1], titles[::-1], strict=False)
        ):
            yield line, unusable("the header again", cells)
        else:
            yield line, with_names(dict(zip(header, cells, strict=False)), names)


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """Return the index of the header, which by default is the first row that is as wide as the table.

    Among the rows down to that one, the one with the most `known` names wins. If they have none, a later row may.
    """
    widths = [filled(cells) for cells in rows]
    # Rows of one cell are ignored as titles, unless they are the majority.
    min_width = 2 if sum(width > 1 for width in widths) >= widths.count(1) else 1
    usual = Counter(width for width in widths if width >= min_width).most_common(1)[0][0]
    counts = [count_known(cells, known) if width >= min_width else 0 for cells, width in zip(rows, widths, strict=True)]
    # A header may lack its first cell, because pandas leaves its index without a name.
    first = next(
        index for index, cells in enumerate(rows) if widths[index] >= usual - (cells[:1] == [""] and usual > 1)
    )
    if any(counts[: first + 1]):
        return max(range(first + 1), key=lambda index: counts[index])
    enough = min(2, len(known), usual)
    return next((index for index, known_names in enumerate(counts) if known_names >= enough), first)


def count_known(cells: Cells, known: Collection[str]) -> int:
    return len({name for cell in cells if len(cell) < 80 and (name := normalise_key(cell)) in known})


def filled(cells: Cells) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip("\x1a \t\xa0")) for cell in cells)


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
    file: TextFile, dialect: Dialect, quoting: str | None, reads_stray_quotes: bool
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
        if stray := next(strays, None):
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


def filled_sheets(path: Path) -> list[str]:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    return [name for name in book.sheet_names if book.get_sheet_by_name(name).height]


def read_sheet(path: Path, name: str, as_shown: bool) -> tuple[int, Iterator[tuple[int, Cells]]]:
    """Return the number of rows in a sheet, and an iterator of each row's number and cells.

    Number formats are applied only with `as_shown`.
    """
    with path.open("rb") as file:
        sheet = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name)
    if as_shown and zipfile.is_zipfile(path) and zipfile.Path(path, "xl/workbook.xml").exists():
        return sheet.total_height + 1, enumerate(_shown_rows(path, sheet), 1)
    return sheet.total_height + 1, enumerate(([_as_text(cell) for cell in row] for row in sheet.iter_rows()), 1)


def _shown_rows(path: Path, sheet: CalamineSheet) -> Iterator[Cells]:
    import openpyxl  # imported late, since that takes a quarter of a second

    (_, first_column), (last_row, last_column) = sheet.start or (0, 0), sheet.end or (0, 0)
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        styled = book[sheet.name].iter_rows(
            min_row=1, max_row=last_row + 1, min_col=first_column + 1, max_col=last_column + 1
        )
        for values, cells in zip(sheet.iter_rows(), styled, strict=False):
            yield [
                str(cell.value) if cell.data_type == "e" else _as_shown(value, cell.number_format or "General")
                for value, cell in zip(values, cells, strict=False)
            ]


# This matches a token of a number format: quoted or escaped text, a currency, a colour or spacing code, or a character.
_FORMAT_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|(.)')
_DIGITS = ("0", "#", "?")


def _as_shown(value: object, number_format: str) -> str:
    """Format a cell's value as Excel shows it under `number_format`."""
    if not isinstance(value, float):
        return _as_text(value)
    plain = str(int(value)) if value.is_integer() and abs(value) < 1e21 else _as_text(value)  # long ids stay whole
    sections = number_format.split(";")  # for positive numbers, negative ones and zero
    section = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = [("".join(groups[:3]), groups[3]) for groups in _FORMAT_TOKEN.findall(sections[section])]
    codes = "".join(code for _, code in tokens)
    if (
        not re.match(r"[^.]*[0#?]", codes)
        or re.search(r"[Ee/]|,(?![0#?])", codes)
        or re.search(r"\[[<>=]", number_format)
    ):
        return plain  # General and conditional formats are not applied, nor exponents, fractions or scaling by 1,000

    whole, _, decimals = re.sub(r"[^0#?.,]", "", codes).partition(".")
    number = abs(Decimal(plain)) * 100 ** codes.count("%")
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    digits, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    # Each placeholder takes one digit, and the first takes all that are left over.
    slots = len(whole.replace(",", ""))
    spare = len(digits) - slots + 1
    before = [digits[:spare], *digits[spare:]] if spare > 0 else [*[""] * (1 - spare), *digits]
    fill = iter([*before, *fraction])
    shown = "".join(next(fill, "") if code in _DIGITS else text + code.strip(",") for text, code in tokens)
    cell = Formatted("-" * (value < 0 and section == 0) + shown.strip())
    cell.exact = str(cell) if rounded == number else plain
    return cell


def _as_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a workbook has no integers, and keeps 15 digits
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return str(cell).replace("\r\n", "\n")


# Arrow pads each object in a column with nulls for the keys of all the others. A chat template would print those
# nulls, so they are removed from these fields.
_PADDED = ("tool_calls", "function_call", "tools", "functions", "documents", "chat_template_kwargs")


def read_arrow(content: IO[bytes]) -> tuple[int | None, Iterator[Row]]:
    """Return the number of rows in a Parquet file (None for an Arrow file), and an iterator of the rows."""
    start = content.read(6)
    content.seek(0)
    if start == b"ARROW1":
        reader = pa.ipc.open_file(content)
        return None, rows_of(map(reader.get_batch, range(reader.num_record_batches)))
    if start.startswith(b"\xff\xff\xff\xff"):
        return None, rows_of(pa.ipc.open_stream(content))
    table = pq.ParquetFile(content, pre_buffer=False)
    return table.metadata.num_rows, rows_of(table.iter_batches(1000, use_threads=False))


def rows_of(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Row]:
    words = (*_PADDED, "json")
    for batch in batches:
        nested = [field for field in batch.schema if any(word in f"{field.name} {field.type}" for word in words)]
        class_names = _class_names(batch.schema)
        for start in range(0, len(batch), 1000):
            for row in _with_short_floats(batch.slice(start, 1000)).to_pylist():
                row |= {f.name: _restore(row[f.name], f.type, f.name in _PADDED) for f in nested}
                yield row | {column: _named(row[column], names) for column, names in class_names.items()}


def _with_short_floats(batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
    """Widen float32 columns by way of their text, or 19.99 would become 19.989999771118164."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
    return batch


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes in each column that `datasets` has marked as one or a list of `ClassLabel`s."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    features = {name: getattr(own, "feature", own) for name, own in Features.from_arrow_schema(schema).items()}
    return {name: feature.names for name, feature in features.items() if isinstance(feature, ClassLabel)}


def _named(cell: int | list | None, names: list[str]) -> object:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if cell is None or cell < 0:  # `datasets` gives -1 to a row without a label
        return None
    name = ClassName(names[cell])
    name.number = cell
    return name


def _restore(value: object, arrow_type: pa.DataType, padded: bool) -> object:
    """Parse values of Arrow's JSON type, and remove the nulls that Arrow added to `padded` objects."""
    if isinstance(value, str) and isinstance(arrow_type, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restore(item, arrow_type.value_type, padded) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not padded}
        return {key: _restore(item, arrow_type.field(key).type, padded or key in _PADDED) for key, item in kept.items()}
    return value
