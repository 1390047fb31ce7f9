"""Turn a name (a file, a folder or a Hub id) into sources of records, sorted into training and validation."""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import datasets
from datasets import Dataset
from huggingface_hub import DatasetCard, hf_hub_download

from sprout_hf.data.formats import transcript_messages
from sprout_hf.data.holdout import CONFLICTS_FILE
from sprout_hf.data.records import Entry, InMemory, Note, Record, Row, as_row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.stories import read_stories
from sprout_hf.data.tables import (
    ARROW_SUFFIXES,
    WORKBOOK_SUFFIXES,
    filled_sheets,
    find_dialect,
    read_arrow,
    read_cells,
    read_sheet,
    read_table,
    rows_of,
)
from sprout_hf.data.text_files import (
    SEPARATOR,
    TextFile,
    encoding_of,
    open_bytes,
    open_text,
    read_documents,
    read_json_records,
    suffix_of,
)
from sprout_hf.display import listed
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.isolation import overriding
from sprout_hf.storage import Json, read_json

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
MARKDOWN = (".md", ".markdown")
SUFFIXES = (*_JSON, *_TABLES, ".txt", *MARKDOWN, *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)


STATS_FILE, DROPPED_FILE = "stats.json", "dropped.jsonl"
SPLITS = ("validation", "train")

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


@dataclass(frozen=True)
class Source:
    """A file, a sheet or a dataset split whose records can be read any number of times."""

    name: str
    read: Callable[[Collection[str]], Iterator[Record]]  # takes the column names that mark a table's header
    size: int = 1
    path: Path | None = None
    settings: tuple[str, ...] = ()  # the names of the `FileOptions` that apply to this source

    @property
    def is_table(self) -> bool:
        """Whether a list may stand in a cell as text. That includes rows in memory, which may come from a table."""
        return self.path is None or suffix_of(self.path) not in (*_JSON, *ARROW_SUFFIXES)


def dataset_source(rows: Dataset, name: str, path: Path | None = None) -> Source:
    def read(known_columns: Collection[str]) -> Iterator[Record]:
        stored = rows.format["type"] != "custom"  # a custom format has a transform, which must be applied
        tables = rows.with_format("arrow", rows.format["columns"]).iter(1000)
        return _numbered(name, rows_of(tables) if stored else iter(rows), len(rows))

    return Source(name, read, max(rows.data.nbytes, 1), path)


def memory_source(rows: Collection[Row], name: str = "the given rows") -> Source:
    if isinstance(rows, Dataset):
        return dataset_source(rows, name)
    return Source(name, lambda known_columns: _numbered(name, iter(rows), len(rows)))


def _numbered(name: str, rows: Iterator[object], count: int) -> Iterator[Record]:
    return (Record(name, number, as_row(row), number / count) for number, row in enumerate(rows, 1))


def file_source(path: Path, options: DataOptions) -> Source:
    size = max(path.stat().st_size, 1)
    with as_sprout_error(f"cannot read {path}"), open_bytes(path) as (_, content):
        start = content.read(4)
        if start == b"PAR1" or suffix_of(path) in ARROW_SUFFIXES:
            return Source(str(path), partial(_read_arrow, path), size, path)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            if suffix_of(path) == ".zip":
                raise SproutError(f"{path} is an archive; unpack it first")
            sheet = _choose_sheet(path, options)
            return Source(f"{path}[{sheet}]", partial(_read_sheet, path, sheet, options), size, path, ("sheet",))
    encoding = cache(partial(_encoding, path, options))
    settings = ("encoding",) if suffix_of(path) in (*_JSON, *MARKDOWN) else ("encoding", "quoting")
    return Source(str(path), partial(_read_text, path, options, encoding), size, path, settings)


def _encoding(path: Path, options: DataOptions) -> str:
    # `--encoding` was given for the main file, so ignore it if this one is Unicode, which is detected reliably.
    if options.encoding and options.from_other_file:
        with suppress(SproutError):
            if (detected := codecs.lookup(encoding_of(path)).name).startswith("utf"):
                return detected
    return codecs.lookup(options.encoding or encoding_of(path)).name


def _read_arrow(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    with as_sprout_error(f"cannot read {path}"), open_bytes(path) as (raw, content):
        (count, rows), size = read_arrow(content), path.stat().st_size
        for number, row in enumerate(rows, 1):
            yield Record(str(path), number, as_row(row), number / count if count else raw.tell() / size)


def _choose_sheet(path: Path, options: DataOptions) -> str:
    sheets = filled_sheets(path)
    wanted = None if options.from_other_file and len(sheets) == 1 else options.sheet
    matching = [name for name in sheets if wanted is None or name.casefold() == wanted.casefold()]
    if not sheets:
        raise SproutError(f"{path} is empty")
    if len(matching) != 1:
        contents = f"the sheets {', '.join(map(repr, sheets))}" + (f", and not {wanted!r}" if wanted else "")
        raise SproutError(f"{path} has {contents}; choose one with --sheet")
    return matching[0]


def _read_sheet(path: Path, sheet: str, options: DataOptions, known_columns: Collection[str]) -> Iterator[Record]:
    name = f"{path}[{sheet}]"
    with as_sprout_error(f"cannot read {name}"):
        count, rows = read_sheet(path, sheet, options.reader_version > 1)
        for line, value in read_table(name, rows, known_columns, options.for_predictions):
            yield Record(name, line, value, line / count)


def _read_text(
    path: Path, options: DataOptions, encoding: Callable[[], str], known_columns: Collection[str]
) -> Iterator[Record]:
    name = str(path)
    with as_sprout_error(f"cannot read {path}"), open_text(path, encoding()) as file:
        if not options.encoding and not encoding().startswith(("utf", "ascii")):
            words = re.findall(r"\S{0,20}[^\0-\x7f]\S{0,20}", file.peek(1 << 15))[:3]
            note = Note(f"its encoding looks like {encoding()}, and --encoding names another", " ".join(words))
            yield Record(name, 1, note)
        for line, value in _read_entries(file, options, known_columns):
            yield Record(name, line, value, file.progress)


def _read_entries(file: TextFile, options: DataOptions, known_columns: Collection[str]) -> Iterator[Entry]:
    """Pick the reader for a text file from its suffix and from how it starts."""
    suffix, start = suffix_of(file.path), file.peek()
    if suffix in _JSON or re.match(r'\s*\[?\s*\{\s*"', start):
        return read_json_records(file)
    if suffix in MARKDOWN or transcript_messages(start.partition(SEPARATOR)[0]):
        return ((line, {"text": text}) for line, text in read_documents(file))
    if suffix in _TABLES or SEPARATOR not in start:
        dialect = find_dialect(file, known_columns)
        # Spreadsheets also save tables as .txt.
        named = dialect.known_names > 1 or (options.columns and dialect.known_names)
        if suffix in _TABLES or named:
            cells = read_cells(file, dialect, options.quoting, reads_stray_quotes=options.reader_version > 1)
            return read_table(str(file.path), cells, known_columns, options.for_predictions)
    return _read_prompts(file) if options.for_predictions else read_stories(file)


def _read_prompts(file: TextFile) -> Iterator[Entry]:
    """Yield a prompt for each text between separators, or else for each line up to the last non-blank one."""
    if SEPARATOR in file.peek():
        yield from ((line, {"text": text}) for line, text in read_documents(file))
        return
    last = 0
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield from ((blank, {"text": ""}) for blank in range(last + 1, number))
            yield number, {"text": line.rstrip("\n")}
            last = number


_TRL_SPLIT_NAMES = {"train": "train", "validation": "test"}
_SPLIT_WORDS = {"train": "train(?:ing)?", "validation": "val|valid|validation|dev|eval", "test": "test"}
_SPLIT_PATTERNS = {use: re.compile(rf"(?<![a-z])(?:{words})(?![a-z])", re.I) for use, words in _SPLIT_WORDS.items()}


def _split_named_in(name: str) -> str | None:
    """Return `train`, `validation` or `test` if the name contains a word for that split."""
    return next((use for use, pattern in _SPLIT_PATTERNS.items() if pattern.search(name)), None)


def _variant(name: str) -> str:
    """Return the words after the split, such as `sft` for `data/train_sft-00000`. Shards share a variant."""
    last = name.rpartition("/")[2]
    match = next(filter(None, (pattern.match(last) for pattern in _SPLIT_PATTERNS.values())), None)
    words = re.findall(r"[^\W\d_]+", last[match.end() :].lower()) if match else []
    return "_".join(word for word in words if word not in ("part", "shard", "chunk", "of"))


def choose_splits(
    data: str, available: Collection[str], named: Mapping[str, str], others_train: bool
) -> dict[str, list[str]]:
    """Return the `available` names that make up each split.

    `named` holds the user's choices, which may join names with `+`, as in `datasets`. With `others_train`, a name that
    mentions no split is training data.
    """
    chosen = {}
    for split, given in named.items():
        matches = {part: [name for name in available if part in (name, *name.split("/"))] for part in given.split("+")}
        if all(matches.values()):
            chosen[split] = list(dict.fromkeys(name for names in matches.values() for name in names))
        elif given != _TRL_SPLIT_NAMES[split]:  # many configs spell out TRL's defaults, so those may be absent
            missing = next(part for part, names in matches.items() if not names)
            only = f", only: {', '.join(available)}" if available else ""
            raise SproutError(f"{data} has no split {missing!r}{only}")

    free = [name for name in available if not any(name in names for names in chosen.values())]
    default = "train" if others_train else None
    uses = {use: [name for name in free if (_split_named_in(name) or default) == use] for use in _SPLIT_WORDS}
    for split, names in (("train", uses["train"]), ("validation", uses["validation"] or uses["test"])):
        if split in chosen:
            continue
        if split == "validation":  # `test_sft` goes with `train_sft`
            names = [name for name in names if _variant(name) in map(_variant, chosen["train"])] or names
        if len(set(map(_variant, names))) > 1:
            raise SproutError(
                f"{data} has several such splits ({', '.join(names)}); "
                f"choose with --dataset_{_TRL_SPLIT_NAMES[split]}_split NAME, or join them with NAME+NAME"
            )
        chosen[split] = names
    return chosen


@dataclass
class Sources:
    """The sources of each split, and notes for the user about how they were chosen."""

    train: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    prepared: bool = False  # written by `sprout prepare`, so its splits and duplicates are intended
    notes: list[str] = field(default_factory=list)
    prepared_with: Json = field(default_factory=dict)  # the columns and the schema that `sprout prepare` was given
    model_labelled: bool = False  # `sprout prepare` took its validation split from a model's predictions


def looks_like_hub_id(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and Path(name).suffix not in (*SUFFIXES, ".gz", ".pt", ".model")


def uncounted_downloads() -> AbstractContextManager:
    """Stop `datasets` from reporting each load to its download counter, which it does even for a local file."""
    return overriding(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False)


def find_sources(name: str, options: DataOptions, splits: Collection[str] = SPLITS) -> Sources:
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


def _refuse_config(name: str | Path, options: DataOptions, known: Collection[str] = ()) -> None:
    if options.dataset_config not in (None, "default"):
        only = f", only: {', '.join(known)}" if known else ""
        raise SproutError(f"{name} has no configuration {options.dataset_config!r}{only}")


def _folder_sources(folder: Path, options: DataOptions) -> Sources:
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
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    files = [path for path in paths if suffix_of(path) in SUFFIXES and not _NOT_DATA.fullmatch(path.name)]
    files = [path for path in files if not (prepared and path.name == CONFLICTS_FILE)]
    # Markdown beside other data files is taken for their documentation.
    files = [path for path in files if suffix_of(path) not in MARKDOWN] or files
    if not files:
        raise SproutError(f"{folder} holds no data file ({', '.join(SUFFIXES)})")

    names = {path: (path.parent / _SHARD.sub("", path.name.partition(".")[0])).as_posix() for path in files}
    chosen = choose_splits(str(folder), dict.fromkeys(names.values()), options.named_splits, others_train=True)
    sources, read = Sources(prepared=prepared), defaultdict(list)
    if prepared:
        sources.prepared_with = read_json(stats).get("task", {})
        sources.model_labelled = read_json(stats).get("model_labelled", False)
    for split, split_names in chosen.items():
        read[split] = [path for path in files if names[path] in split_names]
        setattr(sources, split, [file_source(folder / path, options) for path in read[split]])
        if len(split_names) > 1:
            sources.notes.append(f"{folder}: read as one {split} split: {listed(split_names)}")
    reports = (STATS_FILE, DROPPED_FILE, CONFLICTS_FILE, "README.md") if prepared else ()
    if unread := sorted({path.as_posix() for path in set(paths).difference(*read.values())}.difference(reports)):
        sources.notes.append(f"{folder}: not read, as another split or no data: {listed(unread)}")
    return sources


def _configs_in_card(folder: Path) -> list[str]:
    if not (card := folder / "README.md").is_file() or not card.read_bytes().startswith(b"---"):
        return []
    with as_sprout_error(f"cannot read {card}"):
        return [config["config_name"] for config in DatasetCard.load(card).data.get("configs") or []]


def _load_dataset(name: str, options: DataOptions) -> Sources:
    try:
        with uncounted_downloads():
            dataset = datasets.load_dataset(name, options.dataset_config)
    except ValueError as error:
        if options.dataset_config or len(configs := datasets.get_dataset_config_names(name)) < 2:
            raise
        raise SproutError(f"{name} has the configurations {listed(configs)}; choose with --dataset_config") from error
    return _dataset_sources(name, dataset, options, Path(name) if Path(name).is_dir() else None)


def _hub_sources(name: str, options: DataOptions, splits: Collection[str]) -> Sources:
    default_splits = all(given in (split, _TRL_SPLIT_NAMES[split]) for split, given in options.named_splits.items())
    if name in _PINNED and default_splits:
        _refuse_config(name, options)
        revision, files = _PINNED[name]
        download = partial(hf_hub_download, name, repo_type="dataset", revision=revision)
        wanted = {split: file for split, file in files.items() if split in splits} or files
        by_split = {split: [file_source(Path(download(file)), options)] for split, file in wanted.items()}
        return Sources(by_split.get("train", []), by_split.get("validation", []))
    return _load_dataset(name, options)


def _dataset_sources(
    name: str, dataset: Mapping[str, Dataset], options: DataOptions, path: Path | None = None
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
