"""Turn a name (file, folder or Hub id) into sources of records, sorted into training and validation."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
from huggingface_hub import DatasetCard, hf_hub_download

from sprout_hf.data.conflicts import CONFLICTS_FILE
from sprout_hf.data.files import MARKDOWN, SUFFIXES, Source, dataset_source, file_source, suffix_of
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.split_names import are_defaults, choose_splits
from sprout_hf.errors import SproutError, blame
from sprout_hf.overriding import overriding
from sprout_hf.storage import read_json

STATS_FILE, DROPPED_FILE = "stats.json", "dropped.jsonl"
SPLITS = ("validation", "train")  # in the order of reading: a row in both stays in validation

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice)(\.(txt|md|markdown))?|(stats|expected|dataset_infos?|dropped)\.jsonl?|~\$.*", re.I
)
# The original's datasets are read from their own files, at the commits that it used.
_PINNED = {
    "roneneldan/TinyStoriesInstruct": (
        "ee050ed1f8720795be342921335e821856a2b42e",
        {"train": "TinyStories-Instruct-train.txt", "validation": "TinyStories-Instruct-valid.txt"},
    ),
    "roneneldan/TinyStories": ("f54c09fd23315a6f9c86f9dc80f725de7d8f9c64", {"train": "TinyStoriesV2-GPT4-train.txt"}),
}
_SHARD = re.compile(r"-\d+(-of-\d+.*)?$")


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    prepared: bool = False  # written by `sprout prepare`, so its splits and repeats are meant
    notes: list[str] = field(default_factory=list)


def looks_like_hub_id(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and Path(name).suffix not in (*SUFFIXES, ".gz", ".pt", ".model")


def uncounted_downloads() -> AbstractContextManager:
    """`datasets` would report every load, even of a local file."""
    return overriding(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False)


def find_sources(name: str, options: DataOptions, splits: Collection[str] = SPLITS) -> Sources:
    """`splits` spares the download of a split that is not wanted."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder_sources(path, options)
    if path.is_file():
        _refuse_config(name, options)
        choose_splits(name, [], options.named_splits, others_train=True)
        return Sources(train=[file_source(path, options)])
    if not looks_like_hub_id(name):
        raise SproutError(f"{name}: no such file or folder")
    with blame(f"{name} is no local path, and the Hub did not give it"):
        return _hub_sources(name, options, splits)


def _refuse_config(name: str | Path, options: DataOptions, known: Collection[str] = ()) -> None:
    if options.dataset_config not in (None, "default"):
        only = f", only: {', '.join(known)}" if known else ""
        raise SproutError(f"{name} has no configuration {options.dataset_config!r}{only}")


def _folder_sources(folder: Path, options: DataOptions) -> Sources:
    config = options.dataset_config
    if len(_configs_in_card(folder)) > 1:
        with blame(f"cannot load {folder}"):
            return _load_dataset(str(folder), options)
    if config and (folder / config).is_dir():
        folder = folder / config
    else:
        _refuse_config(folder, options, sorted(path.name for path in folder.iterdir() if path.is_dir()))
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        with blame(f"cannot load {folder}"):
            saved = datasets.load_from_disk(str(folder)).with_format(None)
        return _dataset_sources(str(folder), saved if isinstance(saved, dict) else {"train": saved}, options, folder)

    stats = folder / STATS_FILE
    prepared = stats.is_file() and "format_version" in read_json(stats)
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    files = [path for path in paths if suffix_of(path) in SUFFIXES and not _PAPERWORK.fullmatch(path.name)]
    files = [path for path in files if not (prepared and path.name == CONFLICTS_FILE)]
    files = [path for path in files if suffix_of(path) not in MARKDOWN] or files  # beside data, it only describes that
    if not files:
        raise SproutError(f"{folder} holds no data file ({', '.join(SUFFIXES)})")

    names = {path: (path.parent / _SHARD.sub("", path.name.partition(".")[0])).as_posix() for path in files}
    chosen = choose_splits(str(folder), dict.fromkeys(names.values()), options.named_splits, True)
    sources, read = Sources(prepared=prepared), defaultdict(list)
    for split, own in chosen.items():
        read[split] = [path for path in files if names[path] in own]
        setattr(sources, split, [file_source(folder / path, options) for path in read[split]])
        if len(own) > 1:
            sources.notes.append(f"{folder}: read as one {split} split: {_listed(own)}")
    ours = (STATS_FILE, DROPPED_FILE, CONFLICTS_FILE, "README.md") if prepared else ()
    if unread := sorted({path.as_posix() for path in set(paths).difference(*read.values())}.difference(ours)):
        sources.notes.append(f"{folder}: not read, as another split or no data: {_listed(unread)}")
    return sources


def _configs_in_card(folder: Path) -> list[str]:
    if not (card := folder / "README.md").is_file() or not card.read_bytes().startswith(b"---"):
        return []
    with blame(f"cannot read {card}"):
        return [config["config_name"] for config in DatasetCard.load(card).data.get("configs") or []]


def _load_dataset(name: str, options: DataOptions) -> Sources:
    try:
        with uncounted_downloads():
            found = datasets.load_dataset(name, options.dataset_config)
    except ValueError as error:
        if options.dataset_config or len(configs := datasets.get_dataset_config_names(name)) < 2:
            raise
        raise SproutError(f"{name} has the configurations {_listed(configs)}; choose with --dataset_config") from error
    return _dataset_sources(name, found, options, Path(name) if Path(name).is_dir() else None)


def _hub_sources(name: str, options: DataOptions, splits: Collection[str]) -> Sources:
    if name in _PINNED and are_defaults(options.named_splits):
        _refuse_config(name, options)
        revision, files = _PINNED[name]
        download = partial(hf_hub_download, name, repo_type="dataset", revision=revision)
        wanted = {split: file for split, file in files.items() if split in splits} or files
        found = {split: [file_source(Path(download(file)), options)] for split, file in wanted.items()}
        return Sources(found.get("train", []), found.get("validation", []))
    return _load_dataset(name, options)


def _dataset_sources(
    name: str, found: Mapping[str, datasets.Dataset], options: DataOptions, path: Path | None = None
) -> Sources:
    chosen = choose_splits(name, list(map(str, found)), options.named_splits, others_train=len(found) == 1)
    if not any(chosen.values()):
        raise SproutError(f"{name} has only the splits {', '.join(found)}; choose with --dataset_train_split")
    train, validation = (
        [dataset_source(found[own], f"{name}[{own}]", path) for own in chosen[split]] for split in SPLITS[::-1]
    )
    unread = [str(own) for own in found if own not in (*chosen["train"], *chosen["validation"])]
    return Sources(train, validation, notes=[f"{name}: splits not read: {_listed(unread)}"] if unread else [])


def _listed(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
