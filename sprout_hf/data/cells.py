"""Read a table's cells alike, whether a spreadsheet, pandas, Arrow or a JSON file has written them."""

import ast
import json
import re
from collections.abc import Callable, Sequence

from sprout_hf.data.records import as_text, is_blank, is_missing
from sprout_hf.tokenization.examples import Number

_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.0+)?")
_PYTHON_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_LIST = re.compile(rf"\[(?:(?:{_PYTHON_STRING})\s*)+\]")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def cell_text(cell: object) -> str:
    """Return one text for all the ways in which files write a cell, such as 1 and 1.0.

    It depends on the cell alone, since a row must have the same prompt whichever other rows its file has.
    """
    text = as_text(cell)
    number = _WHOLE_NUMBER.fullmatch(text)
    if number:
        return number[1]
    timestamp = _TIMESTAMP.fullmatch(text)
    if timestamp:
        return f"{timestamp[1]} {timestamp[2]}".removesuffix(" 00:00:00")
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    return as_text(_structure_in(text))


def answer_converter(cells: Sequence[object], is_table: bool, is_field: bool) -> Callable[[object], object] | None:
    """Return the function that undoes what pandas did to a column of answers, or None if it did nothing.

    An answer is otherwise trained as it was written, so all `cells` must show the same habit.

    Args:
        is_table: Whether the file can hold a list only as text, unlike JSON or Parquet.
        is_field: Whether the column is one of several that make up a JSON answer.
    """
    texts = [as_text(cell) for cell in cells if not is_missing(cell) and not is_blank(cell)]
    if all(map(_WHOLE_NUMBER.fullmatch, texts)):  # a single blank cell makes pandas write every 1 as 1.0
        return _without_decimal
    if is_table and not any(isinstance(_structure_in(text), str) for text in texts):
        return _structure_in if is_field else _python_structure_in
    return None


def _without_decimal(cell: object) -> object:
    number = _WHOLE_NUMBER.fullmatch(as_text(cell))
    if not number or not number[2]:
        return cell
    return number[1] if type(cell) is str else Number(number[1])


def _structure_in(cell: object) -> object:
    """Return the list or object that a cell holds as JSON or as Python prints it, or else the cell."""
    if not isinstance(cell, str) or not cell.startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell, parse_int=Number, parse_float=Number)
    except (ValueError, RecursionError):
        return _python_structure_in(cell)


def _python_structure_in(cell: object) -> object:
    """Like `_structure_in`, but JSON stays text, and so keeps its spacing."""
    if not isinstance(cell, str):
        return cell
    try:
        if cell.startswith("['") and _NUMPY_LIST.fullmatch(cell):  # NumPy prints no commas
            return [ast.literal_eval(item) for item in re.findall(_PYTHON_STRING, cell)]
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) and cell == repr(value) and cell != as_text(value) else cell


def without_escapes(answer: str) -> str:
    """Write the letters that `json.dumps` has escaped in a JSON answer, such as `\\u00e9`, as themselves.

    A model reads them as letters in the prompt, and a grammar allows a key or a fixed value only in that form.
    """
    if ("\\u" not in answer and "\\/" not in answer) or not answer.lstrip().startswith(("{", "[")):
        return answer

    def unescaped(string: re.Match[str]) -> str:
        text = json.dumps(json.loads(string[0]), ensure_ascii=False)
        return string[0] if _LONE_SURROGATE.search(text) else text

    try:
        json.loads(answer)
    except (ValueError, RecursionError):
        return answer
    return _JSON_STRING.sub(unescaped, answer)
