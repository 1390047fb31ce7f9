"""Find the sources of each split in a file, a folder or a Hub dataset."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
from datasets import Dataset
from huggingface_hub import DatasetCard, hf_hub_download

from sprout_hf.data.conflicts import CONFLICTS_FILE
from sprout_hf.data.readers.text_files import suffix_of
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.sources import MARKDOWN, SUFFIXES, Source, dataset_source, file_source, memory_source
from sprout_hf.data.split_names import TRL_SPLIT_NAMES, choose_splits
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.names import looks_like_hub_id
from sprout_hf.storage import Json, read_json
from sprout_hf.tokenization.account import SPLITS
from sprout_hf.utils.display import listed
from sprout_hf.utils.hashes import load_hashes
from sprout_hf.utils.in_memory import InMemory, NameOrData
from sprout_hf.utils.isolation import overriding

STATS_FILE, DROPPED_FILE = "stats.json", "dropped.jsonl"
EXCLUDED_FILE = "excluded-prompts.npy"  # hashes, so that a continued run mixes in no earlier row with such a prompt

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(txt|md|markdown))?|(stats|expected|dataset_infos?|dropped)\.jsonl?|~\$.*", re.I
)
# The datasets of the original Sprout are read from their raw files, at the commits that it used.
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
    """The sources of each split, and notes for the user about how they were chosen."""

    train: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    prepared: bool = False  # written by `sprout prepare`, so its splits and duplicates are intended
    is_disjoint: bool = False  # its splits are known to share no prompt
    notes: list[str] = field(default_factory=list)
    prepared_with: Json = field(default_factory=dict)  # the columns and the schema that `sprout prepare` was given
    model_labelled: bool = False  # `sprout prepare` took its validation split from a model's predictions
    excluded_prompts: set[int] = field(default_factory=set)  # the hashes of those that `sprout prepare` kept out

    def __getitem__(self, split: str) -> list[Source]:
        return self.train if split == "train" else self.validation

    @property
    def all(self) -> list[Source]:
        return self.validation + self.train


def uncounted_downloads() -> AbstractContextManager:
    """Stop `datasets` from reporting each load to its download counter, which it does even for a local file."""
    return overriding(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False)


def find_sources(name: NameOrData, options: ReadOptions, splits: Collection[str] = SPLITS) -> Sources:
    """Find the sources in a file, folder or Hub dataset. Of a pinned dataset, only `splits` are downloaded."""
    if isinstance(name, InMemory):
        return Sources(train=[memory_source(name.value, str(name))])
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder_sources(path, options)
    if path.is_file():
        _refuse_config(name, options)
        choose_splits(name, [], options.named_splits, others_train=True)
        return Sources(train=[file_source(path, options)])
    if not looks_like_hub_id(name):
        raise SproutError(f"{name}: no such file or folder")
    with as_sprout_error(f"{name} is no local path, and the Hub did not give it"):
        return _hub_sources(name, options, splits)


def _refuse_config(name: str | Path, options: ReadOptions, known: Collection[str] = ()) -> None:
    if options.dataset_config not in (None, "default"):
        only = f", only: {', '.join(known)}" if known else ""
        raise SproutError(f"{name} has no configuration {options.dataset_config!r}{only}")


def _folder_sources(folder: Path, options: ReadOptions) -> Sources:
    config = options.dataset_config
    if len(_configs_in_card(folder)) > 1:
        with as_sprout_error(f"cannot load {folder}"):
            return _load_dataset(str(folder), options)
    if config and (folder / config).is_dir():
        folder = folder / config
    else:
        _refuse_config(folder, options, sorted(path.name for path in folder.iterdir() if path.is_dir()))
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        with as_sprout_error(f"cannot load {folder}"):
            saved = datasets.load_from_disk(str(folder)).with_format(None)
        return _dataset_sources(str(folder), saved if isinstance(saved, dict) else {"train": saved}, options, folder)

    stats = folder / STATS_FILE
    prepared = stats.is_file() and "format_version" in read_json(stats)
    paths = visible_files(folder)
    files = [path for path in data_files_in(folder) if not (prepared and path.name == CONFLICTS_FILE)]
    if not files:
        raise SproutError(f"{folder} holds no data file ({', '.join(SUFFIXES)})")

    names = {path: (path.parent / _SHARD.sub("", path.name.partition(".")[0])).as_posix() for path in files}
    chosen = choose_splits(str(folder), dict.fromkeys(names.values()), options.named_splits, others_train=True)
    sources, read = Sources(prepared=prepared, is_disjoint=prepared), defaultdict(list)
    if prepared:
        sources.prepared_with = read_json(stats).get("task", {})
        sources.model_labelled = read_json(stats).get("model_labelled", False)
        sources.excluded_prompts = set(load_hashes(folder / EXCLUDED_FILE))
    for split, split_names in chosen.items():
        read[split] = [path for path in files if names[path] in split_names]
        setattr(sources, split, [file_source(folder / path, options) for path in read[split]])
        if len(split_names) > 1:
            sources.notes.append(f"{folder}: read as one {split} split: {listed(split_names)}")
    reports = (STATS_FILE, DROPPED_FILE, CONFLICTS_FILE, EXCLUDED_FILE, "README.md") if prepared else ()
    unread = sorted({path.as_posix() for path in set(paths).difference(*read.values())}.difference(reports))
    if unread:
        sources.notes.append(f"{folder}: not read, as another split or no data: {listed(unread)}")
    return sources


def data_files_in(folder: Path) -> list[Path]:
    """Return the data files at any depth, in order and relative to `folder`."""
    files = [path for path in visible_files(folder) if suffix_of(path) in SUFFIXES and (folder / path).is_file()]
    files = [path for path in files if not _NOT_DATA.fullmatch(path.name)]
    # Markdown beside other data files is taken for their documentation.
    return [path for path in files if suffix_of(path) not in MARKDOWN] or files


def visible_files(folder: Path) -> list[Path]:
    """Return the files at any depth, relative to `folder`, with any link that is broken or leads to a folder."""
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file() or path.is_symlink()]
    return [path for path in paths if not any(part.startswith(".") for part in path.parts)]


def _configs_in_card(folder: Path) -> list[str]:
    card = folder / "README.md"
    if not card.is_file() or not card.read_bytes().startswith(b"---"):
        return []
    with as_sprout_error(f"cannot read {card}"):
        return [config["config_name"] for config in DatasetCard.load(card).data.get("configs") or []]


def _load_dataset(name: str, options: ReadOptions) -> Sources:
    try:
        with uncounted_downloads():
            dataset = datasets.load_dataset(name, options.dataset_config)
    except ValueError as error:
        if options.dataset_config or len(configs := datasets.get_dataset_config_names(name)) < 2:
            raise
        raise SproutError(f"{name} has the configurations {listed(configs)}; choose with --dataset_config") from error
    return _dataset_sources(name, dataset, options, Path(name) if Path(name).is_dir() else None)


def _hub_sources(name: str, options: ReadOptions, splits: Collection[str]) -> Sources:
    default_splits = all(given in (split, TRL_SPLIT_NAMES[split]) for split, given in options.named_splits.items())
    if name in _PINNED and default_splits:
        _refuse_config(name, options)
        revision, files = _PINNED[name]
        download = partial(hf_hub_download, name, repo_type="dataset", revision=revision)
        wanted = {split: file for split, file in files.items() if split in splits} or files
        by_split = {split: [file_source(Path(download(file)), options)] for split, file in wanted.items()}
        return Sources(by_split.get("train", []), by_split.get("validation", []))
    return _load_dataset(name, options)


def _dataset_sources(
    name: str, dataset: Mapping[str, Dataset], options: ReadOptions, path: Path | None = None
) -> Sources:
    chosen = choose_splits(name, list(map(str, dataset)), options.named_splits, others_train=len(dataset) == 1)
    if not any(chosen.values()):
        raise SproutError(f"{name} has only the splits {', '.join(dataset)}; choose with --dataset_train_split")
    train, validation = (
        [dataset_source(dataset[key], f"{name}[{key}]", path) for key in chosen[split]]
        for split in ("train", "validation")
    )
    unread = [str(key) for key in dataset if key not in (*chosen["train"], *chosen["validation"])]
    return Sources(train, validation, notes=[f"{name}: splits not read: {listed(unread)}"] if unread else [])
