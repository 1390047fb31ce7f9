"""What a recipe is made of: arguments, a model, data, a trainer and a run."""

from sprout_hf.training.arguments import (
    ArchitectureArguments,
    DataArguments,
    DPOArguments,
    ModelArguments,
    ORPOArguments,
    PretrainArguments,
    SFTArguments,
)
from sprout_hf.training.examples import load_examples
from sprout_hf.training.policy import load_policy, new_policy
from sprout_hf.training.run import Run
from sprout_hf.training.trainers import SproutDPOTrainer, SproutORPOTrainer, SproutSFTTrainer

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
