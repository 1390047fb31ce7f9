"""Save a run's checkpoints and its final model, in an order that leaves the folder usable after a kill."""

import filecmp
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.errors import SproutError, first_line, is_out_of_memory
from sprout_hf.hub.cards import RunCard
from sprout_hf.loading.adapters import record_adapter_base
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs import checkpoints
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.runs.finite import total_norm
from sprout_hf.runs.folder import CONFIG_FILES, set_aside
from sprout_hf.runs.uploader import Uploader
from sprout_hf.storage import STAGING_PREFIX, Json, flush_to_disk, write_json, write_text


class Saver(TrainerCallback):
    """Gives each checkpoint its manifest, rotates and uploads checkpoints, and saves the final model."""

    def __init__(
        self,
        run: RunContext,
        record: Json,
        callbacks: Sequence[RunCallback],
        uploader: Uploader | None,
        keep: int | None,
    ) -> None:
        self.run, self.record, self.callbacks, self.uploader = run, record, callbacks, uploader
        self.trainer, self.folder = run.trainer, run.trainer.args.folder
        self.keep = keep  # how many of the newest checkpoints stay, or None for all
        self.writes: bool = run.trainer.args.process_index == 0
        self.saved_step = 0

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"checkpoint-{self.trainer.state.global_step}"

    @contextmanager
    def discarding_failed_checkpoint(self) -> Iterator[None]:
        """Delete a checkpoint that an error in the block leaves half written, and say where a resume would start."""
        try:
            yield
        except Exception as error:
            if not self.checkpoint.exists() or (self.checkpoint / checkpoints.MANIFEST).exists():
                raise
            shutil.rmtree(self.checkpoint, ignore_errors=True)
            if is_out_of_memory(error) or (isinstance(error, SproutError) and error.__cause__ is None):
                raise
            raise self._failure(f"step {self.trainer.state.global_step}", error) from error

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.saved_step = state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        trainer, step = self.trainer, state.global_step
        weights = [parameter.data for parameter in trainer.model.parameters() if parameter.requires_grad]
        if not math.isfinite(total_norm(weights)):
            raise SproutError(f"the weights are not finite after step {step}; no checkpoint holds them")
        trainer.accelerator.wait_for_everyone()
        if self.writes:
            self._complete_model(self.checkpoint)
            unlogged = trainer.flow.unlogged_steps
            checkpoints.write_manifest(self.checkpoint, {"step": step, "unlogged_steps": unlogged, "run": self.record})
            if self.keep:
                checkpoints.rotate(self.folder, state, self.keep, self.record["id"])
        trainer.accelerator.wait_for_everyone()
        self.saved_step = step
        if self.uploader:
            self.uploader.send_checkpoint(self.checkpoint, wait=control.should_training_stop)

    def save_now(self) -> None:
        """Save a checkpoint from outside `Trainer`'s loop, which has no public method for that."""
        trainer = self.trainer
        if trainer.state.global_step > self.saved_step:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            self.on_save(trainer.args, trainer.state, TrainerControl(should_training_stop=True))

    def save_final_model(self, card: RunCard) -> None:
        """Save the model and its card to a staging folder, and move it all into the run's folder."""
        staging = self.folder / f"{STAGING_PREFIX}save"
        self.trainer.model.config.use_cache = True  # Trainer turned it off
        try:
            self.trainer.save_model(str(staging))
            if self.writes:
                self._complete_model(staging)
                for callback in self.callbacks:
                    callback.on_final_save(self.run, self.record, staging)
                write_text(staging / "README.md", card.text())
                flush_to_disk(staging.iterdir())
                # The config moves last, since no loader takes the folder for a model until it is there.
                for path in sorted(staging.iterdir(), key=lambda file: file.name in CONFIG_FILES):
                    old = self.folder / path.name
                    if old.exists() and not filecmp.cmp(old, path, shallow=False):
                        set_aside(old)
                    path.replace(old)
                write_json(self.folder / RUN_FILE, self.record)
        except Exception as error:
            raise self._failure("the final model", error) from error
        finally:
            if self.writes:
                shutil.rmtree(staging, ignore_errors=True)

    def _complete_model(self, folder: Path) -> None:
        (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, with local paths and the Hub token
        if isinstance(self.trainer.model, PeftModel):
            shutil.rmtree(folder / "ref", ignore_errors=True)  # DPO's copy of the starting adapter
        record_adapter_base(self.trainer.model, folder)
        for callback in self.callbacks:
            callback.on_save(self.run, self.record, folder)

    def _failure(self, what: str, error: Exception) -> SproutError:
        saved = checkpoints.list_checkpoints(self.folder)
        last = saved[-1].name if saved else "the start"
        cause = f"{first_line(error)} ({shutil.disk_usage(self.folder).free >> 20:,} MB free)"
        return SproutError(f"cannot save {what}: {cause}; --resume continues from {last}")
