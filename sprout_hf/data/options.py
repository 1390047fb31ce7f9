"""How data is read: the options that `sprout prepare` and the recipes share."""

from dataclasses import dataclass, field
from typing import Any

from sprout_hf.errors import SproutError


def option(default: Any, help: str) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help})


@dataclass
class DataOptions:
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    validation: str | None = option(None, "A file or folder to validate on, in place of a share of the data.")
    validation_fraction: float = option(0.01, "The share held out where the data has no validation split.")
    exclude: str | None = option(None, "A file of stories or rows to leave out, such as another validation set.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    strict: bool = option(False, "Make the first dropped row an error.")
    keep_duplicates: bool = option(False, "Keep rows that repeat within a split.")
    derive_instructions: bool | None = option(
        None, "Make instructions for plain text. By default for stories, and not for a text column."
    )
    sentence_rate: float = option(0.5, "The share of derived instructions that ask for a sentence.")
    draws: int = option(1, "Derived instructions for each training story.")
    drills: int = option(0, "Short excerpts of each training story, with derived instructions of their own.")
    swap_rate: float = option(0.0, "The share of requested words that a training story trades for an unrelated one.")
    extra_fields_rate: float = option(0.0, "The share of derived instructions with a rough Summary and more Features.")

    def __post_init__(self) -> None:
        if not 0 <= self.validation_fraction < 1:
            raise SproutError(f"--validation_fraction must be at least 0 and below 1, not {self.validation_fraction}")
        for name in ("sentence_rate", "swap_rate", "extra_fields_rate"):
            if not 0 <= getattr(self, name) <= 1:
                raise SproutError(f"--{name} must be between 0 and 1, not {getattr(self, name)}")
        if self.draws < 0 or self.drills < 0 or not self.draws + self.drills:
            raise SproutError("--draws and --drills cannot be negative, and one of them must be at least 1")
