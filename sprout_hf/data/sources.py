"""Turn a name (file, folder or Hub id) into sources of records, sorted into training and validation."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from sprout_hf.data.readers.documents import SEPARATOR
from sprout_hf.data.readers.json_files import read_json_records
from sprout_hf.data.readers.tables import read_table
from sprout_hf.data.readers.textfile import TextFile, open_bytes, open_text
from sprout_hf.data.records import Record, Row, Unusable, normal_row
from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError, blame
from sprout_hf.storage import read_json

logger = logging.getLogger(__name__)

STATS_FILE, DROPPED_FILE = "stats.json", "dropped.jsonl"
SPLITS = ("validation", "train")  # in the order of reading: a row in both stays in validation

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)(\.|$)|(stats|expected|dataset_infos?|dropped)\.jsonl?$", re.I)
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval)(?![a-z])", re.I)
_TEST = re.compile(r"(?<![a-z])test(?![a-z])", re.I)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[Collection[str]], Iterator[Record]]  # takes the column names that mark a table's header
    size: int = 1
    path: Path | None = None


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    prepared: bool = False  # written by `sprout prepare`, so its splits and repeats are meant


def looks_like_hub_id(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and Path(name).suffix not in _DATA_SUFFIXES | {".gz", ".pt", ".model"}


def find_sources(name: str, task: Task, config: str | None = None, splits: Collection[str] = SPLITS) -> Sources:
    """`splits` spares the download of a split that is not wanted."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder_sources(path, task)
    if path.is_file():
        return Sources(train=[_file_source(path, task)])
    if not looks_like_hub_id(name):
        raise SproutError(f"{name}: no such file or folder")
    with blame(f"{name} is no local path, and the Hub did not give it"):
        return _hub_sources(name, task, config, splits)


def _folder_sources(folder: Path, task: Task) -> Sources:
    stats = folder / STATS_FILE
    sources = Sources(prepared=stats.is_file() and "format_version" in read_json(stats))
    tests: list[Source] = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in relative.parts) or _NOT_DATA.match(path.name):
            continue
        if _suffix(path) not in _DATA_SUFFIXES:
            logger.warning("Not read, since it is no data file: %s", path)
        elif _TRAIN.search(str(relative)) or not (_VALIDATION.search(str(relative)) or _TEST.search(str(relative))):
            sources.train.append(_file_source(path, task))
        else:
            (sources.validation if _VALIDATION.search(str(relative)) else tests).append(_file_source(path, task))
    if tests and sources.validation:
        logger.warning("Not read, since it is a test split: %s", ", ".join(source.name for source in tests))
    sources.validation = sources.validation or tests
    if not sources.train and not sources.validation:
        raise SproutError(f"{folder} holds no data file ({', '.join(sorted(_DATA_SUFFIXES))})")
    return sources


def _hub_sources(name: str, task: Task, config: str | None, splits: Collection[str]) -> Sources:
    if pinned := task.hub_files.get(name):
        download = partial(hf_hub_download, name, repo_type="dataset", revision=pinned.revision)
        wanted = {split: file for split, file in pinned.files.items() if split in splits} or pinned.files
        return Sources(**{split: [_file_source(Path(download(file)), task)] for split, file in wanted.items()})  # type: ignore[arg-type]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    found = datasets.load_dataset(name, config)
    sources = Sources()
    for chosen, patterns in ((sources.train, [_TRAIN]), (sources.validation, [_VALIDATION, _TEST])):
        matches = [[split for split in found if pattern.search(split)] for pattern in patterns]
        if best := next(filter(None, matches), []):
            if len(best) > 1:
                raise SproutError(f"{name} has several such splits ({', '.join(best)}); download the one you want")
            label = f"{name}[{best[0]}]"
            chosen.append(Source(label, partial(_read_dataset, label, found[best[0]]), found[best[0]].data.nbytes))
    if not sources.train and not sources.validation:
        raise SproutError(f"{name} has no train or validation split, only: {', '.join(found)}")
    return sources


def memory_source(rows: Collection[Row], name: str = "the given rows") -> Source:
    return Source(name, partial(_read_dataset, name, rows))


def _read_dataset(name: str, rows: Collection[object], known_columns: Collection[str]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        value = normal_row(row) if isinstance(row, dict) else Unusable("the record is not a dict")
        yield Record(name, number, value, number / len(rows))


def _file_source(path: Path, task: Task) -> Source:
    return Source(str(path), partial(_read_file, path, task), max(path.stat().st_size, 1), path)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, task: Task, known_columns: Collection[str]) -> Iterator[Record]:
    name = str(path)
    with blame(f"cannot read {path}"):
        with open_bytes(path) as (_, content):
            if content.read(4) == b"PAR1" or _suffix(path) == ".parquet":
                table = pq.ParquetFile(content, pre_buffer=False)
                rows = (row for batch in table.iter_batches(1000, use_threads=False) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield Record(name, number, normal_row(row), number / table.metadata.num_rows)
                return
        with open_text(path) as file:
            for line, value in _read_text(file, task, known_columns):
                yield Record(name, line, value, file.progress)


def _read_text(file: TextFile, task: Task, known_columns: Collection[str]) -> Iterator[tuple[int, Row | Unusable]]:
    suffix, start = _suffix(file.path), file.peek()
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\[?\s*\{\s*"', start):
        return read_json_records(file)
    # Spreadsheets save tab-separated tables as .txt.
    header = set(start.partition("\n")[0].lower().replace('"', "").split("\t"))
    if suffix in (".csv", ".tsv") or (SEPARATOR not in start and len(header & set(known_columns)) > 1):
        return read_table(file, known_columns)
    return task.read_text(file)
