"""How data is read: the options that `sprout prepare` and the recipes share."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError, blame
from sprout_hf.options import option


@dataclass(kw_only=True)
class FileOptions:
    sheet: str | None = option(None, "The sheet to read, where a workbook has several.")
    encoding: str | None = option(None, "The encoding of text files, such as cp1252. By default it is detected.")
    quoting: str | None = option(None, "standard or none, for a table whose quotes could be read either way.")

    def __post_init__(self) -> None:
        if self.quoting not in (None, "standard", "none"):
            raise SproutError(f"--quoting is standard or none, not {self.quoting}")
        with blame("--encoding"):
            "".encode(self.encoding or "utf-8")

    def require_use(self, applying: Collection[str]) -> None:
        for name, kind in {"sheet": "a workbook", "encoding": "a text file", "quoting": "a table in text"}.items():
            if getattr(self, name) and name not in applying:
                raise SproutError(f"--{name} is for {kind}, and the data has none")


@dataclass
class ReadOptions(FileOptions):
    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    validation: str | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float | None = option(
        None, "The share held out where the data has no validation split. By default 20%% up to 100 rows, at least 1%%."
    )
    exclude: str | None = option(None, "A file of texts or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    strict: bool = option(False, "Make the first dropped row an error.")
    keep_duplicates: bool = option(False, "Keep rows that repeat within a split.")
    _: KW_ONLY
    dataset_train_split: str | None = option(None, "The split to train on. By default found by its name.")
    dataset_test_split: str | None = option(None, "The split to validate on. By default validation, or else test.")
    as_version_1: bool = field(default=False, init=False, repr=False)  # for a run that began under that release

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")

    def for_other_data(self) -> Self:
        """The options for a second file or folder, such as the validation data, that is read as it comes."""
        other = type(self)(validation_fraction=0)
        other.as_version_1 = self.as_version_1
        return other

    @property
    def named_splits(self) -> dict[str, str]:
        names = {"train": self.dataset_train_split, "validation": self.dataset_test_split}
        return {split: name for split, name in names.items() if name}

    @property
    def task(self) -> Task:
        return Task()
