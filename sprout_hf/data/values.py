"""What a cell holds: text, a flag, or a structure that may itself be written as text."""

import ast
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sprout_hf.data.records import MAX_JSON_DEPTH, Row, Unusable

TOO_DEEP = f"JSON nested more than {MAX_JSON_DEPTH} levels deep"
_FLAGS = {"true": True, "false": False, "yes": True, "no": False}
_BITS = {"1": True, "0": False, "1.0": True, "0.0": False}


class Number(str):
    """A number of a JSON file, as it was written: `1.50` stays `1.50`."""


DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)  # raw tabs and newlines pass


class Fields:
    """A record or a message while it is read. What is never taken out of it is reported as unused."""

    def __init__(self, values: Row, unused: set[str], kind: str = "column") -> None:
        self.left = {key: value for key, value in values.items() if not is_missing(value)}
        self.unused, self._kind = unused, kind

    def first(self, *names: str) -> str | None:
        """The first of `names` that holds something, or else that is there at all."""
        found = [name for name in names if name in self.left]
        return next((name for name in found if not is_blank(self.left[name])), found[0] if found else None)

    def take(self, *names: str) -> Any:
        name = self.first(*names)
        value = None if name is None else self.left.pop(name)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def close(self) -> None:
        self.unused.update(f"{self._kind} {key!r}" for key, value in self.left.items() if not is_blank(value))


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else isinstance(value, list | dict) and not value


def as_flag(value: object, bits: bool = True) -> bool | None:
    """None if it is none. With `bits`, 0 and 1 count."""
    word = str(value).strip().lower()
    return _FLAGS.get(word, _BITS.get(word) if bits else None)


def as_text(value: object) -> str:
    """Text as it is, and a structure as its JSON."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, dict | list | tuple | bool):
        return _json_text(value)
    return "" if is_missing(value) else str(value)


def _json_text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(str(key))}: {_json_text(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    if isinstance(value, Number):
        return str(value)
    value = value.item() if isinstance(value, np.generic) else value
    return json.dumps(None if is_missing(value) else value, ensure_ascii=False, default=str)


def as_structure(value: object, name: str) -> Any:
    """Plain lists, dicts, strings and numbers, also from a cell that has them as text."""
    if isinstance(value, str):
        value = parse_cell(value, name) if value.strip() else None
    try:
        return json.loads(_json_text(value))
    except ValueError as error:
        raise Unusable(f"{name} is not valid JSON: {error}") from error


def parse_json(text: str) -> object:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Unusable(f"invalid JSON at column {error.colno}: {error.msg}") from error
    except RecursionError as error:
        raise Unusable(TOO_DEEP) from error


def parse_cell(text: str, name: str) -> object:
    """JSON, or a list as pandas writes it to CSV: Python's notation, and from NumPy, without the commas."""
    try:
        return parse_json(text)
    except Unusable as problem:
        try:
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", text.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise Unusable(f"{name} has {problem.cause}") from problem


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for own in value.values() if isinstance(value, dict) else value:
            yield from strings_in(own)
