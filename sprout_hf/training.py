"""What a recipe is made of: arguments, a model, data, a trainer and a run."""

from sprout_hf.runs.examples import load_examples
from sprout_hf.runs.policy import load_policy, new_policy
from sprout_hf.runs.run import Run
from sprout_hf.runs.settings import ArchitectureArguments, DataArguments, ModelArguments
from sprout_hf.trainers.dpo import DPOArguments, SproutDPOTrainer
from sprout_hf.trainers.grpo import GRPOArguments, SproutGRPOTrainer
from sprout_hf.trainers.kto import KTOArguments, SproutKTOTrainer
from sprout_hf.trainers.orpo import ORPOArguments, SproutORPOTrainer
from sprout_hf.trainers.sft import PretrainArguments, SFTArguments, SproutSFTTrainer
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
