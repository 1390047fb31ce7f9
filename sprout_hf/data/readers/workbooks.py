"""The sheets of Excel and OpenDocument workbooks, with each cell as the text that it shows."""

import datetime
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineWorkbook

from sprout_hf.data.readers.tables import Cells

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def filled_sheets(path: Path) -> list[str]:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    return [name for name in book.sheet_names if book.get_sheet_by_name(name).height]


def read_sheet(path: Path, name: str) -> tuple[int, Iterator[tuple[int, Cells]]]:
    """How many rows it has, and each with its number."""
    with path.open("rb") as file:
        sheet = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name)
    return sheet.total_height + 1, enumerate(([_as_text(cell) for cell in row] for row in sheet.iter_rows()), 1)


def _as_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a workbook has no integers, and keeps 15 digits
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return str(cell).replace("\r\n", "\n")
