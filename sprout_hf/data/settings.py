"""How data is read: the options that `sprout prepare` and the recipes share."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, Self

from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError, blame
from sprout_hf.options import option

# Raised whenever the reader makes other rows of the same file. A run records it, and reads its data so when it resumes.
READER_VERSION = 2
RECORDED_OPTIONS = ("keep_duplicates", "split_by", "reader_version")
OLD_DEFAULTS = {"keep_duplicates": False, "split_by": "row", "reader_version": 1}  # for a record that lacks them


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
    keeps_blank_rows: ClassVar[bool] = False

    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    validation: str | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float | None = option(
        None, "The share held out where the data has no validation split. By default 20%%, and less of a large file."
    )
    exclude: str | None = option(None, "A file of texts or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    strict: bool = option(False, "Make the first dropped row an error.")
    keep_duplicates: bool | None = option(
        None, "Keep rows that repeat within a split. By default all are kept but plain texts and stories."
    )
    _: KW_ONLY
    split_by: Literal["prompt", "row"] = option(
        "prompt", "prompt keeps all rows of one prompt in one split; row does not."
    )
    dataset_train_split: str | None = option(None, "The split to train on. By default found by its name.")
    dataset_test_split: str | None = option(None, "The split to validate on. By default validation, or else test.")
    reader_version: int = field(default=READER_VERSION, init=False)
    is_shared: bool = field(default=False, init=False)  # they were given for another file, so need not all apply
    as_version_1: bool = field(default=False, init=False, repr=False)  # for a run that began under that release

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")
        if self.split_by not in ("prompt", "row"):
            raise SproutError(f"--split_by is prompt or row, not {self.split_by}")

    def for_other_data(self) -> Self:
        """The options for a second file or folder, such as the validation data, that is read as it comes."""
        other = type(self)(validation_fraction=0, sheet=self.sheet, encoding=self.encoding, quoting=self.quoting)
        other.as_version_1, other.reader_version, other.is_shared = self.as_version_1, self.reader_version, True
        return other

    def resume(self, recorded: Mapping[str, object]) -> Self:
        """Take a paused run's `recorded` choices, wherever the user has left the default."""
        for name in RECORDED_OPTIONS:
            if name in recorded and getattr(self, name) == getattr(ReadOptions, name):
                setattr(self, name, recorded[name])
        return self

    @property
    def named_splits(self) -> dict[str, str]:
        names = {"train": self.dataset_train_split, "validation": self.dataset_test_split}
        return {split: name for split, name in names.items() if name}

    @property
    def task(self) -> Task:
        return Task()
