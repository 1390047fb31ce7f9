"""`DataOptions`: the options for reading any data, and those for deriving instructions from stories."""

from dataclasses import dataclass
from typing import Self

from sprout_hf.api.keywords import check_fields
from sprout_hf.errors import SproutError
from sprout_hf.stories.derivation import WORDS_PER_STORY, Deriver
from sprout_hf.stories.reading import Stories
from sprout_hf.tasks.definition.stated import TaskDataOptions
from sprout_hf.utils.options import option


@dataclass
class DataOptions(TaskDataOptions):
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

    derive_instructions: bool | None = option(
        None, "Make instructions for plain text. By default for a file of stories, and not for a text column."
    )
    sentence_rate: float = option(0.5, "The share of derived instructions that ask for a sentence.")
    draws: int = option(1, "Derived instructions for each training story.")
    drills: int = option(0, "Short excerpts of each training story, with derived instructions of their own.")
    swap_rate: float = option(0.0, "The share of requested words that a training story trades for an unrelated one.")
    extra_fields_rate: float = option(0.0, "The share of derived instructions with a rough Summary and more Features.")
    max_words: int = option(WORDS_PER_STORY, "A training instruction asks for three words, or for up to this many.")

    def __post_init__(self) -> None:
        check_fields(self, DataOptions)
        super().__post_init__()
        for name in ("sentence_rate", "swap_rate", "extra_fields_rate"):
            if not 0 <= getattr(self, name) <= 1:
                raise SproutError(f"--{name} must be between 0 and 1, not {getattr(self, name)}")
        if self.draws < 0 or self.drills < 0 or not self.draws + self.drills:
            raise SproutError("--draws and --drills cannot be negative, and one of them must be at least 1")
        if self.max_words < WORDS_PER_STORY:
            raise SproutError(f"--max_words must be at least {WORDS_PER_STORY}, not {self.max_words}")

    def plain_texts(self) -> Stories:
        deriver = Deriver(
            sentence_rate=self.sentence_rate,
            draws=self.draws,
            drills=self.drills,
            swap_rate=self.swap_rate,
            extra_fields_rate=self.extra_fields_rate,
            max_words=self.max_words,
        )
        return Stories(self.derive_instructions, deriver)

    def for_other_data(self) -> Self:
        other = super().for_other_data()
        other.derive_instructions = False
        return other
