"""What the recipes do, as one call, for the commands that chain them."""

from collections.abc import Collection

from sprout_hf.data.records import Row
from sprout_hf.guest import own_python_randomness
from sprout_hf.runs.examples import Examples, load_examples
from sprout_hf.runs.policy import load_policy, new_policy
from sprout_hf.runs.run import Run
from sprout_hf.runs.settings import ArchitectureArguments, DataArguments, ModelArguments, ModelSettings
from sprout_hf.storage import Json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.dpo import DPOArguments, SproutDPOTrainer
from sprout_hf.trainers.grpo import GRPOArguments, SproutGRPOTrainer
from sprout_hf.trainers.kto import KTOArguments, SproutKTOTrainer
from sprout_hf.trainers.orpo import ORPOArguments, SproutORPOTrainer
from sprout_hf.trainers.sft import PretrainArguments, SFTArguments, SproutSFTTrainer

RECIPES: dict[str, tuple[type, ...]] = {
    "sft": (ModelArguments, DataArguments, SFTArguments),
    "dpo": (ModelArguments, DataArguments, DPOArguments),
    "orpo": (ModelArguments, DataArguments, ORPOArguments),
    "kto": (ModelArguments, DataArguments, KTOArguments),
    "grpo": (ModelArguments, DataArguments, GRPOArguments),
    "pretrain": (ArchitectureArguments, DataArguments, PretrainArguments),
}
_TRAINERS: dict[str, type[SproutTrainer]] = {
    "pretrain": SproutSFTTrainer,
    "sft": SproutSFTTrainer,
    "dpo": SproutDPOTrainer,
    "orpo": SproutORPOTrainer,
    "kto": SproutKTOTrainer,
    "grpo": SproutGRPOTrainer,
}


def build_trainer(
    model_args: ModelSettings,
    data_args: DataArguments,
    args: RecipeConfig,
    rows: Collection[Row] | None = None,
    limit: int | None = None,
) -> tuple[SproutTrainer, Examples]:
    model, tokenizer = (
        new_policy(model_args, data_args, args, limit)
        if isinstance(model_args, ArchitectureArguments)
        else load_policy(model_args, args)
    )
    examples = load_examples(data_args, args, model, tokenizer, rows=rows, limit=limit)
    datasets = {"train_dataset": examples.train, "eval_dataset": examples.validation, "replay_dataset": examples.replay}
    with own_python_randomness():
        return _TRAINERS[args.method](model=model, args=args, processing_class=tokenizer, **datasets), examples


def train_stage(model_args: ModelSettings, data_args: DataArguments, args: RecipeConfig) -> Json | None:
    """The final metrics, or None if the run paused."""
    with Run(args, model_args) as run:
        return run.train(*build_trainer(model_args, data_args, args))
