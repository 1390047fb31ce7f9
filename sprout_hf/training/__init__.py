"""Training from Python: the building blocks of the recipes, `finetune`, which runs one as an iterator, and `fit`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from sprout_hf.training.methods import METHODS

if TYPE_CHECKING:  # `__getattr__` imports these on first use, so that `sprout --help` can read the table of methods
    from sprout_hf.runs.models import ArchitectureArguments, ModelArguments, load_policy
    from sprout_hf.trainers.dpo import SproutDPOTrainer
    from sprout_hf.trainers.grpo import SproutGRPOTrainer
    from sprout_hf.trainers.kto import KTOArguments, SproutKTOTrainer
    from sprout_hf.trainers.orpo import ORPOArguments, SproutORPOTrainer
    from sprout_hf.trainers.patching import speed_up
    from sprout_hf.trainers.sft import SproutSFTTrainer
    from sprout_hf.training.assembly import Run
    from sprout_hf.training.data import load_examples
    from sprout_hf.training.data_arguments import DataArguments
    from sprout_hf.training.dpo import DPOArguments
    from sprout_hf.training.finetuning import FineTuning, finetune, fit
    from sprout_hf.training.grpo import GRPOArguments
    from sprout_hf.training.pretraining import new_policy
    from sprout_hf.training.sft import PretrainArguments, SFTArguments

__all__ = [
    "ArchitectureArguments",
    "DPOArguments",
    "DataArguments",
    "FineTuning",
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
    "finetune",
    "fit",
    "load_examples",
    "load_policy",
    "new_policy",
    "speed_up",
]

# Where each name is, besides the configs and trainers that the table of methods has.
_LOCATIONS = (
    "runs.models:ArchitectureArguments",
    "runs.models:ModelArguments",
    "runs.models:load_policy",
    "training.assembly:Run",
    "trainers.patching:speed_up",
    "training.data_arguments:DataArguments",
    "training.data:load_examples",
    "training.finetuning:FineTuning",
    "training.finetuning:finetune",
    "training.finetuning:fit",
    "training.pretraining:new_policy",
)


def __getattr__(name: str) -> object:
    of_methods = [location for method in METHODS.values() for location in (method.config, method.trainer)]
    for location in (*_LOCATIONS, *of_methods):
        if location.endswith(f":{name}"):
            return resolve_name(f"sprout_hf.{location}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
