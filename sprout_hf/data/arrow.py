"""Store rows as Arrow `Dataset`s.

`load_splits` reads a corpus once, and tokenizes it with `Dataset.map`, which supplies the processes and the cache.
"""

import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import transformers
from datasets import Dataset, Features, Json, List, Value
from datasets.arrow_writer import ArrowWriter
from datasets.fingerprint import Hasher
from filelock import BaseFileLock, FileLock

from sprout_hf.data.corpus import Corpus
from sprout_hf.data.records import SOURCE_COLUMN, Drop, Note, Row, UnusableRecord
from sprout_hf.display import SHOW_PROGRESS
from sprout_hf.errors import as_sprout_error
from sprout_hf.storage import sha256_of

Item = TypeVar("Item")

# Takes a row and a list to add notes to. Returns the row's token sequences, and how many of their tokens are trained.
Tokenize = Callable[[Row, list[Note]], tuple[list[Row], int | None]]

_BATCH_ROWS = 1000
_CACHED_BYTES = 1_000_000  # smaller data is not cached, since it is tokenized in about a second
_PARALLEL_BYTES = 4_000_000
_CACHE_ENTRIES = 8
_MESSAGE_COLUMNS = ("prompt", "completion", "chosen", "rejected")
_PLAIN_MESSAGES = List({"role": Value("string"), "content": Value("string")})
_FEATURES = {"tools": List(Json()), "documents": List(Json()), "chat_template_kwargs": Json(), "label": Value("bool")}
_STAGED = Features(split=Value("string"), file=Value("string"), line=Value("int64"), row=Value("large_string"))
# Tokenizing records these for each row, beside the token columns.
_OUTCOME = {
    "index": Value("int64"),
    "trained": Value("int64"),
    "problem": Value("string"),
    "notes": Value("string"),
    "split": Value("string"),
}


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


class Split(NamedTuple):
    """One split of a corpus, as `load_splits` returns it."""

    rows: Dataset
    tokens: Iterable[pa.Table]  # batches of the token columns, which can be iterated only once
    sha256: str  # the hash of the rows that were read


class StagedRows:
    """The rows of all splits, as JSON text. Their Arrow types are known only once all of them have been seen."""

    def __init__(self, rows: Iterable[tuple[str, str, int, Row]]) -> None:
        self.digests: dict[str, hashlib._Hash] = {}
        self._columns: Row = {}  # every column so far, with its latest value
        self._plain = True  # whether every message is a role and a content
        self.dataset = write_dataset(map(self._stage, rows), _STAGED)

    def _stage(self, item: tuple[str, str, int, Row]) -> Row:
        split, file, line, row = item
        self._columns |= row
        self._plain = self._plain and all(len(turn) == 2 for key in _MESSAGE_COLUMNS for turn in row.get(key, ()))
        text = json.dumps(row)
        content = (
            json.dumps(row | {SOURCE_COLUMN: ""}) if SOURCE_COLUMN in row else text
        )  # a file may move between two resumes
        self.digests.setdefault(split, hashlib.sha256()).update(content.encode())
        return {"split": split, "file": file, "line": line, "row": text}

    def typed(self, split: str, dropped: Sequence[int] = ()) -> Dataset:
        """Return a split in TRL's format, without the `dropped` indices. Columns whose keys vary by row are `Json`."""
        kinds = _FEATURES | dict.fromkeys(_MESSAGE_COLUMNS, _PLAIN_MESSAGES if self._plain else List(Json()))
        scalars = {
            name: Value("float64" if isinstance(cell, float) else "string") for name, cell in self._columns.items()
        }
        features, skipped = Features({name: kinds.get(name, kind) for name, kind in scalars.items()}), set(dropped)
        as_json = [name for name, kind in features.items() if kind in (Json(), List(Json()))]

        def stored(row: Row) -> Row:
            for name in as_json:
                value = row.get(name, {} if name == "chat_template_kwargs" else None)  # TRL cannot take a null there
                if isinstance(value, list):
                    row[name] = [json.dumps(item, ensure_ascii=False) for item in value]
                else:
                    row[name] = None if value is None else json.dumps(value, ensure_ascii=False)
            return row

        staged = enumerate(_iterate(self.dataset))
        rows = (json.loads(item["row"]) for index, item in staged if item["split"] == split and index not in skipped)
        return write_dataset(map(stored, rows), features)


def load_splits(
    corpus: Corpus,
    splits: Sequence[str],
    limit: int | None = None,
    tokenizing: "TokenizeJob | None" = None,
) -> dict[str, Split]:
    """Read the `splits` that have rows. With `tokenizing`, a row that it refuses is dropped and counted too."""
    staged = StagedRows((split, record.file, record.line, row) for split, record, row in corpus.read(splits, limit))
    outcomes = tokenizing.run(staged) if tokenizing and staged.digests else None
    dropped = [] if outcomes is None else _account_for(outcomes, staged.dataset, corpus)
    loaded = {}
    for split in (split for split in splits if corpus.counts[split].kept):
        tokens = _tokens_of(split, outcomes, list(tokenizing.features)) if tokenizing else ()
        loaded[split] = Split(staged.typed(split, dropped), tokens, staged.digests[split].hexdigest())
    for dataset in (staged.dataset, outcomes):
        _discard(dataset)
    return loaded


@dataclass(frozen=True)
class TokenizeJob:
    """Tokenizes staged rows. `key` holds everything that decides the tokens; without one, they are not cached."""

    tokenize: Tokenize
    features: Features  # the types of the token columns
    key: object = None
    num_proc: int | None = None

    def run(self, staged: StagedRows) -> Dataset:
        """Return a dataset with a line for each token sequence, and one for each row that gave none."""
        size = staged.dataset.data.nbytes
        digests = [(split, digest.hexdigest()) for split, digest in staged.digests.items()]
        folder = cache_entry((digests, self.key)) if self.key and size >= _CACHED_BYTES else temporary_path()
        # A fork from a thread of an application could copy locks that its other threads hold.
        may_fork = threading.current_thread() is threading.main_thread()
        processes = self.num_proc or (usable_cores() if size > _PARALLEL_BYTES else 1)
        folder.mkdir(exist_ok=True)
        with library_progress(shown=size >= _CACHED_BYTES):
            return staged.dataset.map(
                self._tokenize_batch,
                input_columns=["split", "row"],
                with_indices=True,
                batched=True,
                batch_size=250,
                remove_columns=staged.dataset.column_names,
                features=Features(_OUTCOME | self.features),
                cache_file_name=str(folder / "tokens.arrow"),
                new_fingerprint=folder.name,
                num_proc=processes if may_fork and processes > 1 else None,
                desc="Tokenizing",
            )

    def _tokenize_batch(self, splits: list[str], texts: list[str], indices: list[int]) -> dict[str, list]:
        lines = []
        for split, text, index in zip(splits, texts, indices, strict=True):
            notes, line = list[Note](), {"index": index, "split": split}
            try:
                sequences, trained = self.tokenize(json.loads(text), notes)
            except UnusableRecord as problem:
                lines.append(line | {"problem": json.dumps([problem.reason, problem.cause])})
                continue
            listed = json.dumps([[note.text, note.example] for note in notes]) if notes else None
            first, *others = sequences or [{}]
            lines += [line | first | {"trained": trained, "notes": listed}, *(line | other for other in others)]
        return {name: [line.get(name) for line in lines] for name in (*_OUTCOME, *self.features)}


def _account_for(outcomes: Dataset, staged: Dataset, corpus: Corpus) -> list[int]:
    """Add what tokenizing found to the corpus's counts and notes, and return the indices of the refused rows."""
    dropped, places = [], staged.select_columns(["file", "line"])
    for line in _iterate(outcomes.select_columns(list(_OUTCOME))):
        counts = corpus.counts[line["split"]]
        place = places[line["index"]] if line["problem"] or line["notes"] else {}
        if line["problem"]:
            dropped.append(line["index"])
            counts.kept -= 1
            if line["split"] == "validation":
                corpus.refused_validation.append(json.loads(staged[line["index"]]["row"]))
            corpus.drop(Drop(line["split"], place["file"], place["line"], *json.loads(line["problem"])))
        elif line["trained"] is not None:
            counts.assistant_tokens = (counts.assistant_tokens or 0) + line["trained"]
        if line["notes"]:
            corpus.notes.add(place["file"], place["line"], [Note(*note) for note in json.loads(line["notes"])])
    return dropped


def _tokens_of(split: str, outcomes: Dataset, columns: list[str]) -> Iterator[pa.Table]:
    wanted = (pc.field("split") == split) & pc.field("problem").is_null()
    return (table.filter(wanted).select(columns) for table in outcomes.with_format("arrow").iter(_BATCH_ROWS))


def _iterate(dataset: Dataset) -> Iterator[Row]:
    return (row for table in dataset.with_format("arrow").iter(_BATCH_ROWS) for row in table.to_pylist())


def write_dataset(rows: Iterable[Row], features: Features, path: Path | None = None) -> Dataset:
    """Stream `rows` into a temporary Arrow file. Any `Json` values must already be text."""
    schema = features.arrow_schema
    # Arrow builds no JSON column from Python, but it casts text to one.
    text_types = {str(pa.json_()): pa.string(), str(pa.list_(pa.json_())): pa.list_(pa.string())}
    plain = pa.schema([(column.name, text_types.get(str(column.type), column.type)) for column in schema])
    tables = (pa.Table.from_pylist(chunk, plain).cast(schema) for chunk in in_chunks(rows, _BATCH_ROWS))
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


def _discard(dataset: Dataset | None) -> None:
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
