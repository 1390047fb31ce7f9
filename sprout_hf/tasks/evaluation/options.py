"""The settings of an evaluation, and how they open its data."""

import logging
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.data.settings import FileOptions
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.tasks.definition.columns import can_open, choose_columns
from sprout_hf.tasks.definition.stated import TagOptions, TaskDataOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import AnswerOptions
from sprout_hf.tasks.runs.trained_rows import VALIDATION_FILE
from sprout_hf.tokenization.rows import Purpose
from sprout_hf.trainers.rewards import RewardOptions
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option

logger = logging.getLogger(__name__)


@dataclass
class SuiteOptions(FileOptions, TagOptions, AnswerOptions, RewardOptions):
    prompts: NameOrData | None = option(
        None, "The data: its validation split if it has one, and else all. By default a run's held-out rows."
    )
    stories: NameOrData | None = option(None, "Plain text for the base loss. For stories, by default the data's own.")
    num_prompts: int | None = option(None, "Draw this many rows. By default all, but 200 of stories and long answers.")
    baseline_data: NameOrData | None = option(
        None, "Training rows to fit a baseline to. By default the last run's own."
    )
    skip_trained: bool = option(False, "Leave out the rows that any of the models was trained on.")
    by: str | None = option(None, "Also score the rows of each value of this column, such as a language.")
    half: Literal["first", "second"] | None = option(
        None, "Use the first or the second half of the data: one to choose on, and one to report on."
    )
    judge: str | None = option(None, "A model whose loss on the answers measures their fluency.")
    seed: int = option(0, "The seed of the samples, and of derived prompts.")
    columns: str | None = option(None, "Which columns to read, as in prompt=A,completion=B. By default as in training.")
    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    dataset_test_split: str | None = option(None, "The split to evaluate on.")
    metric: list[str] | None = field(
        default=None,
        metadata={"help": "Metrics of the `evaluate` library, by name or path. Their code is run.", "action": "extend"},
    )

    def reading(self) -> TaskDataOptions:
        return TaskDataOptions(validation_fraction=0)

    @property
    def held_out_by(self) -> Path | None:
        """The folder of the run whose held-out rows are the prompts, if they are."""
        path = Path(str(self.prompts))
        return path.parent if path.name == VALIDATION_FILE and path.with_name(RUN_FILE).exists() else None

    def take_columns(self, task: Task, answers: Literal["needed", "optional"] = "needed") -> None:
        """Without `--columns`, read those that the task was trained on, if the prompts have them."""

        def open_file(columns: str) -> OpenData:
            return replace(self, columns=columns).open_prompts(self.prompts or "", keep_duplicates=True)

        def fits(columns: str) -> bool:
            if not self.prompts or self.held_out_by:  # held-out rows have TRL's columns
                return False
            return can_open(open_file, columns)

        chosen = choose_columns(self.columns, task.columns, fits, answers)
        self.columns = chosen.option
        if chosen.as_in_training:
            logger.info("Reading %s with --columns %s, as in training.", self.prompts, shlex.quote(str(self.columns)))

    def open_prompts(self, name: NameOrData, keep_duplicates: bool, split: str = "validation") -> OpenData:
        names = ("columns", "dataset_config", "dataset_test_split", "sheet", "encoding", "quoting")
        shared = {key: getattr(self, key) for key in (*names, "system", "tools", "schema")}
        options = replace(self.reading(), keep_duplicates=keep_duplicates, **shared)
        purpose: Purpose = "references" if split == "validation" else "prompts"
        return open_data([name], "rewards" if self.named_rewards else purpose, options, splits=[split])
