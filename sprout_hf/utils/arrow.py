"""Keep rows in Arrow files, which are temporary or in the cache of `datasets`."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

import datasets
import pyarrow as pa
import transformers
from datasets import Dataset, Features
from datasets.arrow_writer import ArrowWriter
from datasets.fingerprint import Hasher
from filelock import BaseFileLock, FileLock

from sprout_hf.errors import as_sprout_error
from sprout_hf.storage import Json, sha256_of
from sprout_hf.utils.display import SHOW_PROGRESS

Item = TypeVar("Item")


BATCH_ROWS = 1000
_CACHE_ENTRIES = 8


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def iterate_rows(dataset: Dataset) -> Iterator[Json]:
    return (row for table in dataset.with_format("arrow").iter(BATCH_ROWS) for row in table.to_pylist())


def write_dataset(rows: Iterable[Json], features: Features, path: Path | None = None) -> Dataset:
    """Stream `rows` into a temporary Arrow file. Any `Json` values must already be text."""
    schema = features.arrow_schema
    # Arrow builds no JSON column from Python, but it casts text to one.
    text_types = {str(pa.json_()): pa.string(), str(pa.list_(pa.json_())): pa.list_(pa.string())}
    plain = pa.schema([(column.name, text_types.get(str(column.type), column.type)) for column in schema])
    tables = (pa.Table.from_pylist(chunk, plain).cast(schema) for chunk in in_chunks(rows, BATCH_ROWS))
    return write_tables(tables, features, path or temporary_path())


def write_tables(tables: Iterable[pa.Table], features: Features, path: Path) -> Dataset:
    with ArrowWriter(features=features, path=str(path)) as writer:
        for table in tables:
            with as_sprout_error(f"cannot keep the rows in {tempfile.gettempdir()}; set TMPDIR"):
                writer.write_table(table)
        writer.finalize()
    return Dataset.from_file(str(path))


@cache
def _temporary_folder(process: int) -> tuple[tempfile.TemporaryDirectory, BaseFileLock]:
    """Make a private folder for one process. It is removed at exit or, if the process is killed, by a later one."""
    for lock_file in Path(tempfile.gettempdir()).glob("sprout-data-*/lock"):
        with suppress(OSError):  # its process still holds the lock, or it is another user's
            if time.time() - lock_file.stat().st_mtime > 60:  # a new one may not be locked yet
                FileLock(lock_file, timeout=0).acquire()
                shutil.rmtree(lock_file.parent)
    folder = tempfile.TemporaryDirectory(prefix="sprout-data-", ignore_cleanup_errors=True)
    (lock := FileLock(Path(folder.name, "lock"), thread_local=False)).acquire()
    return folder, lock


def temporary_path(name: str | None = None) -> Path:
    folder, _ = _temporary_folder(os.getpid())
    return Path(folder.name, name or uuid.uuid4().hex)


def discard(dataset: Dataset | None) -> None:
    """Delete the files of `dataset` that are temporary, and leave those in the cache."""
    for file in [] if dataset is None else dataset.cache_files:
        if Path(file["filename"]).is_relative_to(temporary_path().parent):
            with suppress(OSError):  # Windows keeps a file that is mapped
                Path(file["filename"]).unlink()


def cache_entry(key: object) -> Path:
    """Return a folder in the cache of `datasets` for `key` and this code, or a temporary one if there is no cache."""
    code = sha256_of(*sorted(Path(__file__).parents[1].rglob("*.py"))), transformers.__version__, datasets.__version__
    entry = Path(datasets.config.HF_DATASETS_CACHE, "sprout_hf", Hasher.hash(repr((key, code))))
    if not datasets.is_caching_enabled():
        return temporary_path()
    try:
        entry.mkdir(parents=True, exist_ok=True)
        os.utime(entry)
        for file in entry.glob("*.arrow"):
            Dataset.from_file(str(file))
    except (OSError, pa.ArrowException):  # a cache that is damaged or cannot be written costs only time
        shutil.rmtree(entry, ignore_errors=True)
        return temporary_path()
    for unused in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_CACHE_ENTRIES]:
        shutil.rmtree(unused, ignore_errors=True)
    return entry


@contextmanager
def library_progress(shown: bool) -> Iterator[None]:
    """Let `datasets` show its progress bars only if `shown`, and only while this package shows its own."""
    switches = {True: datasets.enable_progress_bars, False: datasets.disable_progress_bars}
    was_shown = not datasets.are_progress_bars_disabled()
    switches[shown and SHOW_PROGRESS.get()]()
    try:
        yield
    finally:
        switches[was_shown]()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
