"""The public settings of DPO: the trainer's own, with the token weights for stories."""

from dataclasses import dataclass

from sprout_hf.stories.weights import WeightOptions
from sprout_hf.trainers import dpo


@dataclass
class DPOArguments(WeightOptions, dpo.DPOArguments):
    """TRL's `DPOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout dpo`.

    Example:
        >>> args = DPOArguments(output_dir="runs/dpo", learning_rate=1e-4)
    """
