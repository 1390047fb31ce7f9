"""Rows as a `Dataset` on a mapped file that is deleted at once, so that none is left behind."""

import mmap
import tempfile
import uuid
from types import TracebackType
from typing import IO, Self

import pyarrow as pa
from datasets import Dataset, Features
from datasets.table import InMemoryTable

from sprout_hf.data.records import Row
from sprout_hf.errors import blame

_BATCH_ROWS = 1000


def as_table(rows: list[Row], schema: pa.Schema) -> pa.Table:
    """Arrow builds no JSON column from Python, but it casts text to one."""
    as_text = {str(pa.json_()): pa.string(), str(pa.list_(pa.json_())): pa.list_(pa.string())}
    columns = [(own.name, as_text.get(str(own.type), own.type)) for own in schema]
    return pa.Table.from_pylist(rows, pa.schema(columns)).cast(schema)


def mapped_dataset(file: IO[bytes]) -> Dataset | None:
    """From an Arrow stream. It names no file, so what `map` makes of it is not written beside one that is gone."""
    table = pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()
    return Dataset(InMemoryTable(table), fingerprint=uuid.uuid4().hex) if len(table) else None


class MappedRows:
    """Add rows inside a `with` block. After it, `dataset` has them, or is None if there were none."""

    def __init__(self, features: Features) -> None:
        self.dataset: Dataset | None = None
        self._schema = features.arrow_schema
        self._pending: list[Row] = []

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()  # on Windows too, it goes with the last handle or mapping
        self._writer = pa.ipc.new_stream(self._file, self._schema)
        return self

    def add(self, row: Row) -> None:
        self._pending.append(row)
        if len(self._pending) == _BATCH_ROWS:
            self._flush()

    def __exit__(self, error: type | None, value: BaseException | None, traceback: TracebackType | None) -> None:
        with self._file:
            if error:
                return
            self._flush()
            self._writer.close()
            self._file.flush()
            self.dataset = mapped_dataset(self._file)

    def _flush(self) -> None:
        table = as_table(self._pending, self._schema)
        with blame(f"cannot keep the rows in {tempfile.gettempdir()}; set TMPDIR"):
            self._writer.write_table(table)
        self._pending.clear()
