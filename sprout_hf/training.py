"""What a recipe is made of: arguments, a model, data, a trainer and a run."""

from sprout_hf.runs.examples import load_examples
from sprout_hf.runs.policy import load_policy, new_policy
from sprout_hf.runs.run import Run
from sprout_hf.trainers.configs import (
    ArchitectureArguments,
    DataArguments,
    DPOArguments,
    ModelArguments,
    ORPOArguments,
    PretrainArguments,
    SFTArguments,
)
from sprout_hf.trainers.trainers import SproutDPOTrainer, SproutORPOTrainer, SproutSFTTrainer

__all__ = [
    "ArchitectureArguments",
    "DPOArguments",
    "DataArguments",
    "ModelArguments",
    "ORPOArguments",
    "PretrainArguments",
    "Run",
    "SFTArguments",
    "SproutDPOTrainer",
    "SproutORPOTrainer",
    "SproutSFTTrainer",
    "load_examples",
    "load_policy",
    "new_policy",
]
