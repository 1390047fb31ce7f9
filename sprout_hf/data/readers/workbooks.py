"""The sheets of Excel and OpenDocument workbooks, with each cell as the text that it shows.

calamine reads the values of every kind of workbook. Number formats and errors, which it leaves out, come from openpyxl.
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

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

# The parts of a number format: quoted or escaped text, a currency, what only sets colour or spacing, or one character.
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|(.)')
_DIGITS = ("0", "#", "?")


def filled_sheets(path: Path) -> list[str]:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    return [name for name in book.sheet_names if book.get_sheet_by_name(name).height]


def read_sheet(path: Path, name: str, as_shown: bool, rounds: bool) -> tuple[int, Iterator[tuple[int, Cells]]]:
    """How many rows it has, and each with its number.

    Number formats apply only with `as_shown`, and those that would hide digits only with `rounds` too.
    """
    with path.open("rb") as file:
        sheet = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name)
    if as_shown and zipfile.is_zipfile(path) and zipfile.Path(path, "xl/workbook.xml").exists():
        return sheet.total_height + 1, enumerate(_shown_rows(path, sheet, rounds), 1)
    return sheet.total_height + 1, enumerate(([_as_text(cell) for cell in row] for row in sheet.iter_rows()), 1)


def _shown_rows(path: Path, sheet: CalamineSheet, rounds: bool) -> Iterator[Cells]:
    import openpyxl  # only here, since it takes a quarter of a second

    (_, first), (last_row, last) = sheet.start or (0, 0), sheet.end or (0, 0)
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        styled = book[sheet.name].iter_rows(min_row=1, max_row=last_row + 1, min_col=first + 1, max_col=last + 1)
        for values, cells in zip(sheet.iter_rows(), styled, strict=False):
            yield [
                str(cell.value) if cell.data_type == "e" else _as_shown(value, cell.number_format or "General", rounds)
                for value, cell in zip(values, cells, strict=False)
            ]


def _as_shown(value: object, number_format: str, rounds: bool) -> str:
    if not isinstance(value, float):
        return _as_text(value)
    plain = str(int(value)) if value.is_integer() and abs(value) < 1e21 else _as_text(value)  # an id keeps its digits
    sections = number_format.split(";")  # for positive numbers, negative ones and zero
    place = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    parts = [("".join(found[:3]), found[3]) for found in _FORMAT_PART.findall(sections[place])]
    codes = "".join(code for _, code in parts)
    if (
        not re.match(r"[^.]*[0#?]", codes)
        or re.search(r"[Ee/]|,(?![0#?])", codes)
        or re.search(r"\[[<>=]", number_format)
    ):
        return plain  # General, and the formats that would hide digits: exponents, fractions and thousands

    whole, _, decimals = re.sub(r"[^0#?.,]", "", codes).partition(".")
    number = abs(Decimal(plain)) * 100 ** codes.count("%")
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    if rounded != number and not rounds:
        return plain
    digits, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    # Each placeholder takes one digit, and the first takes all that are left over.
    slots = len(whole.replace(",", ""))
    spare = len(digits) - slots + 1
    before = [digits[:spare], *digits[spare:]] if spare > 0 else [*[""] * (1 - spare), *digits]
    fill = iter([*before, *fraction])
    shown = "".join(next(fill, "") if code in _DIGITS else text + code.strip(",") for text, code in parts)
    return "-" * (value < 0 and place == 0) + shown.strip()


def _as_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a workbook has no integers, and keeps 15 digits
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return str(cell).replace("\r\n", "\n")
