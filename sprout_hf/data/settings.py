"""The options for reading data, which `sprout prepare` and the recipes share."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, Self

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.options import option

WORDS_PER_STORY = 3
# Increase this whenever the same file would give different rows, so that a run which was paused before can go on.
READER_VERSION = 3
RECORDED_OPTIONS = ("keep_duplicates", "split_by", "reader_version")  # a run records these, to resume with them
# These options control how instructions are derived from stories.
DERIVING_OPTIONS = ("sentence_rate", "draws", "drills", "swap_rate", "extra_fields_rate", "max_words")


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


@dataclass(kw_only=True)
class TaskOptions:
    """What a user states once, for all rows."""

    system: str | None = option(None, "A system message for every row, in place of any other.")
    tools: str | None = option(None, "A JSON file of the tools for every row, in place of any others.")
    schema: str | None = option(None, "A file with the JSON Schema of the answers. By default a run learns it.")


@dataclass
class DataOptions(FileOptions, TaskOptions):
    """How files become rows: which columns are read, how they are split, and how stories get their instructions.

    Each option is also a flag of `sprout prepare` and of the recipes, whose `--help` explains those not listed here.

    Args:
        validation: A file or folder to validate on, in place of a share of the data.
        validation_fraction: The share of rows to hold out if the data has no validation split.
        exclude: A file of texts or rows to leave out.
        columns: Which columns to read, as in `"prompt=Subject+Body,completion=Team"`.
        system, tools, schema: A system message, a JSON file of tools, and a file with the answers' JSON Schema.
        strict: Whether to raise an error at the first row that would be dropped.

    Example:
        >>> options = DataOptions(columns="prompt=Message,completion=Team", validation_fraction=0.1)
    """

    # When reading for predictions, blank rows are kept, and plain text holds prompts.
    for_predictions: ClassVar[bool] = False

    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    validation: str | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float | None = option(
        None, "The share held out where the data has no validation split. By default 20%%, and less of a large file."
    )
    exclude: str | None = option(None, "A file of texts or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=Subject+Body,completion=ticket.team.")
    strict: bool = option(False, "Make the first dropped row an error.")
    keep_duplicates: bool | None = option(
        None, "Keep rows that repeat within a split. By default all are kept but plain texts and stories."
    )
    derive_instructions: bool | None = option(
        None, "Make instructions for plain text. By default for a file of stories, and not for a text column."
    )
    sentence_rate: float = option(0.5, "The share of derived instructions that ask for a sentence.")
    draws: int = option(1, "Derived instructions for each training story.")
    drills: int = option(0, "Short excerpts of each training story, with derived instructions of their own.")
    swap_rate: float = option(0.0, "The share of requested words that a training story trades for an unrelated one.")
    extra_fields_rate: float = option(0.0, "The share of derived instructions with a rough Summary and more Features.")
    max_words: int = option(WORDS_PER_STORY, "A training instruction asks for three words, or for up to this many.")
    _: KW_ONLY
    split_by: Literal["prompt", "row"] = option(
        "prompt", "prompt keeps all rows of one prompt in one split; row does not."
    )
    dataset_train_split: str | None = option(None, "The split to train on. By default found by its name.")
    dataset_test_split: str | None = option(None, "The split to validate on. By default validation, or else test.")
    reader_version: int = field(default=READER_VERSION, init=False)
    # The user gave these options for another file, so it is no error if some do not apply to this one.
    from_other_file: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")
        if self.split_by not in ("prompt", "row"):
            raise SproutError(f"--split_by is prompt or row, not {self.split_by}")
        for name in ("sentence_rate", "swap_rate", "extra_fields_rate"):
            if not 0 <= getattr(self, name) <= 1:
                raise SproutError(f"--{name} must be between 0 and 1, not {getattr(self, name)}")
        if self.draws < 0 or self.drills < 0 or not self.draws + self.drills:
            raise SproutError("--draws and --drills cannot be negative, and one of them must be at least 1")
        if self.max_words < WORDS_PER_STORY:
            raise SproutError(f"--max_words must be at least {WORDS_PER_STORY}, not {self.max_words}")

    def for_other_data(self) -> "DataOptions":
        """Return the options for secondary data, such as a validation file: no holdout and no derived instructions."""
        other = DataOptions(validation_fraction=0, derive_instructions=False)
        other.sheet, other.encoding, other.quoting = self.sheet, self.encoding, self.quoting
        other.reader_version, other.from_other_file = self.reader_version, True
        return other

    def resume(self, recorded: Mapping[str, object]) -> Self:
        """Take a paused run's `recorded` value for each option that is still at its default."""
        for name in RECORDED_OPTIONS:
            if name in recorded and getattr(self, name) == getattr(DataOptions, name):
                setattr(self, name, recorded[name])
        return self

    @property
    def named_splits(self) -> dict[str, str]:
        names = {"train": self.dataset_train_split, "validation": self.dataset_test_split}
        return {split: name for split, name in names.items() if name}
