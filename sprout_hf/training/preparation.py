"""`prepare_dataset`, which is `sprout prepare`: files in, and clean splits with their counts out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from datasets import Features

from sprout_hf.api.frames import Data, as_several
from sprout_hf.api.keywords import checked
from sprout_hf.data.conflicts import CONFLICTS_FILE
from sprout_hf.data.locations import DROPPED_FILE, EXCLUDED_FILE, STATS_FILE
from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.data.prepared import write_card, write_splits
from sprout_hf.data.records import SourcedRow
from sprout_hf.data.splitting import excluded_prompts, validation_prompts
from sprout_hf.data.transforms import list_conflicts
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_row_tokenizer
from sprout_hf.storage import public_name, write_json, write_jsonl
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.reading import given_task, stated_rows, uses_tools
from sprout_hf.tasks.definition.shortening import shortened
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import add_tools
from sprout_hf.tokenization.account import SPLITS
from sprout_hf.tokenization.datasets import TokenizeJob, load_splits
from sprout_hf.tokenization.rows import Note, Row
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.utils.display import code, format_table, markdown_table
from sprout_hf.utils.hashes import save_hashes
from sprout_hf.utils.outputs import replaceable_folder

logger = logging.getLogger(__name__)

Stats = dict[str, dict[str, int | None]]  # the counts of each split

_FILE_OPTIONS = ("validation", "exclude", "tools", "schema")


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
) -> Stats:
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
    checked("options", options, DataOptions | None)
    options = options or DataOptions()
    names = [] if isinstance(data, list) and not data else as_several(data)
    if not names and not options.validation:
        raise SproutError("name a file to prepare")
    if max_length is not None and not model:
        raise SproutError("--max_length counts tokens, so it needs --model")
    splits = [split] if split else SPLITS
    row_tokenizer = load_row_tokenizer(model, max_length) if model else None
    check = row_tokenizer.check if row_tokenizer else None
    opened = open_data(names if isinstance(names, list) else [names], "any", options, check, splits)
    for name, reading in opened.readings.items():
        logger.info("%s: read as %s", name, reading.name)
    stats = write_prepared(opened, options, Path(out), splits, seed, overwrite, row_tokenizer)

    logger.info("%s", format_table(_stats_table(stats)))
    for name in splits:
        for line in opened.account.counts[name].describe_drops():
            logger.info("Dropped from %s: %s", name, line)
    drops_hint = f"; every dropped row is listed in {Path(out, DROPPED_FILE)}" if opened.account.drops else ""
    logger.info("Wrote %s%s", out, drops_hint)
    return stats


def write_prepared(
    data: OpenData,
    options: DataOptions,
    out: Path,
    splits: Sequence[str] = SPLITS,
    seed: int = 0,
    overwrite: bool = False,
    row_tokenizer: RowTokenizer | None = None,
) -> Stats:
    """Write the rows of `data` to `out`, and return their counts. With a `row_tokenizer`, each row must fit it."""
    stated, account = StatedTask(options), data.account
    stated.tags = find_tags(data, options.tags, Task())
    rows = stated_rows(data, stated, splits, seed=seed)
    inputs = [*(source.path for source in data.sources.all), options.exclude, options.tools, options.schema]
    settings: dict[str, object] = {"seed": seed}
    tokenizing = None
    if row_tokenizer:
        if uses_tools(data, stated):
            add_tools(row_tokenizer.tokenizer)
        tokenizing = TokenizeJob(
            partial(_count_tokens, row_tokenizer, Task.from_json(given_task(data, stated))), Features()
        )
        inputs.append(row_tokenizer.tokenizer.name_or_path)
        settings["max_length"] = row_tokenizer.max_length
    for option in fields(options):
        value = getattr(options, option.name)
        settings[option.name] = public_name(str(value)) if value and option.name in _FILE_OPTIONS else value

    with replaceable_folder(out, overwrite, inputs) as staging:
        loaded = load_splits(map(SourcedRow.placed, rows), account, tokenizing)
        for split in splits:
            if split not in loaded and (data.sources[split] or not loaded):
                raise data.no_rows_error(split if account.counts[split].source else splits[-1])
        files = write_splits(staging, {name: split.rows for name, split in loaded.items()})

        stats = {split: account.counts[split].stats() for split in sorted(splits) if account.counts[split].source}
        dropped = {split: dict(account.counts[split].reasons) for split in stats}
        origin = {"task": given_task(data, stated), "model_labelled": account.is_model_labelled}
        origin = {key: value for key, value in origin.items() if value}
        write_json(staging / STATS_FILE, stats | {"dropped": dropped} | origin)
        write_jsonl(staging / DROPPED_FILE, (drop.as_dict() for drop in account.drops))
        unwritten = set() if "validation" in splits else validation_prompts(data)
        save_hashes(staging / EXCLUDED_FILE, excluded_prompts(data) | unwritten)
        conflicts = list_conflicts(data)
        if conflicts:
            write_jsonl(staging / CONFLICTS_FILE, conflicts)
        kind = next(iter(data.kinds))
        write_card(staging, files, [kind], _card_body(data, kind, stats, settings))
    for line in account.notes.lines():
        logger.warning("Note: %s", line)
    return stats


def _count_tokens(row_tokenizer: RowTokenizer, task: Task, row: Row, notes: list[Note]) -> tuple[list[Row], int]:
    """Count the trained tokens. A long prompt is stored whole, and it is the run that shortens it."""
    sequences = row_tokenizer.row(shortened(row, task, row_tokenizer) if "prompt" in row else row, notes)
    return [], sum(int(np.count_nonzero(tokens.weights)) for tokens in sequences)


def _stats_table(stats: Stats) -> list[list[str]]:
    names = list(dict.fromkeys(chain(*stats.values())))
    rows = [["split", *names]]
    for split, counts in stats.items():
        numbers = [counts.get(name, 0) for name in names]
        rows.append([split, *("-" if number is None else f"{number:,}" for number in numbers)])
    return rows


def _card_body(data: OpenData, kind: str, stats: Stats, settings: Mapping[str, object]) -> str:
    sources = [[code(public_name(name)), reading.name] for name, reading in data.readings.items()]
    return "\n\n".join(
        [
            f"# {kind.capitalize()} data",
            "Rows in TRL's format, written by `sprout prepare`. They keep the licence and credit of their sources. "
            "Where a source is plain stories, a program derived the instructions from them.",
            markdown_table([["source", "format"], *sources]),
            markdown_table(_stats_table(stats)),
            markdown_table([["setting", "value"], *([key, code(value)] for key, value in settings.items() if value)]),
        ]
    )
