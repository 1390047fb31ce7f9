"""Load a dataset as TRL's scripts do: a mixture of several, or one that TRL itself prepares."""

from dataclasses import fields
from pathlib import Path

import datasets
from datasets import Dataset, IterableDataset
from trl import DatasetMixtureConfig, get_dataset
from trl.scripts.utils import DatasetConfig

from sprout_hf.data.locations import uncounted_downloads
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.stories.options import DataOptions
from sprout_hf.training.data_arguments import DataArguments

Splits = dict[str, Dataset | IterableDataset]  # train, and validation if there is one

# The data settings that also apply when TRL prepares the dataset.
_FOR_TRL = {"dataset_config", "dataset_train_split", "dataset_test_split", "exclude"}
_FOR_TRL |= {field.name for field in fields(DataArguments)} - {field.name for field in fields(DataOptions)}


def load_mixture(options: DataArguments, seed: int) -> Splits:
    with uncounted_downloads(), as_sprout_error("cannot load `datasets`"):
        listed = [DatasetConfig(**entry) for entry in options.datasets or []]
        whole = get_dataset(DatasetMixtureConfig(listed, options.streaming))["train"]
        if options.test_split_size is None:
            return {"train": whole}
        # TRL's own split has no seed, so a resumed run would get other rows.
        splits = whole.train_test_split(options.test_split_size, seed=seed)
    return {"train": splits["train"], "validation": splits["test"]}


def load_for_trl(options: DataArguments, seed: int) -> Splits:
    """Load the dataset as it is, for TRL to prepare, and refuse the settings that would then be ignored."""
    for setting in fields(options):
        for_reader = setting.name not in _FOR_TRL or (setting.name == "exclude" and not options.replay_dataset)
        if for_reader and getattr(options, setting.name) != setting.default:
            raise SproutError(f"--{setting.name} is for the package's own reader, and TRL prepares this dataset")
    if options.datasets:
        return load_mixture(options, seed)
    name = options.dataset_name
    if not isinstance(name, str):
        raise SproutError("TRL's preparation needs one --dataset_name")
    path = Path(name).expanduser().absolute()
    where = {"path": str(path.parent), "data_files": path.name} if path.is_file() else {"path": name}
    with uncounted_downloads(), as_sprout_error(f"cannot load {name}"):
        loaded = datasets.load_dataset(**where, name=options.dataset_config, streaming=options.dataset_streaming)
    keys = {"train": "train", "validation": "test"} | options.named_splits
    missing = [key for key in keys.values() if key not in loaded and key != "test"]
    if missing:
        raise SproutError(f"{name} has no split {missing[0]!r}, only: {', '.join(loaded)}")
    return {split: loaded[key] for split, key in keys.items() if key in loaded}
