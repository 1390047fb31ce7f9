"""Read the cells of Excel and OpenDocument workbooks, as the text that they show.

calamine reads the values of every kind of workbook, but leaves out number formats and error cells, so those come from
openpyxl.
"""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook

from sprout_hf.data.readers.tables import Cells
from sprout_hf.data.records import Formatted

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def filled_sheets(path: Path) -> list[str]:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    return [name for name in book.sheet_names if book.get_sheet_by_name(name).height]


def read_sheet(path: Path, name: str) -> tuple[int, Iterator[tuple[int, Cells]]]:
    """Return the number of rows in a sheet, and an iterator of each row's number and cells."""
    with path.open("rb") as file:
        sheet = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name)
    if zipfile.is_zipfile(path) and zipfile.Path(path, "xl/workbook.xml").exists():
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
