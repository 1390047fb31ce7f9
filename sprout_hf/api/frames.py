"""Take a DataFrame, a Series, a `Dataset` or a list of rows where a command takes a file."""

import csv
import io
import math
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from datasets import Dataset

from sprout_hf.data.records import as_text
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.tokenization.examples import Number
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.in_memory import InMemory, NameOrData

Data = str | Path | pd.DataFrame | Dataset | Collection


_PLAIN = str | bytes | int | np.integer | np.bool_ | None
_STRUCTURE = dict | list | tuple | set | frozenset | np.ndarray


def as_data(data: object, name: str = "the given data") -> NameOrData:
    """Return a path as text, and rows in memory under `name`. Rows that are strings become prompts."""
    if isinstance(data, InMemory):
        return data
    if isinstance(data, str | Path):
        return str(data)
    if isinstance(data, pd.DataFrame):
        with as_sprout_error("cannot read the DataFrame"):
            return InMemory(name, _rows_of(data))
    if isinstance(data, pd.Series):
        with as_sprout_error("cannot read the Series"):
            pairs = zip(data, _cells_of(data), strict=True)
        return InMemory(name, [cell if isinstance(own, dict | list) else {"prompt": cell} for own, cell in pairs])
    if isinstance(data, Dataset):
        return InMemory(name, cast(Collection, data))
    if not isinstance(data, Collection) or isinstance(data, Mapping | bytes):
        raise SproutError(f"data must be a path, a list of rows, a DataFrame or a Dataset, not {type(data).__name__}")
    return InMemory(name, [row if isinstance(row, dict | list) else {"prompt": row} for row in data])


def _rows_of(frame: pd.DataFrame) -> list[Row]:
    columns = {str(name): _cells_of(column) for name, column in frame.items()}
    if len(columns) < len(frame.columns):
        raise ValueError("two of its columns have the same name")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _cells_of(column: pd.Series) -> list[object]:
    """Return cells that read as those of the column's CSV file do, so that a model gets one prompt from both."""
    is_blank = column.isna().tolist()
    cells = [None if blank else cell for cell, blank in zip(column, is_blank, strict=True)]
    # pandas holds whole numbers as floats only because one of them is missing.
    if any(is_blank) and all(cell is None or _is_whole(cell) for cell in cells):
        return [None if cell is None else int(cell) for cell in cells]
    # How a date or a float is written depends on its dtype and on the rest of its column, so pandas is asked.
    places = [place for place, cell in enumerate(cells) if not isinstance(cell, _PLAIN | _STRUCTURE)]
    written = column.iloc[places].to_csv(index=False, header=False, chunksize=len(column) + 1)
    texts = {place: text for place, (text,) in zip(places, csv.reader(io.StringIO(written)), strict=True)}
    return [_as_cell(cell, texts.get(place)) for place, cell in enumerate(cells)]


def _is_whole(cell: object) -> bool:
    return isinstance(cell, float | np.floating) and float(cell).is_integer() and abs(float(cell)) < 2**63


def _as_cell(value: object, text: str | None = None) -> object:
    """Return a cell, or an item inside one, as values that JSON has. `text` is how pandas writes it."""
    if isinstance(value, dict):
        return {str(key): _as_cell(item) for key, item in value.items()}
    if isinstance(value, _STRUCTURE):
        return [_as_cell(item) for item in value]
    if pd.isna(value) is True:
        return None
    if isinstance(value, bytes):
        return as_text(value)
    if isinstance(value, _PLAIN):
        return value.item() if isinstance(value, np.generic) else value
    text = text or str(value)
    if isinstance(value, float | np.floating | Decimal):
        # A `Number` keeps a spelling that no float has, such as 1.50.
        return float(text) if str(float(text)) == text or not math.isfinite(value) else Number(text)
    return text


def as_several(data: object) -> NameOrData | list[NameOrData]:
    """Like `as_data`, but a list that holds paths, frames or datasets, and no rows, stands for all of its items."""
    items = data if isinstance(data, list | tuple) else []
    if any(isinstance(item, str | Path | pd.DataFrame | Dataset) for item in items) and dict not in map(type, items):
        return [as_data(item, f"data[{index}]") for index, item in enumerate(items)]
    return as_data(data)
