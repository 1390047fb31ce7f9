"""What a recipe is made of: arguments, a model, data, a trainer and a run."""

from sprout_hf.arguments import (
    DataArguments,
    DPOArguments,
    GRPOArguments,
    KTOArguments,
    ORPOArguments,
    PretrainArguments,
    SFTArguments,
)
from sprout_hf.runs.examples import load_examples
from sprout_hf.runs.policy import load_policy, new_policy
from sprout_hf.runs.run import Run
from sprout_hf.runs.settings import ArchitectureArguments, ModelArguments
from sprout_hf.trainers.dpo import SproutDPOTrainer
from sprout_hf.trainers.grpo import SproutGRPOTrainer
from sprout_hf.trainers.kto import SproutKTOTrainer
from sprout_hf.trainers.orpo import SproutORPOTrainer
from sprout_hf.trainers.sft import SproutSFTTrainer
from sprout_hf.trainers.speed import speed_up

__all__ = [
    "ArchitectureArguments",
    "DPOArguments",
    "DataArguments",
    "GRPOArguments",
    "KTOArguments",
    "ModelArguments",
    "ORPOArguments",
    "PretrainArguments",
    "Run",
    "SFTArguments",
    "SproutDPOTrainer",
    "SproutGRPOTrainer",
    "SproutKTOTrainer",
    "SproutORPOTrainer",
    "SproutSFTTrainer",
    "load_examples",
    "load_policy",
    "new_policy",
    "speed_up",
]
