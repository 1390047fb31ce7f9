"""`Trainer` writes a checkpoint, and this seals it. It also writes the final model."""

import filecmp
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.errors import SproutError, first_line, is_out_of_memory
from sprout_hf.interop.cards import RUN_FILE, model_card
from sprout_hf.loading.adapters import name_adapter_base
from sprout_hf.overriding import overriding
from sprout_hf.runs import checkpoints
from sprout_hf.runs.folder import set_aside
from sprout_hf.runs.guards import is_finite
from sprout_hf.runs.uploads import Uploader
from sprout_hf.storage import STAGING_PREFIX, Json, flush_to_disk, write_json, write_text
from sprout_hf.trainers.base import SproutTrainer


class Saver(TrainerCallback):
    def __init__(self, trainer: SproutTrainer, record: Json, uploader: Uploader | None) -> None:
        self.trainer, self.record, self.uploader = trainer, record, uploader
        self.folder, self.keep = trainer.args.folder, trainer.args.save_total_limit
        self.writes: bool = trainer.args.process_index == 0
        self.saved_step = 0

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"checkpoint-{self.trainer.state.global_step}"

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """`Trainer` would delete an older checkpoint before the new one has its manifest."""
        trainer = self.trainer
        with overriding(trainer.args, save_total_limit=None):
            try:
                yield
            except Exception as error:
                if not self.checkpoint.exists() or (self.checkpoint / checkpoints.MANIFEST).exists():
                    raise
                shutil.rmtree(self.checkpoint, ignore_errors=True)
                if is_out_of_memory(error) or (isinstance(error, SproutError) and error.__cause__ is None):
                    raise
                raise self._failure(f"step {trainer.state.global_step}", error) from error

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.saved_step = state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        trainer, step = self.trainer, state.global_step
        if not is_finite([parameter.data for parameter in trainer.model.parameters() if parameter.requires_grad]):
            raise SproutError(f"the weights are not finite after step {step}; no checkpoint holds them")
        trainer.accelerator.wait_for_everyone()
        if self.writes:
            self._complete_model(self.checkpoint)
            unlogged = trainer.schedule.unlogged_steps
            checkpoints.seal(self.checkpoint, {"step": step, "unlogged_steps": unlogged, "run": self.record})
            if self.keep:
                checkpoints.rotate(self.folder, state, self.keep, self.record["id"])
        trainer.accelerator.wait_for_everyone()
        self.saved_step = step
        if self.uploader:
            self.uploader.send_checkpoint(self.checkpoint, wait=control.should_training_stop)

    def save_now(self) -> None:
        """Outside `Trainer`'s loop, which has no public call for this."""
        trainer = self.trainer
        if trainer.state.global_step > self.saved_step:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            self.on_save(trainer.args, trainer.state, TrainerControl(should_training_stop=True))

    def save_final_model(self, add_files: Callable[[Path], None]) -> None:
        staging = self.folder / f"{STAGING_PREFIX}save"
        self.trainer.model.config.use_cache = True  # Trainer turned it off
        try:
            self.trainer.save_model(str(staging))
            if self.writes:
                self._complete_model(staging)
                add_files(staging)
                write_text(staging / "README.md", model_card(self.record))
                flush_to_disk(staging.iterdir())
                # The config last: until it is there, no loader takes the folder for a model.
                for path in sorted(
                    staging.iterdir(), key=lambda own: own.name in ("config.json", "adapter_config.json")
                ):
                    if (old := self.folder / path.name).exists() and not filecmp.cmp(old, path, shallow=False):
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
        name_adapter_base(self.trainer.model, folder)

    def _failure(self, what: str, error: Exception) -> SproutError:
        last = [path.name for path in checkpoints.list_checkpoints(self.folder)][-1:] or ["the start"]
        cause = f"{first_line(error)} ({shutil.disk_usage(self.folder).free >> 20:,} MB free)"
        return SproutError(f"cannot save {what}: {cause}; --resume continues from {last[0]}")
