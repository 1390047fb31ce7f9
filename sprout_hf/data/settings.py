"""The options for reading data, which `sprout prepare` and the recipes share."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, Self

from sprout_hf.data.texts import PlainTexts
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option

# Increase this whenever the same file would give different rows, so that a run which was paused before can go on.
READER_VERSION = 3
_RECORDED_OPTIONS = ("keep_duplicates", "split_by")  # a run records these, to resume with them


@dataclass(kw_only=True)
class FileOptions:
    """Options that apply only to some kinds of file."""

    sheet: str | None = option(None, "The sheet to read, where a workbook has several.")
    encoding: str | None = option(None, "The encoding of text files, such as cp1252. By default it is detected.")
    quoting: str | None = option(None, "standard or none, for a table whose quotes could be read either way.")

    def __post_init__(self) -> None:
        if self.quoting not in (None, "standard", "none"):
            raise SproutError(f"--quoting is standard or none, not {self.quoting}")
        with as_sprout_error("--encoding"):
            "".encode(self.encoding or "utf-8")

    def require_use(self, applicable: Collection[str]) -> None:
        """Raise an error if an option was given that is not among those `applicable` to the data."""
        for name, kind in {"sheet": "a workbook", "encoding": "a text file", "quoting": "a table in text"}.items():
            if getattr(self, name) and name not in applicable:
                raise SproutError(f"--{name} is for {kind}, and the data has none; leave it out")


@dataclass
class ReadOptions(FileOptions):
    """How files become rows: which columns are read, and how the rows are split."""

    keeps_blank_rows: ClassVar[bool] = False  # whether a table's blank row is an unusable record, or is skipped

    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    validation: NameOrData | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float | None = option(
        None, "The share held out where the data has no validation split. By default 20%%, and less of a large file."
    )
    exclude: NameOrData | None = option(None, "A file of texts or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=Subject+Body,completion=ticket.team.")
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
    # A resumed run has already settled what its files are for, so that is not asked again.
    resumed: bool = field(default=False, init=False)
    # The user gave these options for another file, so it is no error if some do not apply to this one.
    from_other_file: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")
        if self.split_by not in ("prompt", "row"):
            raise SproutError(f"--split_by is prompt or row, not {self.split_by}")

    def plain_texts(self) -> PlainTexts:
        return PlainTexts()

    def for_other_data(self) -> Self:
        """Return the options for secondary data, such as a validation file, of which nothing is held out."""
        other = type(self)(validation_fraction=0, sheet=self.sheet, encoding=self.encoding, quoting=self.quoting)
        other.from_other_file, other.resumed = True, self.resumed
        return other

    def recorded(self) -> dict[str, object]:
        """Return the settings that a run records."""
        return {name: getattr(self, name) for name in _RECORDED_OPTIONS} | {"reader_version": READER_VERSION}

    def resume(self, recorded: Mapping[str, object]) -> Self:
        """Take a paused run's `recorded` value for each option that is still at its default."""
        self.resumed = bool(recorded)
        for name in _RECORDED_OPTIONS:
            if name in recorded and getattr(self, name) == getattr(ReadOptions, name):
                setattr(self, name, recorded[name])
        return self

    @property
    def named_splits(self) -> dict[str, str]:
        names = {"train": self.dataset_train_split, "validation": self.dataset_test_split}
        return {split: name for split, name in names.items() if name}
