"""Write rows as a dataset that plain `load_dataset` reads: Parquet, a card, counts and the dropped rows."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path

import datasets
import pyarrow as pa
import yaml

from sprout_hf.data.conflicts import CONFLICTS_FILE
from sprout_hf.data.mapped import as_table
from sprout_hf.data.records import Row
from sprout_hf.data.sources import DROPPED_FILE, SPLITS, STATS_FILE
from sprout_hf.data.splits import Corpus
from sprout_hf.data.spool import Spool, features_of
from sprout_hf.data.writers import in_chunks
from sprout_hf.markdown import code, table
from sprout_hf.outputs import replaceable_folder
from sprout_hf.storage import public_name, sha256_of, write_json, write_jsonl

logger = logging.getLogger(__name__)


class SproutDatasetBuilder(datasets.ArrowBasedBuilder):
    """Builds each split from a stream of rows, in the given order, and leaves out a split that has none."""

    def __init__(self, rows: Mapping[str, Iterable[Row]], features: datasets.Features, **kwargs: str) -> None:
        self._rows, self._features = rows, features
        super().__init__(**kwargs)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=self._features)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> Iterator[datasets.SplitGenerator]:
        for split, rows in self._rows.items():
            rest = iter(rows)
            if first := list(islice(rest, 1)):
                yield datasets.SplitGenerator(split, gen_kwargs={"rows": chain(first, rest)})

    def _generate_tables(self, rows: Iterator[Row]) -> Iterator[tuple[datasets.builder.Key, pa.Table]]:
        for index, batch in enumerate(in_chunks(rows, 1000)):
            yield datasets.builder.Key(0, index), as_table(batch, self._features.arrow_schema)


def write_splits(folder: Path, rows: Mapping[str, Iterable[Row]]) -> dict[str, list[str]]:
    """Write Parquet files under `folder/data`, and return each split's."""
    (folder / "data").mkdir()
    files: dict[str, list[str]] = {}
    # A fresh cache: `datasets` would otherwise hand back an earlier build's rows.
    with tempfile.TemporaryDirectory(dir=folder) as cache, ExitStack() as cleanup:
        spools = {split: cleanup.enter_context(closing(Spool(folder))) for split in rows}
        for split, spool in spools.items():
            for row in rows[split]:
                spool.add(row)
        features = features_of(spools.values())
        stored = {split: spool.stored(features) for split, spool in spools.items()}
        builder = SproutDatasetBuilder(stored, features, cache_dir=cache, dataset_name="rows")
        try:
            builder.download_and_prepare(f"{cache}/built", file_format="parquet", verification_mode="no_checks")
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        for split in sorted(rows):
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
    corpus: Corpus, out: Path, splits: Sequence[str] = SPLITS, overwrite: bool = False
) -> dict[str, dict[str, int | None]]:
    """Write `corpus` to `out`, and return the counts of each split."""

    with replaceable_folder(out, overwrite, corpus.inputs) as staging:
        with (staging / DROPPED_FILE).open("w", encoding="utf-8") as dropped:
            corpus.on_drop = lambda drop: print(json.dumps(drop.as_dict()), file=dropped)
            rows = {split: (example.row for example in corpus.examples(split)) for split in splits}
            files = write_splits(staging, rows)
        for split in splits:
            if split not in files and (corpus.sources[split] or not files):
                raise corpus.nothing_usable(split if corpus.tallies[split].source else splits[-1])
        tallies = {split: corpus.tallies[split] for split in sorted(splits) if corpus.tallies[split].source}
        stats = {split: tally.stats() for split, tally in tallies.items()}
        reasons = {split: dict(tally.reasons) for split, tally in tallies.items()}
        write_json(staging / STATS_FILE, stats | {"dropped": reasons})
        if conflicts := corpus.list_conflicts():
            write_jsonl(staging / CONFLICTS_FILE, conflicts)
        write_card(staging, files, [corpus.kind], _describe(corpus, stats))
    for line in corpus.notes.lines():
        logger.warning("Note: %s", line)
    return stats


def stats_table(stats: Mapping[str, Mapping[str, int | None]]) -> list[list[str]]:
    names = list(dict.fromkeys(chain(*stats.values())))
    numbers = {split: [counts.get(name, 0) for name in names] for split, counts in stats.items()}
    return [
        ["split", *names],
        *([split, *("-" if n is None else f"{n:,}" for n in own)] for split, own in numbers.items()),
    ]


def _describe(corpus: Corpus, stats: Mapping[str, Mapping[str, int | None]]) -> str:
    sources = [[code(public_name(name)), shape.name] for name, shape in corpus.shapes.items()]
    settings = {"seed": corpus.seed, "max_length": corpus.encoder and corpus.encoder.max_length, **vars(corpus.options)}
    settings |= {key: public_name(settings[key]) for key in ("validation", "exclude") if settings[key]}
    return "\n\n".join(
        [
            f"# {corpus.kind.capitalize()} data",
            "Rows in TRL's format, written by `sprout prepare`. They keep the licence and credit of their sources."
            + corpus.task.card_note,
            table([["source", "shape"], *sources]),
            table(stats_table(stats)),
            table([["setting", "value"], *([key, code(value)] for key, value in settings.items() if value)]),
        ]
    )
