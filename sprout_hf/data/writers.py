"""Write rows of any columns as CSV, JSON Lines or Parquet, without holding them."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from sprout_hf.data.records import Row
from sprout_hf.data.values import Number, as_text, is_missing

Item = TypeVar("Item")

SUFFIXES = (".csv", ".jsonl", ".parquet")
_FORMULA = re.compile(r"(?![+-]?\d*\.?\d+([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")
_GROUP_ROWS = 1000


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


class TableWriter:
    """`survey` all rows first, since a header or schema must be known before any is written."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix
        self.types: dict[str, pa.DataType | None] = {}  # None for a column of mixed values, which becomes text
        self.guarded = 0  # cells that a spreadsheet would have taken for a formula

    def survey(self, rows: Sequence[Row]) -> None:
        for name in dict.fromkeys(key for row in rows for key in row):
            known = self.types.setdefault(name, pa.null())
            if self.suffix == ".parquet" and known is not None:
                self.types[name] = _widened(known, [_plain(row.get(name)) for row in rows])

    def write(self, path: Path, rows: Iterable[Row], from_csv: Collection[str] = ()) -> None:
        """The columns `from_csv` stay as they are, since they already open in a spreadsheet as they do."""
        if self.suffix == ".parquet":
            self._write_parquet(path, rows)
            return
        # Without the mark, Excel reads a code page.
        encoding = "utf-8-sig" if self.suffix == ".csv" else "utf-8"
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if self.suffix == ".jsonl":
                file.writelines(f"{as_text(row)}\n" for row in rows)
                return
            writer = csv.writer(file)
            writer.writerow([self._cell(name, name in from_csv) for name in self.types])
            writer.writerows([self._cell(row.get(name), name in from_csv) for name in self.types] for row in rows)

    def _cell(self, value: object, as_it_is: bool) -> str:
        if as_it_is or not _FORMULA.match(text := as_text(value)):
            return as_text(value)
        self.guarded += 1
        return f"'{text}"

    def _write_parquet(self, path: Path, rows: Iterable[Row]) -> None:
        mixed = {name for name, kind in self.types.items() if kind is None or "struct<>" in str(kind)}
        schema = pa.schema((name, pa.string() if name in mixed else kind) for name, kind in self.types.items())

        def stored(name: str, value: object) -> object:
            return _plain(as_text(value) if name in mixed and not is_missing(value) else value)

        with pq.ParquetWriter(path, schema) as writer:
            for chunk in in_chunks(rows, _GROUP_ROWS):
                columns = {name: [stored(name, row.get(name)) for row in chunk] for name in self.types}
                writer.write_table(pa.Table.from_pydict(columns, schema))


def _plain(value: object) -> object:
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _plain(own) for key, own in value.items()}
    return [_plain(own) for own in value] if isinstance(value, list) else value


def _widened(known: pa.DataType, values: list[object]) -> pa.DataType | None:
    try:
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowException, OverflowError):
        return None
