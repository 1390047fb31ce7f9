"""Data loaded as TRL's scripts load it: a mixture, a stream, or rows for TRL's own preparation."""

from dataclasses import fields
from pathlib import Path

import datasets
from datasets import Dataset, IterableDataset
from trl import DatasetMixtureConfig, get_dataset
from trl.scripts.utils import DatasetConfig

from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import uncounted_downloads
from sprout_hf.errors import SproutError, blame
from sprout_hf.runs.settings import DataArguments

Splits = dict[str, Dataset | IterableDataset]  # train, and validation if there is one

_FOR_TRL = {"dataset_config", "dataset_train_split", "dataset_test_split", "exclude"}
_FOR_TRL |= {field.name for field in fields(DataArguments)} - {field.name for field in fields(DataOptions)}


def load_mixture(options: DataArguments, seed: int) -> Splits:
    with uncounted_downloads(), blame("cannot load `datasets`"):
        listed = [DatasetConfig(**own) for own in options.datasets or []]
        whole = get_dataset(DatasetMixtureConfig(listed, options.streaming))["train"]
        if options.test_split_size is None:
            return {"train": whole}
        splits = whole.train_test_split(options.test_split_size, seed=seed)  # TRL's has no seed, so it could not resume
    return {"train": splits["train"], "validation": splits["test"]}


def load_unchecked(options: DataArguments, seed: int) -> Splits:
    for field in fields(options):
        for_reader = field.name not in _FOR_TRL or (field.name == "exclude" and not options.replay_dataset)
        if for_reader and getattr(options, field.name) != field.default:
            raise SproutError(f"--{field.name} is for the package's own reader, and TRL prepares this dataset")
    if options.datasets:
        return load_mixture(options, seed)
    if not (name := options.dataset_name):
        raise SproutError("TRL's preparation needs --dataset_name")
    path = Path(name).expanduser().absolute()
    where = {"path": str(path.parent), "data_files": path.name} if path.is_file() else {"path": name}
    with uncounted_downloads(), blame(f"cannot load {name}"):
        found = datasets.load_dataset(**where, name=options.dataset_config, streaming=options.dataset_streaming)
    names = {"train": "train", "validation": "test"} | options.named_splits
    if missing := [own for own in names.values() if own not in found and own != "test"]:
        raise SproutError(f"{name} has no split {missing[0]!r}, only: {', '.join(found)}")
    return {split: found[own] for split, own in names.items() if own in found}
