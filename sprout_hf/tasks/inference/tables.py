"""Write rows as CSV, JSON Lines, Parquet or a workbook, in which text stays text."""

import csv
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.worksheet.worksheet import Worksheet

from sprout_hf.data.exports import FORMULA
from sprout_hf.data.records import as_text, is_missing
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.examples import Number
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.arrow import in_chunks

SUFFIXES = (".csv", ".jsonl", ".parquet", ".xlsx")
_ROW_GROUP_ROWS = 1000
_SHEET_ROWS, _CELL_CHARS, _NUMBER_DIGITS = 1_048_575, 32_767, 15  # the limits of a workbook


class TableWriter:
    """Writes rows to a file. Pass all rows to `survey` first, since the header or schema comes before any row."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix
        self.types: dict[str, pa.DataType | None] = {}  # None for a column of mixed values, which becomes text
        self.guarded = 0  # how many cells were escaped, since a spreadsheet would have taken them for formulas

    def survey(self, rows: Sequence[Row]) -> None:
        if self.suffix == ".xlsx" and any(len(as_text(cell)) > _CELL_CHARS for row in rows for cell in row.values()):
            raise SproutError(f"a workbook's cell holds at most {_CELL_CHARS:,} characters; write a .csv file instead")
        for name in dict.fromkeys(key for row in rows for key in row):
            known = self.types.setdefault(name, pa.null())
            if self.suffix == ".parquet" and known is not None:
                self.types[name] = _widened(known, [plain(row.get(name)) for row in rows])

    def require_room(self, rows: int) -> None:
        if self.suffix == ".xlsx" and rows > _SHEET_ROWS:
            raise SproutError(f"a workbook holds at most {_SHEET_ROWS:,} rows; write a .csv file instead")

    def write(self, path: Path, rows: Iterable[Row], from_csv: Collection[str] = ()) -> None:
        """Write `rows` to `path`. The columns in `from_csv` came from a CSV file, and are written back unescaped."""
        if self.suffix == ".parquet":
            self._write_parquet(path, rows)
        elif self.suffix == ".xlsx":
            self._write_workbook(path, rows)
        else:
            self._write_text(path, rows, from_csv)

    def _write_text(self, path: Path, rows: Iterable[Row], from_csv: Collection[str]) -> None:
        # Without a byte order mark, Excel reads the file in a legacy code page.
        encoding = "utf-8-sig" if self.suffix == ".csv" else "utf-8"
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if self.suffix == ".jsonl":
                file.writelines(f"{as_text(row)}\n" for row in rows)
                return
            writer = csv.writer(file)
            writer.writerow([self._cell(name, name in from_csv) for name in self.types])
            writer.writerows([self._cell(row.get(name), name in from_csv) for name in self.types] for row in rows)

    def _cell(self, value: object, as_it_is: bool) -> str:
        text = as_text(value)
        if as_it_is or not FORMULA.match(text):
            return text
        self.guarded += 1
        return f"'{text}"

    def _write_workbook(self, path: Path, rows: Iterable[Row]) -> None:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append([_workbook_cell(sheet, name) for name in self.types])
        for row in rows:
            sheet.append([_workbook_cell(sheet, row.get(name)) for name in self.types])
        book.save(path)

    def _write_parquet(self, path: Path, rows: Iterable[Row]) -> None:
        mixed = {name for name, kind in self.types.items() if kind is None or "struct<>" in str(kind)}
        schema = pa.schema((name, pa.string() if name in mixed else kind) for name, kind in self.types.items())

        def stored(name: str, value: object) -> object:
            return plain(as_text(value) if name in mixed and not is_missing(value) else value)

        with pq.ParquetWriter(path, schema) as writer:
            for chunk in in_chunks(rows, _ROW_GROUP_ROWS):
                columns = {name: [stored(name, row.get(name)) for row in chunk] for name in self.types}
                writer.write_table(pa.Table.from_pydict(columns, schema))


def _workbook_cell(sheet: Worksheet, value: object) -> Cell | float | None:
    """Return a number as it is, unless it is a whole one that would lose digits, and anything else as a text cell."""
    value = plain(value)
    if is_missing(value):
        return None
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_NUMBER_DIGITS):
        return value
    cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value)))
    cell.data_type = "s"  # or text that starts with = would be a formula
    return cell


def plain(value: object) -> object:
    """Return `value` as Arrow can store it, with `Number`s parsed and lone surrogates escaped."""
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def _widened(known: pa.DataType, values: list[object]) -> pa.DataType | None:
    """Return a type that holds both the `known` type and `values`, or None if there is none."""
    try:
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowException, OverflowError):
        return None
