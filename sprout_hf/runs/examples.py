"""The datasets of a run, with the account of how they were read."""

from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset, IterableDataset

from sprout_hf.storage import Json
from sprout_hf.tokenization.account import Counts, Drop
from sprout_hf.tokenization.rows import Row


@dataclass
class Examples:
    """A recipe's datasets, with an account of how they were read and what was dropped.

    A dataset may be edited, or replaced by another, before it goes to the trainer.
    """

    name: str
    read_as: str = "TRL reads it"
    train: Dataset | IterableDataset | None = None
    validation: Dataset | IterableDataset | None = None
    replay: Dataset | None = None
    counts: dict[str, Counts] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    drops: list[Drop] = field(default_factory=list)
    fraction_read: float = 1.0  # below 1 if only a sample of the data was read
    notes: list[str] = field(default_factory=list)
    given_task: Json = field(default_factory=dict)  # such as the user's `--columns` and `--schema`
    corrected_model: str | None = None  # the model whose predictions were corrected
    is_model_labelled: bool = False  # whether the held-out answers are a model's predictions
    refused_validation: list[Row] = field(default_factory=list)  # held-out rows that count only in the final score
    own_columns: dict[int, list[Row]] = field(default_factory=dict)  # of the held-out rows, by their prompt's hash
    excluded_prompts: set[int] = field(default_factory=set)  # the hashes of those in `--exclude`
    new_tokens: list[int] = field(default_factory=list)  # the ids that the model was given for these rows
    conflicts: list[Json] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # those that the rows were read from
    columns: str | None = None  # the value of `--columns`
    settings: Json = field(default_factory=dict)  # the data options that a run records, to resume with them
