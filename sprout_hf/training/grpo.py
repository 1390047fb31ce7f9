"""The public settings of GRPO: the trainer's own, with the reward for stories and the readers' names for an answer."""

from dataclasses import dataclass
from typing import ClassVar

from sprout_hf.data.formats import ANSWERS
from sprout_hf.stories.rewards import StoryRewardOptions
from sprout_hf.trainers import grpo


@dataclass
class GRPOArguments(StoryRewardOptions, grpo.GRPOArguments):
    """TRL's `GRPOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout grpo`.

    Example:
        >>> args = GRPOArguments(output_dir="runs/grpo", learning_rate=1e-4)
    """

    answer_columns: ClassVar[tuple[str, ...]] = ANSWERS
