"""Put a model, its data, a trainer and a run together, as the recipes do."""

from collections.abc import Collection

from sprout_hf.runs.callback import RunCallback
from sprout_hf.runs.completions import CompletionsCallback
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.models import ArchitectureArguments, ModelSettings, load_policy
from sprout_hf.runs.run import Run as CoreRun
from sprout_hf.storage import Json
from sprout_hf.stories.instructions import asks_for_a_story
from sprout_hf.tasks.runs.callback import TaskCallback
from sprout_hf.tasks.runs.cards import TaskCard
from sprout_hf.tasks.training.callback import TaskTrainingCallback
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.tokenization.rows import Row
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.training.data import load_examples
from sprout_hf.training.data_arguments import DataArguments
from sprout_hf.training.methods import method_classes
from sprout_hf.training.pretraining import new_policy
from sprout_hf.utils.isolation import fork_python_rng


class Run(CoreRun):
    """Holds `args.output_dir` for the length of a `with` block, and trains in it with checkpoints and a record.

    Nothing is left in the folder if the set-up fails. On a resume, the settings that the user left alone take their
    recorded values as the block is entered. The model is saved with the task that its rows show.

    Args:
        args: A recipe's config, such as `SFTArguments`.
        model_args: `ModelArguments`, or for pretraining `ArchitectureArguments`.

    Example:
        >>> with Run(args, model_args) as run:
        ...     results = run.train(trainer, examples)
    """

    def __init__(self, args: RecipeConfig, model_args: ModelSettings) -> None:
        callbacks: list[RunCallback] = [TaskCallback(asks_for_a_story), TaskTrainingCallback()]
        if isinstance(args, TaskTrainingOptions):
            args.is_in_run = True
        if isinstance(args, RecipeConfig) and args.method == "grpo":
            callbacks.append(CompletionsCallback())
        super().__init__(args, model_args, callbacks, TaskCard)


def build_trainer(
    model_args: ModelSettings,
    data_args: DataArguments,
    args: RecipeConfig,
    rows: Collection[Row] | None = None,
    limit: int | None = None,
) -> tuple[SproutTrainer, Examples]:
    """Load the model and data, and build the method's trainer. `rows` and `limit` go to `load_examples`."""
    model, tokenizer = (
        new_policy(model_args, data_args, args, limit)
        if isinstance(model_args, ArchitectureArguments)
        else load_policy(model_args, args)
    )
    examples = load_examples(data_args, args, model, tokenizer, rows=rows, limit=limit)
    datasets = {"train_dataset": examples.train, "eval_dataset": examples.validation, "replay_dataset": examples.replay}
    with fork_python_rng():
        return method_classes(args.method)[1](model=model, args=args, processing_class=tokenizer, **datasets), examples


def run_recipe(model_args: ModelSettings, data_args: DataArguments, args: RecipeConfig) -> Json | None:
    """Run a whole recipe, and return its final metrics, or None if the run paused."""
    with Run(args, model_args) as run:
        return run.train(*build_trainer(model_args, data_args, args))
