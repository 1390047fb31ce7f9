"""Turn a name (file, folder or Hub id) into sources of records, sorted into training and validation."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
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
_SHARD = re.compile(r"-\d+(-of-\d+.*)?$")
_TRLS_NAMES = {"train": "train", "validation": "test"}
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


def find_sources(
    name: str,
    task: Task,
    config: str | None = None,
    splits: Collection[str] = SPLITS,
    named: Mapping[str, str] | None = None,
) -> Sources:
    """`splits` spares the download of a split that is not wanted. `named` has the data's own names for them."""
    path, named = Path(name).expanduser(), named or {}
    if path.is_dir():
        return _folder_sources(path, task, named)
    if path.is_file():
        _named_sources(name, {}, named)
        return Sources(train=[_file_source(path, task)])
    if not looks_like_hub_id(name):
        raise SproutError(f"{name}: no such file or folder")
    with blame(f"{name} is no local path, and the Hub did not give it"):
        return _hub_sources(name, task, config, splits, named)


def _named_sources(data: str, found: Mapping[str, list[Source]], named: Mapping[str, str]) -> dict[str, list[Source]]:
    """The splits that the user named. TRL's defaults stand in many configs, so those may be absent."""
    for split, name in named.items():
        if name not in found and name != _TRLS_NAMES[split]:
            raise SproutError(f"{data} has no split {name!r}" + (f", only: {', '.join(found)}" if found else ""))
    return {split: found[name] for split, name in named.items() if name in found}


def _folder_sources(folder: Path, task: Task, named: Mapping[str, str]) -> Sources:
    files, by_name = {}, defaultdict(list)
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in relative.parts) or _NOT_DATA.match(path.name):
            continue
        if _suffix(path) not in _DATA_SUFFIXES:
            logger.warning("Not read, since it is no data file: %s", path)
            continue
        files[str(relative)] = source = _file_source(path, task)
        for name in {*relative.parts[:-1], _SHARD.sub("", path.name.partition(".")[0])}:
            by_name[name].append(source)
    if not files:
        raise SproutError(f"{folder} holds no data file ({', '.join(sorted(_DATA_SUFFIXES))})")

    chosen = _named_sources(str(folder), by_name, named)
    guessed: dict[str, list[Source]] = {"train": [], "validation": [], "test": []}
    for name, source in files.items():
        if not any(source in own for own in chosen.values()):
            held_out = "validation" if _VALIDATION.search(name) else "test" if _TEST.search(name) else "train"
            guessed["train" if _TRAIN.search(name) else held_out].append(source)
    train = chosen.get("train") or guessed["train"]
    validation = chosen.get("validation") or guessed["validation"] or guessed["test"]
    if unread := [source.name for source in files.values() if source not in (*train, *validation)]:
        logger.warning("Not read, since it is %s: %s", "another split" if chosen else "a test split", ", ".join(unread))
    stats = folder / STATS_FILE
    return Sources(train, validation, prepared=stats.is_file() and "format_version" in read_json(stats))


def _hub_sources(
    name: str, task: Task, config: str | None, splits: Collection[str], named: Mapping[str, str]
) -> Sources:
    if (pinned := task.hub_files.get(name)) and all(own in (split, _TRLS_NAMES[split]) for split, own in named.items()):
        download = partial(hf_hub_download, name, repo_type="dataset", revision=pinned.revision)
        wanted = {split: file for split, file in pinned.files.items() if split in splits} or pinned.files
        return Sources(**{split: [_file_source(Path(download(file)), task)] for split, file in wanted.items()})  # type: ignore[arg-type]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    found = {
        split: [dataset_source(rows, f"{name}[{split}]")] for split, rows in datasets.load_dataset(name, config).items()
    }
    chosen = _named_sources(name, found, named)
    for split, patterns in (("train", [_TRAIN]), ("validation", [_VALIDATION, _TEST])):
        matches = [[own for own in found if pattern.search(own) and own not in named.values()] for pattern in patterns]
        if split not in chosen and (best := next(filter(None, matches), [])):
            if len(best) > 1:
                flag = f"--dataset_{_TRLS_NAMES[split]}_split"
                raise SproutError(f"{name} has several such splits ({', '.join(best)}); choose one with {flag}")
            chosen[split] = found[best[0]]
    if not chosen:
        raise SproutError(f"{name} has no train or validation split, only: {', '.join(found)}")
    return Sources(chosen.get("train", []), chosen.get("validation", []))


def dataset_source(rows: datasets.Dataset, name: str) -> Source:
    return Source(name, partial(_read_dataset, name, rows), rows.data.nbytes)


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
