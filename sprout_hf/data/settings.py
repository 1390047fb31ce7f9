"""How data is read: the options that `sprout prepare` and the recipes share."""

from dataclasses import KW_ONLY, dataclass

from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError
from sprout_hf.options import option


@dataclass
class ReadOptions:
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    validation: str | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float = option(0.01, "The share held out where the data has no validation split.")
    exclude: str | None = option(None, "A file of texts or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    strict: bool = option(False, "Make the first dropped row an error.")
    keep_duplicates: bool = option(False, "Keep rows that repeat within a split.")
    _: KW_ONLY
    dataset_train_split: str | None = option(None, "The split to train on. By default found by its name.")
    dataset_test_split: str | None = option(None, "The split to validate on. By default validation, or else test.")

    def __post_init__(self) -> None:
        if not 0 <= self.validation_fraction < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")

    @property
    def named_splits(self) -> dict[str, str]:
        names = {"train": self.dataset_train_split, "validation": self.dataset_test_split}
        return {split: name for split, name in names.items() if name}

    @property
    def task(self) -> Task:
        return Task()
