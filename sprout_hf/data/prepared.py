"""Write splits as a dataset that plain `load_dataset` reads: Parquet files and a card."""

from collections.abc import Mapping
from pathlib import Path

import yaml
from datasets import Dataset

from sprout_hf.storage import sha256_of
from sprout_hf.utils.arrow import library_progress

_SHARD_BYTES = 500_000_000  # as in `datasets`


def write_splits(folder: Path, splits: Mapping[str, Dataset]) -> dict[str, list[str]]:
    """Write Parquet files under `folder/data`, and return the paths of each split's files, relative to `folder`."""
    (folder / "data").mkdir()
    files: dict[str, list[str]] = {}
    for split, rows in sorted(splits.items()):
        shards = min(len(rows), rows.data.nbytes // _SHARD_BYTES + 1)
        for index in range(shards):
            path = folder / "data" / "shard.parquet"
            with library_progress(shown=False):
                rows.shard(shards, index, contiguous=True).to_parquet(str(path))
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
