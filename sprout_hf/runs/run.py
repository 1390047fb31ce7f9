"""`Run` takes a trainer from an empty or paused output folder to a saved model, with checkpoints and exact resumes."""

import logging
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Self, TypeVar

from accelerate.utils import broadcast_object_list
from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, TrainerState

from sprout_hf.assets import NANO_NAMES, NEWEST_NANO, lasting_name, nano_version
from sprout_hf.data.holdout import CONFLICTS_FILE
from sprout_hf.data.records import Row
from sprout_hf.data.sources import DROPPED_FILE
from sprout_hf.data.task import Task
from sprout_hf.engine.workers import close_workers
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory
from sprout_hf.interop.cards import model_card
from sprout_hf.interop.hub import require_public_base
from sprout_hf.isolation import fork_python_rng, overriding
from sprout_hf.loading.models import weights_hash, without_peft
from sprout_hf.loading.tasks import RUN_FILE
from sprout_hf.runs import checkpoints
from sprout_hf.runs.callbacks import (
    Console,
    FiniteGuard,
    MetricsFile,
    Saver,
    StepAbandoned,
    Stopper,
    log_run_summary,
    memory_advice,
)
from sprout_hf.runs.checkpoints import Uploader, claimed
from sprout_hf.runs.data import DataArguments, Examples, load_examples
from sprout_hf.runs.held_out import chat_rows, evaluation_command, save_evaluation_rows, score_held_out
from sprout_hf.runs.models import ArchitectureArguments, ModelArguments, ModelSettings, load_policy, new_policy
from sprout_hf.runs.record import STATE_FILE, Start, describe_run, final_results
from sprout_hf.runs.trained_rows import TrainedRows
from sprout_hf.scoring.verdicts import describe_held_out
from sprout_hf.storage import Json, read_json, write_json, write_jsonl, write_text
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Each method's module in `trainers`, its config and its trainer. A run imports only its own.
METHODS = {
    "sft": ("sft", "SFTArguments", "SproutSFTTrainer"),
    "dpo": ("dpo", "DPOArguments", "SproutDPOTrainer"),
    "orpo": ("orpo", "ORPOArguments", "SproutORPOTrainer"),
    "kto": ("kto", "KTOArguments", "SproutKTOTrainer"),
    "grpo": ("grpo", "GRPOArguments", "SproutGRPOTrainer"),
    "pretrain": ("sft", "PretrainArguments", "SproutSFTTrainer"),
}


def method_classes(method: str) -> list[type]:
    """Return the classes of a method's config and trainer."""
    module, *names = METHODS[method]
    return [resolve_name(f"sprout_hf.trainers.{module}:{name}") for name in names]


def recipe_settings(method: str) -> tuple[type, ...]:
    """Return the dataclasses that hold a recipe's flags."""
    return ArchitectureArguments if method == "pretrain" else ModelArguments, DataArguments, method_classes(method)[0]


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Run:
    """Holds `args.output_dir` for the length of a `with` block, and trains in it with checkpoints and a record.

    Nothing is left in the folder if the set-up fails. On a resume, the settings that the user left alone take their
    recorded values as the block is entered.

    Args:
        args: A recipe's config, such as `SFTArguments`.
        model_args: `ModelArguments`, or for pretraining `ArchitectureArguments`.

    Example:
        >>> with Run(args, model_args) as run:
        ...     results = run.train(trainer, examples)
    """

    def __init__(self, args: RecipeConfig, model_args: ModelSettings) -> None:
        if not isinstance(args, RecipeConfig):
            raise SproutError("a Run needs a recipe's config, such as SFTArguments; with TRL's, call trainer.train()")
        self.args, self.model_args, self.folder = args, model_args, args.folder
        self.writes: bool = args.process_index == 0
        self.record: Json = {}
        self._base: str | None = getattr(model_args, "model_name_or_path", None)
        self._start = Start(args)
        self._uploader = Uploader(args) if args.push_to_hub and self.writes else None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            if record := self._on_main_process(self._claim):
                with as_sprout_error(f"{self.folder / RUN_FILE} is not a run's record"):
                    self._take_settings(record)
        except BaseException:
            self._cleanup.__exit__(*sys.exc_info())
            raise
        # The run uploads and handles SIGTERM in `Trainer`'s place, so that its checkpoints have a manifest.
        self._cleanup.enter_context(overriding(self.args, push_to_hub=False, enable_jit_checkpoint=False))
        self._base = self._base and lasting_name(self._base)
        return self

    def _take_settings(self, record: Json) -> None:
        """Apply a paused run's recorded settings, so that a default which has changed since does not affect it."""
        self.args.began = record["began"]
        if record["method"] == self.args.method:
            self.args.take_recorded(record["settings"])
            self.model_args.take_recorded(record["settings"])
        is_newest_nano = self._base and nano_version(self._base) == NEWEST_NANO
        if isinstance(self.model_args, ModelArguments) and is_newest_nano and record["base_model"] in NANO_NAMES:
            self._base = self.model_args.model_name_or_path = record["base_model"]

    def __exit__(self, *error: object) -> None:
        if self._uploader:
            self._uploader.finish()
        close_workers()
        self._cleanup.close()

    def train(
        self, trainer: SproutTrainer, examples: Examples, cancelled: Callable[[], bool] | None = None
    ) -> Json | None:
        """Train, and return the final metrics, or None if the run paused.

        Args:
            trainer: One of the package's trainers, built with the run's `args`.
            examples: The result of `load_examples`.
            cancelled: A function that is polled during training. Once it returns True, the run saves and pauses.
        """
        if not isinstance(getattr(trainer, "settings", None), RecipeConfig):
            raise SproutError("a Run trains the package's own trainers, built with the run's args")
        self.trainer, trainer.has_run = trainer, True
        if self._uploader and isinstance(trainer.model, PeftModel) and not self.args.hub_base_model:
            require_public_base(str(without_peft(trainer.model).name_or_path), "pass --hub_base_model HUB_ID")
        trainer.check_optimizer()
        untrained = weights_hash(trainer.model, only_trainable=True)
        checkpoint = self._on_main_process(lambda: self._begin(examples))
        self.record = read_json(self.folder / RUN_FILE)
        if self.record["results"]:
            logger.info("%s is already finished.", self.folder)
            if self._uploader:
                self._uploader.send_model(self.folder)
            return self.record["results"]

        saver = Saver(trainer, self.record, self._uploader)
        per_epoch, total = trainer.planned_steps()
        stopper = Stopper(saver, cancelled)
        with stopper.catching_signals():
            if checkpoint and (state := TrainerState.load_from_json(str(checkpoint / STATE_FILE))).global_step >= total:
                self._load_last_step(checkpoint, state)
            else:
                self._run_steps(checkpoint, saver, stopper)
            if not stopper.paused:
                if weights_hash(trainer.model, only_trainable=True) == untrained:
                    tied = not any(line.get("grad_norm") for line in trainer.state.log_history)
                    cause = "every group tied" if tied and self.args.method == "grpo" else "raise --learning_rate"
                    raise SproutError(f"the run has changed no weight, so no model is saved; {cause}")
                self.record["results"] = final_results(trainer.state.log_history, per_epoch)
                saver.save_final_model(
                    lambda folder: save_evaluation_rows(folder, examples, self.args, self._task, self._base)
                )
        if not stopper.paused:
            return self._finish(examples)
        step = max(trainer.state.global_step, state.global_step if checkpoint else 0)
        logger.info("Paused at step %d of %d; continue with --resume --output_dir %s", step, total, self.folder)
        if self._uploader:
            self._uploader.require_checkpoints_sent()
        if stopper.signal:
            raise Interrupted(stopper.signal)
        return None

    @property
    def _task(self) -> Task:
        return Task.from_json(self.record["task"] or {})

    def _claim(self) -> Json | None:
        """Lock the folder, and return the record of the run that this one continues, if there is one."""
        self._cleanup.enter_context(claimed(self.folder, self._start.resumes))
        if self._uploader:
            self._uploader.open(self.folder, fetch=self._start.resumes and not self._start.saved_record())
            saved = self._start.saved_record()
            self._uploader.require_no_other_run(saved[0]["id"] if saved else None)
        return self._start.continued_record()

    def _on_main_process(self, action: Callable[[], Result]) -> Result:
        """Run `action` on the main process only, and broadcast its result or its `SproutError` to every rank."""
        if self.args.world_size == 1:
            return action()
        outcome: list = [None]
        if self.writes:
            try:
                outcome = [action()]
            except SproutError as error:
                outcome = [error]
        if isinstance(result := broadcast_object_list(outcome)[0], SproutError):
            raise result
        return result

    def _begin(self, examples: Examples) -> Path | None:
        """Write or check the record, and return the checkpoint to continue from."""
        record = describe_run(self.trainer, self._base, self.model_args, examples)
        record, checkpoint = self._start.check(record)
        log_run_summary(self.trainer, record["base_model"] or "a new Sprout model", examples)
        if self._uploader:
            self._uploader.begin(record)
        if not record["results"]:
            self._start.prepare(record, checkpoint)
            trained = examples.trained_before.with_rows(chat_rows(examples.train))
            if record.get("rows_changed"):
                trained = trained.with_unknown_rows()
            trained.save(self.folder)
        lists = {DROPPED_FILE: [drop.as_dict() for drop in examples.drops], CONFLICTS_FILE: examples.conflicts}
        for name, rows in lists.items():
            if rows and not (self.folder / name).exists():
                write_jsonl(self.folder / name, rows)
        return checkpoint

    def _run_steps(self, checkpoint: Path | None, saver: Saver, stopper: Stopper) -> None:
        trainer, console = self.trainer, Console()
        for printer in list(filter(_is_progress_callback, trainer.callback_handler.callbacks)):
            trainer.remove_callback(printer)
        callbacks = [FiniteGuard(trainer), saver, stopper]
        if self.writes:
            callbacks += [MetricsFile(self.folder), console]
            if self.args.method == "grpo":
                callbacks.append(resolve_name("sprout_hf.runs.completions:Completions")(trainer, self.folder))
        for callback in callbacks:
            trainer.add_callback(callback)
        if checkpoint and (checkpoint / checkpoints.MANIFEST).exists():
            trainer.schedule.unlogged_steps = read_json(checkpoint / checkpoints.MANIFEST)["unlogged_steps"]
        trainer.args.eval_on_start &= not checkpoint
        trainer.patch.before_micro_batch = stopper.check
        with self._wandb_run(), if_out_of_memory(memory_advice(trainer)), saver.managing_checkpoints():
            try:
                trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
                if trainer.schedule.unlogged_steps and not stopper.paused:  # a callback ended the run early
                    trainer.log({"loss": 0.0})
            except StepAbandoned:
                trainer.model.zero_grad()
                saver.save_now()
            finally:
                console.close()
                trainer.patch.before_micro_batch = lambda: None

    def _load_last_step(self, checkpoint: Path, state: TrainerState) -> None:
        """Load a run that lacks only its final save. `Trainer.train` would take one step too many."""
        saved = checkpoints.list_checkpoints(self.folder)
        best = checkpoints.best_of(saved, state) if self.args.load_best_model_at_end else None
        self.trainer.state = state
        self.trainer._load_from_checkpoint(str(best or checkpoint))
        self._on_main_process(lambda: MetricsFile(self.folder).rewrite(state))

    @contextmanager
    def _wandb_run(self) -> Iterator[None]:
        """Give W&B the run's id, so that every resume continues the same W&B run."""
        if "wandb" not in (self.args.report_to or ()):
            yield
            return
        settings = {"WANDB_RUN_ID": self.record["id"], "WANDB_RESUME": "allow", "WANDB_DIR": str(self.folder)}
        added = {name: value for name, value in settings.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            sys.modules["wandb"].finish()
            sys.modules["wandb"].teardown()  # or the next run of this process would keep these settings
            for name in added:
                del os.environ[name]

    def _score(self, examples: Examples) -> None:
        """Score an SFT run on its held-out rows. The model is already saved, so that an interrupt here keeps it."""
        trainer, task = self.trainer, self._task
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        # Stories have scores of their own, which take minutes.
        if self.args.method != "sft" or self.args.eval_strategy == "no" or task.request or is_sharded:
            return
        try:
            held_out = score_held_out(trainer, examples, task, self._base)
        except SproutError as error:
            logger.warning("Note: the held-out rows are not scored: %s", error)
            return
        if held_out:
            held_out["may_be_trained"] = not TrainedRows.of(str(self.folder)).is_complete
            self.record["results"]["held_out"] = held_out
            write_text(self.folder / "README.md", model_card(self.record))
            write_json(self.folder / RUN_FILE, self.record)
            logger.info("%-9s %s", "score", describe_held_out(held_out))

    def _finish(self, examples: Examples) -> Json:
        """Score and upload the saved model, log a summary, and return the results."""
        state, results = self.trainer.state, self.record["results"]
        summary = (
            f"{results['steps']:,} steps, {results['seconds']:,.0f} s, {results['tokens_per_second']:,.0f} tokens/s"
        )
        if "best_step" in results:
            name = "reward" if "eval_reward" in results["first_validation"] else "loss"
            first, last = (results[f"{end}_validation"].get(f"eval_{name}", math.nan) for end in ("first", "last"))
            summary += f", validation {name} {first:.4f} -> {last:.4f}"
        logger.info("%-9s %s", "finished", summary)
        best, note = checkpoints.best_of(checkpoints.list_checkpoints(self.folder), state), ""
        if best and checkpoints.step_of(best) != results["steps"]:
            note = f" (from {best})" if self.args.load_best_model_at_end else f" (validation was best at {best})"
        logger.info("%-9s %s%s", "saved", self.folder, note)
        if self.writes:
            self._score(examples)
        if self.writes and (command := evaluation_command(self.folder, self._base, self.args, examples)):
            logger.info("%-9s %s", "next", command)
        if (stops := self.record.get("stop_tokens")) and self.args.base_eos_token_id is None:
            logger.warning(
                "Note: Transformers gives an adapter its base's stop tokens; "
                "pass eos_token_id=%s to `generate`, or merge it with `sprout export`.",
                stops,
            )
        if self._uploader:
            self._uploader.send_model(self.folder)
        return results


def _is_progress_callback(callback: object) -> bool:
    return (
        isinstance(callback, PrinterCallback | ProgressCallback)
        or type(callback).__name__ == "NotebookProgressCallback"
    )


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
