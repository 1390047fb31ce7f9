"""`Run` takes a trainer from an empty or paused output folder to a saved model, with checkpoints and exact resumes."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from accelerate.utils import broadcast_object_list
from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, TrainerState

from sprout_hf.assets import NANO_NAMES, NEWEST_NANO, lasting_name, nano_version
from sprout_hf.data.conflicts import CONFLICTS_FILE
from sprout_hf.data.locations import DROPPED_FILE
from sprout_hf.engine.workers import close_workers
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory
from sprout_hf.hub.cards import RunCard
from sprout_hf.hub.uploads import require_public_base
from sprout_hf.loading.inspection import without_peft
from sprout_hf.loading.models import weights_hash
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs import checkpoints
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.runs.console import Console, log_outcome, log_run_summary, memory_advice
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.finite import FiniteGuard
from sprout_hf.runs.folder import claimed
from sprout_hf.runs.metrics import MetricsFile, final_results
from sprout_hf.runs.models import ModelArguments, ModelSettings
from sprout_hf.runs.record import describe_run
from sprout_hf.runs.saving import Saver
from sprout_hf.runs.start import STATE_FILE, Start
from sprout_hf.runs.stopping import StepAbandoned, Stopper
from sprout_hf.runs.uploader import Uploader
from sprout_hf.storage import Json, read_json, write_jsonl
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.utils.isolation import overriding

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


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
        callbacks: They add to the run's record, its saved files and its summary.
        card_class: It writes the model card.
    """

    def __init__(
        self,
        args: RecipeConfig,
        model_args: ModelSettings,
        callbacks: Sequence[RunCallback] = (),
        card_class: type[RunCard] = RunCard,
    ) -> None:
        if not isinstance(args, RecipeConfig):
            raise SproutError("a Run needs a recipe's config, such as SFTArguments; with TRL's, call trainer.train()")
        self.args, self.model_args, self.folder = args, model_args, args.folder
        self.is_main_process: bool = args.process_index == 0
        self.record: Json = {}
        self._base: str | None = getattr(model_args, "model_name_or_path", None)
        self._start = Start(args)
        self._callbacks, self._card_class = callbacks, card_class
        self._checkpoints_to_keep: int | None = None
        self._uploader = Uploader(args, card_class) if args.push_to_hub and self.is_main_process else None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            record = self._on_main_process(self._claim)
            if record:
                with as_sprout_error(f"{self.folder / RUN_FILE} is not a run's record"):
                    self._take_settings(record)
        except BaseException:
            self._cleanup.__exit__(*sys.exc_info())
            raise
        # The run uploads, handles SIGTERM and rotates checkpoints in `Trainer`'s place, so that each checkpoint gets
        # its manifest first. The limit on checkpoints is turned off in `train`, and comes back here with the rest.
        limit = self.args.save_total_limit
        self._cleanup.enter_context(
            overriding(self.args, push_to_hub=False, enable_jit_checkpoint=False, save_total_limit=limit)
        )
        self._base = self._base and lasting_name(self._base)
        return self

    def _take_settings(self, record: Json) -> None:
        """Apply a paused run's recorded settings, so that a default which has changed since does not affect it."""
        self.args.began = record["began"]
        if record["method"] == self.args.method:
            self.args.take_recorded(record["settings"])
            self.model_args.take_recorded(record["settings"])
        # A run on `sprout-nano` goes on with the version that it began with.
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
        self.trainer, trainer.is_in_run = trainer, True
        if self._uploader and isinstance(trainer.model, PeftModel) and not self.args.hub_base_model:
            require_public_base(str(without_peft(trainer.model).name_or_path), "pass --hub_base_model HUB_ID")
        trainer.check_optimizer()
        untrained = weights_hash(trainer.model, only_trainable=True)
        context = RunContext(self.args, trainer, examples, self._base)
        for callback in self._callbacks:
            callback.prepare_trainer(context)
        checkpoint = self._on_main_process(lambda: self._begin(context))
        self.record = read_json(self.folder / RUN_FILE)
        if self.record["results"]:
            logger.info("%s is already finished.", self.folder)
            if self._uploader:
                self._uploader.send_model(self.folder)
            return self.record["results"]

        self._checkpoints_to_keep = trainer.args.save_total_limit or self._checkpoints_to_keep
        trainer.args.save_total_limit = None
        saver = Saver(context, self.record, self._callbacks, self._uploader, self._checkpoints_to_keep)
        per_epoch, total = trainer.planned_steps()
        stopper = Stopper(saver, cancelled)
        with stopper.catching_signals():
            resumed = TrainerState.load_from_json(str(checkpoint / STATE_FILE)) if checkpoint else TrainerState()
            if checkpoint and resumed.global_step >= total:
                self._load_last_step(checkpoint, resumed)
            else:
                self._run_steps(context, checkpoint, saver, stopper)
            if not stopper.paused:
                self._require_changed_weights(untrained)
                self.record["results"] = final_results(trainer.state.log_history, per_epoch)
                saver.save_final_model(self._card_class(self.record))
        if not stopper.paused:
            return self._finish(context)
        step = max(trainer.state.global_step, resumed.global_step)
        logger.info("Paused at step %d of %d; continue with --resume --output_dir %s", step, total, self.folder)
        if self._uploader:
            self._uploader.require_checkpoints_sent()
        if stopper.signal:
            raise Interrupted(stopper.signal)
        return None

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
        if self.is_main_process:
            try:
                outcome = [action()]
            except SproutError as error:
                outcome = [error]
        result = broadcast_object_list(outcome)[0]
        if isinstance(result, SproutError):
            raise result
        return result

    def _begin(self, context: RunContext) -> Path | None:
        """Write or check the record, and return the checkpoint to continue from."""
        examples = context.examples
        entries: Json = {}
        for callback in self._callbacks:
            entries |= callback.describe(context)
        record = describe_run(context, self.model_args, entries)
        record, checkpoint = self._start.check(record, entries.keys(), examples.files)
        log_run_summary(self.trainer, record["base_model"] or "a new Sprout model", examples)
        if self._uploader:
            self._uploader.begin(record)
        if not record["results"]:
            self._start.prepare(record, checkpoint)
            for callback in self._callbacks:
                callback.on_begin(context, record)
        lists = {DROPPED_FILE: [drop.as_dict() for drop in examples.drops], CONFLICTS_FILE: examples.conflicts}
        for name, rows in lists.items():
            if rows and not (self.folder / name).exists():
                write_jsonl(self.folder / name, rows)
        return checkpoint

    def _run_steps(self, context: RunContext, checkpoint: Path | None, saver: Saver, stopper: Stopper) -> None:
        trainer, console = self.trainer, Console()
        for printer in list(filter(_is_progress_callback, trainer.callback_handler.callbacks)):
            trainer.remove_callback(printer)
        callbacks = [FiniteGuard(trainer), saver, stopper]
        if self.is_main_process:
            callbacks += [MetricsFile(self.folder), console]
            for run_callback in self._callbacks:
                callbacks += run_callback.trainer_callbacks(context)
        for callback in callbacks:
            trainer.add_callback(callback)
        if checkpoint and (checkpoint / checkpoints.MANIFEST).exists():
            trainer.flow.unlogged_steps = read_json(checkpoint / checkpoints.MANIFEST)["unlogged_steps"]
        if checkpoint:
            trainer.args.eval_on_start = False
        trainer.patch.before_micro_batch = stopper.check
        with self._wandb_run(), if_out_of_memory(memory_advice(trainer)), saver.discarding_failed_checkpoint():
            try:
                trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
                if trainer.flow.unlogged_steps and not stopper.paused:  # a callback ended the run early
                    trainer.log({"loss": 0.0})  # a placeholder; `log` fills in the real values
            except StepAbandoned:
                trainer.model.zero_grad()
                saver.save_now()
            finally:
                console.close()
                trainer.patch.before_micro_batch = lambda: None

    def _require_changed_weights(self, untrained_hash: str) -> None:
        if weights_hash(self.trainer.model, only_trainable=True) == untrained_hash:
            had_gradient = any(line.get("grad_norm") for line in self.trainer.state.log_history)
            cause = "raise --learning_rate"
            if not had_gradient and self.args.method == "grpo":
                cause = "every group tied, which means that all completions of a prompt got the same reward"
            raise SproutError(f"the run has changed no weight, so no model is saved; {cause}")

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

    def _finish(self, context: RunContext) -> Json:
        """Log a summary, let the callbacks add to it, upload the saved model, and return the results."""
        results = self.record["results"]
        log_outcome(self.args, self.trainer.state, results)
        if self.is_main_process:
            for callback in self._callbacks:
                callback.on_end(context, self.record)
        stops = self.record.get("stop_tokens")
        if stops and self.args.base_eos_token_id is None:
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
