"""Read the rows of Parquet and Arrow files, and of a `Dataset`."""

import json
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from sprout_hf.tokenization.examples import ClassName
from sprout_hf.tokenization.rows import Row

ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")


# Arrow pads each object in a column with nulls for the keys of all the others. A chat template would print those
# nulls, so they are removed from these fields.
_PADDED = ("tool_calls", "function_call", "tools", "functions", "documents", "chat_template_kwargs")


def read_arrow(content: IO[bytes]) -> tuple[int | None, Iterator[Row]]:
    """Return the number of rows in a Parquet file (None for an Arrow file), and an iterator of the rows."""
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
    words = (*_PADDED, "json")
    for batch in batches:
        nested = [field for field in batch.schema if any(word in f"{field.name} {field.type}" for word in words)]
        class_names = _class_names(batch.schema)
        for start in range(0, len(batch), 1000):
            for row in _with_short_floats(batch.slice(start, 1000)).to_pylist():
                row |= {f.name: _restore(row[f.name], f.type, f.name in _PADDED) for f in nested}
                yield row | {column: _named(row[column], names) for column, names in class_names.items()}


def _with_short_floats(batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
    """Widen float32 columns by way of their text, or 19.99 would become 19.989999771118164."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
    return batch


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes in each column that `datasets` has marked as one or a list of `ClassLabel`s."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    features = {name: getattr(own, "feature", own) for name, own in Features.from_arrow_schema(schema).items()}
    return {name: feature.names for name, feature in features.items() if isinstance(feature, ClassLabel)}


def _named(cell: int | list | None, names: list[str]) -> object:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if cell is None or cell < 0:  # `datasets` gives -1 to a row without a label
        return None
    name = ClassName(names[cell])
    name.number = cell
    return name


def _restore(value: object, arrow_type: pa.DataType, padded: bool) -> object:
    """Parse values of Arrow's JSON type, and remove the nulls that Arrow added to `padded` objects."""
    if isinstance(value, str) and isinstance(arrow_type, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restore(item, arrow_type.value_type, padded) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not padded}
        return {key: _restore(item, arrow_type.field(key).type, padded or key in _PADDED) for key, item in kept.items()}
    return value
