"""What the recipes do, as one call, for the commands that chain them."""

from typing import Any

from sprout_hf.runs.examples import Examples, load_examples
from sprout_hf.runs.policy import load_policy, new_policy
from sprout_hf.runs.run import Run
from sprout_hf.trainers.configs import ArchitectureArguments, DataArguments
from sprout_hf.trainers.trainers import TRAINERS


def build_trainer(model_args: Any, data_args: DataArguments, args: Any, **reading: Any) -> tuple[Any, Examples]:
    """`reading` goes to `load_examples`."""
    new = isinstance(model_args, ArchitectureArguments)
    model, tokenizer = (
        new_policy(model_args, data_args, args, reading.get("limit")) if new else load_policy(model_args, args)
    )
    examples = load_examples(data_args, args, model, tokenizer, **reading)
    datasets = (examples.train, examples.validation, examples.replay)
    return TRAINERS[args.method](model, args, *datasets, processing_class=tokenizer), examples


def train_stage(model_args: Any, data_args: DataArguments, args: Any) -> dict[str, Any] | None:
    """The final figures, or None if the run paused."""
    with Run(args, model_args) as run:
        return run.train(*build_trainer(model_args, data_args, args))
