"""The settings that a recipe's data decides. `load_examples` changes none but through these functions."""

from dataclasses import fields
from typing import cast

from datasets import Dataset
from transformers import SchedulerType

from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.runs.examples import Examples
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.tasks.training.small_files import is_small_task, small_task_defaults
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.tokens import DatasetTokenizer
from sprout_hf.training.data_arguments import DataArguments

_TRLS_MAX_LENGTH = 1024
_SAMPLE_COMPLETION = 128  # tokens; fewer than sprout-nano takes, so that it has something to learn


def resolve_preparation(args: RecipeConfig, data_args: DataArguments, row_limit: int) -> None:
    """Leave a stream for TRL to prepare, and give TRL a `max_length` that the model can take."""
    if data_args.dataset_streaming or data_args.streaming:
        args.dataset_preparation = "trl"
        if args.max_steps < 0 or args.token_weigher:
            raise SproutError("a streamed dataset needs --max_steps, and takes no token weights")
    if args.dataset_preparation == "trl":
        asked = [field.name for field in fields(TaskTrainingOptions) if getattr(args, field.name, None) is True]
        if asked:
            raise SproutError(f"--{asked[0]} true cannot be used, since TRL prepares these rows; leave it out")
        args.max_length = args.max_length or min(row_limit, _TRLS_MAX_LENGTH)


def resolve_defaults(examples: Examples, tokenizing: DatasetTokenizer, model: CausalLM, is_sample: bool) -> None:
    """Fit the settings that the user left alone to the rows, and say so in the notes. A resume keeps its own."""
    args = tokenizing.args
    if is_sample and args.method == "grpo" and args.is_unset("max_completion_length") and not args.recorded:
        vars(args)["max_completion_length"] = _SAMPLE_COMPLETION
        examples.notes.append(f"the sample's task is to finish within {_SAMPLE_COMPLETION} tokens")
    if examples.fraction_read < 1 or not is_small_task(args, examples.counts["train"]):
        return
    train = cast(Dataset, examples.train)
    defaults = small_task_defaults(args, train, tokenizing(train), model, are_tags="tags" in examples.given_task)
    for name, value in defaults.items():
        setattr(args, name, value)
    if "lr_scheduler_type" in defaults:
        args.lr_scheduler_type, args.lr_scheduler_kwargs = SchedulerType(args.lr_scheduler_type), {}
    if defaults:
        flags = " ".join(f"--{name} {str(value).removesuffix('.0')}" for name, value in defaults.items())
        examples.notes.append(f"for few rows with short answers, the defaults are {flags}")
