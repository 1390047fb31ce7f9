"""`sprout prepare` as a function."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.data.builder import prepare, stats_table
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import DROPPED_FILE, SPLITS
from sprout_hf.data.splits import Corpus
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_encoder
from sprout_hf.markdown import format_table

logger = logging.getLogger(__name__)


def prepare_dataset(
    data: Sequence[str],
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
        data: The names to read.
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
    if not data and not (options and options.validation):
        raise SproutError("name a file to prepare")
    if max_length is not None and not model:
        raise SproutError("--max_length counts tokens, so it needs --model")
    splits, encoder = [split] if split else SPLITS, load_encoder(model, max_length) if model else None
    corpus = Corpus(data, "any", options, encoder.check if encoder else None, seed, splits)
    for name, reading in corpus.shapes.items():
        logger.info("%s: read as %s", name, reading.name)
    stats = prepare(corpus, Path(out), splits, overwrite, encoder)

    logger.info("%s", format_table(stats_table(stats)))
    for name in splits:
        for line in corpus.tallies[name].describe_drops():
            logger.info("Dropped from %s: %s", name, line)
    logger.info(
        "Wrote %s%s", out, f"; every dropped row is listed in {Path(out, DROPPED_FILE)}" if corpus.drops else ""
    )
    return stats
