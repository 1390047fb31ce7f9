"""The rows of Parquet and Arrow files, and of datasets."""

import json
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from sprout_hf.data.records import Row

SUFFIXES = (".parquet", ".arrow", ".feather")

# Arrow gives every object in a column the keys of all the others, and a template would print those.
_PADDED = ("tool_calls", "function_call", "tools", "functions", "documents", "chat_template_kwargs")


def read_arrow(content: IO[bytes]) -> tuple[int | None, Iterator[Row]]:
    """How many rows the file has, if it says so, and the rows."""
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
    for batch in batches:
        nested = [own for own in batch.schema if any(word in f"{own.name} {own.type}" for word in (*_PADDED, "json"))]
        for start in range(0, len(batch), 1000):
            for row in batch.slice(start, 1000).to_pylist():
                yield row | {own.name: _restore(row[own.name], own.type, own.name in _PADDED) for own in nested}


def _restore(value: object, kind: pa.DataType, padded: bool) -> object:
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(own, kind.value_type, padded) for own in value]
    if isinstance(value, dict):
        kept = {key: own for key, own in value.items() if own is not None or not padded}
        return {key: _restore(own, kind.field(key).type, padded or key in _PADDED) for key, own in kept.items()}
    return value
