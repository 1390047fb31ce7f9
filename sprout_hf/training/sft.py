"""The public settings of SFT and of pretraining: the trainer's own, with those for stories and for tasks."""

from dataclasses import dataclass, fields
from typing import ClassVar

from sprout_hf.stories.weights import WeightOptions
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.trainers import sft


@dataclass
class SFTArguments(WeightOptions, sft.SFTArguments, TaskTrainingOptions):
    """TRL's `SFTConfig` with the recipes' defaults and settings. Each field is a flag of `sprout sft`.

    Example:
        >>> args = SFTArguments(output_dir="runs/sft", learning_rate=1e-4)
    """


@dataclass
class PretrainArguments(sft.PretrainArguments, SFTArguments):
    """TRL's `SFTConfig` with the recipes' defaults and settings. Each field is a flag of `sprout pretrain`.

    Example:
        >>> args = PretrainArguments(output_dir="runs/pretrain", learning_rate=1e-4)
    """

    inapplicable: ClassVar[tuple[str, ...]] = (
        *sft.PretrainArguments.inapplicable,
        *(field.name for field in (*fields(WeightOptions), *fields(TaskTrainingOptions))),
    )
