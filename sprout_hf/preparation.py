"""Write a corpus as a dataset that plain `load_dataset` reads: Parquet files, a card and counts (`sprout prepare`)."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import cast

import datasets
import numpy as np
import pyarrow as pa
import yaml
from datasets import Dataset, Features

from sprout_hf.data.arrow import TokenizeJob, library_progress, load_splits
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.holdout import CONFLICTS_FILE
from sprout_hf.data.records import Note, Row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import DROPPED_FILE, SPLITS, STATS_FILE
from sprout_hf.data.templates import add_tools
from sprout_hf.data.tokenization import RowTokenizer
from sprout_hf.display import code, format_table, markdown_table
from sprout_hf.errors import SproutError
from sprout_hf.keywords import Data, as_several
from sprout_hf.loading.models import load_row_tokenizer
from sprout_hf.storage import public_name, replaceable_folder, sha256_of, write_json, write_jsonl

logger = logging.getLogger(__name__)


class SproutDatasetBuilder(datasets.ArrowBasedBuilder):
    """Builds a dataset from `splits`, which all have the same features."""

    def __init__(self, splits: Mapping[str, Dataset], **kwargs: str) -> None:
        self._splits = splits
        super().__init__(**kwargs)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=next(iter(self._splits.values())).features)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(split, gen_kwargs={"split": split}) for split in self._splits]

    def _generate_tables(self, split: str) -> Iterator[tuple[datasets.builder.Key, pa.Table]]:
        for index, batch in enumerate(self._splits[split].with_format("arrow").iter(1000)):
            yield datasets.builder.Key(0, index), batch


def write_splits(folder: Path, splits: Mapping[str, Dataset]) -> dict[str, list[str]]:
    """Write Parquet files under `folder/data`, and return the paths of each split's files, relative to `folder`."""
    (folder / "data").mkdir()
    files: dict[str, list[str]] = {}
    # Use a fresh cache, or `datasets` would hand back an earlier build's rows.
    with tempfile.TemporaryDirectory(dir=folder) as cache, library_progress(shown=False):
        builder = SproutDatasetBuilder(splits, cache_dir=cache, dataset_name="rows")
        try:
            builder.download_and_prepare(f"{cache}/built", file_format="parquet", verification_mode="no_checks")
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        for split in sorted(splits):
            for index, path in enumerate(sorted(Path(cache, "built").glob(f"rows-{split}*.parquet"))):
                # `load_dataset` caches a folder by its card, so the card has to change with the content.
                name = f"data/{split}-{index:05d}-{sha256_of(path)[:12]}.parquet"
                path.rename(folder / name)
                files.setdefault(split, []).append(name)
    return files


def write_card(folder: Path, files: Mapping[str, list[str]], tags: list[str], body: str) -> None:
    data_files = [{"split": split, "path": paths} for split, paths in files.items()]
    metadata = {
        "task_categories": ["text-generation"],
        "tags": ["sprout-hf", *tags],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n{body}\n", "utf-8")


def prepare(
    corpus: Corpus,
    out: Path,
    splits: Sequence[str] = SPLITS,
    overwrite: bool = False,
    row_tokenizer: RowTokenizer | None = None,
) -> dict[str, dict[str, int | None]]:
    """Write `corpus` to `out`, and return the counts of each split. With a `row_tokenizer`, each row must fit it."""

    def count_tokens(row: Row, notes: list[Note]) -> tuple[list[Row], int]:
        sequences = cast(RowTokenizer, row_tokenizer).row(row, notes)
        return [], sum(int(np.count_nonzero(tokens.weights)) for tokens in sequences)

    tokenizing = TokenizeJob(count_tokens, Features()) if row_tokenizer else None
    tokenizer_path = row_tokenizer.tokenizer.name_or_path if row_tokenizer else None
    max_length = row_tokenizer.max_length if row_tokenizer else None
    with replaceable_folder(out, overwrite, [*corpus.inputs, tokenizer_path]) as staging:
        loaded = load_splits(corpus, splits, tokenizing=tokenizing)
        for split in splits:
            if split not in loaded and (corpus.sources[split] or not loaded):
                raise corpus.no_rows_error(split if corpus.counts[split].source else splits[-1])
        files = write_splits(staging, {name: split.rows for name, split in loaded.items()})
        stats = {split: corpus.counts[split].stats() for split in sorted(splits) if corpus.counts[split].source}
        dropped = {split: dict(corpus.counts[split].reasons) for split in stats}
        origin = {"task": corpus.columns_and_schema, "model_labelled": corpus.is_model_labelled}
        write_json(
            staging / STATS_FILE, stats | {"dropped": dropped} | {key: own for key, own in origin.items() if own}
        )
        write_jsonl(staging / DROPPED_FILE, (drop.as_dict() for drop in corpus.drops))
        if conflicts := corpus.list_conflicts():
            write_jsonl(staging / CONFLICTS_FILE, conflicts)
        write_card(staging, files, [corpus.kind], _card_body(corpus, stats, max_length))
    for line in corpus.notes.lines():
        logger.warning("Note: %s", line)
    return stats


def stats_table(stats: Mapping[str, Mapping[str, int | None]]) -> list[list[str]]:
    names = list(dict.fromkeys(chain(*stats.values())))
    rows = [["split", *names]]
    for split, counts in stats.items():
        numbers = [counts.get(name, 0) for name in names]
        rows.append([split, *("-" if number is None else f"{number:,}" for number in numbers)])
    return rows


def _card_body(corpus: Corpus, stats: Mapping[str, Mapping[str, int | None]], max_length: int | None) -> str:
    sources = [[code(public_name(name)), reading.name] for name, reading in corpus.readings.items()]
    settings = {"seed": corpus.seed, "max_length": max_length, **vars(corpus.options)}
    settings |= {
        key: public_name(settings[key]) for key in ("validation", "exclude", "tools", "schema") if settings[key]
    }
    return "\n\n".join(
        [
            f"# {corpus.kind.capitalize()} data",
            "Rows in TRL's format, written by `sprout prepare`. They keep the licence and credit of their sources. "
            "Where a source is plain stories, a program derived the instructions from them.",
            markdown_table([["source", "format"], *sources]),
            markdown_table(stats_table(stats)),
            markdown_table([["setting", "value"], *([key, code(value)] for key, value in settings.items() if value)]),
        ]
    )


def prepare_dataset(
    data: Data,
    out: str | Path,
    options: DataOptions | None = None,
    *,
    model: str | None = None,
    max_length: int | None = None,
    split: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, dict[str, int | None]]:
    """Turn files, folders or Hub datasets into clean splits that `load_dataset` and the recipes read.

    Args:
        data: A list of names to read, or rows in memory.
        out: The folder to write.
        options: Columns, splits and the like.
        model: Supplies the tokenizer and the context. Without it, no row is too long.
        max_length: Drop rows of more tokens. By default the model's context + 1.
        split: Build only `"train"` or `"validation"`.
        seed: The seed of derived instructions.
        overwrite: Replace a folder that this function wrote, once the new one is complete.

    Returns:
        The counts of each split, as in `stats.json`.

    Example:
        >>> prepare_dataset(["faq.csv"], "runs/faq", DataOptions(columns="prompt=ticket,completion=team"))
    """
    names = [] if isinstance(data, list) and not data else as_several(data)
    if not names and not (options and options.validation):
        raise SproutError("name a file to prepare")
    if max_length is not None and not model:
        raise SproutError("--max_length counts tokens, so it needs --model")
    splits = [split] if split else SPLITS
    row_tokenizer = load_row_tokenizer(model, max_length) if model else None
    corpus = Corpus(
        [names] if isinstance(names, str) else names,
        "any",
        options,
        row_tokenizer.check if row_tokenizer else None,
        seed,
        splits,
    )
    if row_tokenizer and corpus.uses_tools:
        add_tools(row_tokenizer.tokenizer)
    for name, reading in corpus.readings.items():
        logger.info("%s: read as %s", name, reading.name)
    stats = prepare(corpus, Path(out), splits, overwrite, row_tokenizer)

    logger.info("%s", format_table(stats_table(stats)))
    for name in splits:
        for line in corpus.counts[name].describe_drops():
            logger.info("Dropped from %s: %s", name, line)
    drops_hint = f"; every dropped row is listed in {Path(out, DROPPED_FILE)}" if corpus.drops else ""
    logger.info("Wrote %s%s", out, drops_hint)
    return stats
