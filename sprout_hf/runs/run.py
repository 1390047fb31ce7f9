"""A run and its folder: one writer, atomic checkpoints, exact resumes, and the final model."""

import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from peft import PeftModel
from transformers import TrainerState

from sprout_hf.data.sources import DROPPED_FILE
from sprout_hf.errors import SproutError, blame, first_line
from sprout_hf.interop.cards import RUN_FILE, model_card
from sprout_hf.interop.hub import require_public_base
from sprout_hf.loading.adapters import name_adapter_base
from sprout_hf.runs import checkpoints
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.record import describe_run, final_results, require_same_run
from sprout_hf.runs.reporting import Console, MetricsFile, announce
from sprout_hf.runs.stopping import StepAbandoned, Stopper
from sprout_hf.runs.uploads import Uploader
from sprout_hf.storage import STAGING_PREFIX, flush_to_disk, public_name, read_json, write_json, write_text

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Run:
    """Holds `args.output_dir` for the length of a `with` block. Nothing is left in it if the set-up fails."""

    def __init__(self, args: Any, model_args: Any) -> None:
        self.args, self.model_args, self.folder = args, model_args, Path(args.output_dir)
        self.writes: bool = args.process_index == 0
        self.record: dict[str, Any] = {}
        self._uploader = Uploader(args) if args.push_to_hub and self.writes else None
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        try:
            self._on_writer(self._claim)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._uploader:
            self._uploader.finish()
        self._cleanup.close()

    def train(self, trainer: Any, examples: Examples, cancelled: Callable[[], bool] = bool) -> dict[str, Any] | None:
        """Train, and return the final figures, or None if the run paused."""
        self.trainer = trainer
        if self._uploader and isinstance(trainer.model, PeftModel) and not self.args.hub_base_model:
            require_public_base(trainer.model.get_base_model().name_or_path, "pass --hub_base_model HUB_ID")
        checkpoint = self._on_writer(lambda: self._begin(examples))
        self.record = read_json(self.folder / RUN_FILE)
        if self.record["results"]:
            logger.info("%s is already finished.", self.folder)
            return self.record["results"]

        stopper = Stopper(trainer, cancelled)
        with stopper.catching_signals():
            self._run_steps(checkpoint, stopper)
            if trainer.state.global_step >= trainer.total_steps:
                return self._finish()
        logger.info("Paused at step %d of %d; continue with --resume --output_dir %s", *self._position(), self.folder)
        if stopper.signal:
            raise Interrupted(stopper.signal)
        return None

    def _position(self) -> tuple[int, int]:
        return self.trainer.state.global_step, self.trainer.total_steps

    def _on_writer(self, action: Any) -> Any:
        """Run `action` on the one process that writes, and give its result or its refusal to all."""
        if self.args.world_size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.writes:
            try:
                outcome = [action()]
            except SproutError as error:
                outcome = [error]
        if isinstance(result := broadcast_object_list(outcome)[0], SproutError):
            raise result
        return result

    def _claim(self) -> None:
        created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        lock = FileLock(self.folder / _LOCK_FILE, timeout=0, thread_local=False)
        with blame(f"cannot write to {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout as error:
                raise SproutError(f"another run is writing to {self.folder}") from error
        self._cleanup.callback(self._release, lock, created)

        if (self.folder / RUN_FILE).exists():
            if not self.args.resume:
                raise SproutError(f"{self.folder} holds a run; pass --resume to continue it, or choose another folder")
        elif any(
            path.name != _LOCK_FILE and not path.name.startswith(STAGING_PREFIX) for path in self.folder.iterdir()
        ):
            raise SproutError(f"{self.folder} is not empty and holds no run; choose another --output_dir")
        self._remove_staging()

    def _release(self, lock: FileLock, created: list[Path]) -> None:
        with suppress(OSError):
            (self.folder / _LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # succeeds only on folders that stayed empty
            for folder in created:
                folder.rmdir()

    def _remove_staging(self) -> None:
        for path in self.folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _begin(self, examples: Examples) -> Path | None:
        """Write or check the record, and return the checkpoint to continue from."""
        name = getattr(self.model_args, "model_name_or_path", None)
        record = describe_run(self.trainer, name and public_name(name), self.model_args, examples)
        announce(self.trainer, record["base_model"] or "a new Sprout model", examples)
        if self._uploader and self.args.resume and not (self.folder / RUN_FILE).exists():
            self._uploader.fetch_checkpoint(self.folder)
        if not (self.folder / RUN_FILE).exists():
            write_json(self.folder / RUN_FILE, record)
            if examples.drops:
                write_text(self.folder / DROPPED_FILE, "".join(f"{json.dumps(d.as_dict())}\n" for d in examples.drops))
            return None

        saved = read_json(self.folder / RUN_FILE)
        with blame(f"{self.folder / RUN_FILE} is not a run's record"):
            require_same_run(saved, record, self.folder)
        if saved["results"]:
            return None
        checkpoint = checkpoints.newest_complete(self.folder)
        step = checkpoints.step_of(checkpoint) if checkpoint else 0
        for damaged in checkpoints.list_checkpoints(self.folder):
            if checkpoints.step_of(damaged) > step:
                checkpoints.discard(damaged)
        logger.info("Resuming from %s.", checkpoint or "the start, since there is no complete checkpoint")
        return checkpoint

    def _run_steps(self, checkpoint: Path | None, stopper: Stopper) -> None:
        trainer, console = self.trainer, Console(self.trainer.steps_per_epoch)
        metrics = MetricsFile(self.folder)
        for callback in [stopper, *([metrics, console] if self.writes else [])]:
            trainer.add_callback(callback)
        trainer.save_checkpoint, trainer.before_micro_batch = self._save_checkpoint, stopper.check
        self.args.eval_on_start = checkpoint is None and self.args.eval_strategy != "no"
        if checkpoint:
            trainer.unlogged_steps = read_json(checkpoint / checkpoints.MANIFEST)["unlogged_steps"]
            trainer.state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
            if trainer.state.global_step >= trainer.total_steps:  # only the final save was missing
                trainer.load_weights(checkpoint)
                self._on_writer(lambda: metrics.on_train_begin(self.args, trainer.state, None))
                return
        try:
            with self._tracker_run():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except StepAbandoned:
            trainer.model.zero_grad()
            if trainer.is_in_train and (step := trainer.state.global_step) and not self._checkpoint(step).exists():
                self._save_checkpoint()
        finally:
            console.close()

    @contextmanager
    def _tracker_run(self) -> Iterator[None]:
        """W&B takes the run's own id, so that every resume continues one run."""
        if "wandb" not in self.args.report_to:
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

    def _checkpoint(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    @contextmanager
    def _staging(self, what: str) -> Iterator[Path]:
        """A hidden folder that all ranks write to."""
        staging = self.folder / f"{STAGING_PREFIX}save"
        try:
            yield staging
        except Exception as error:
            last = [path.name for path in checkpoints.list_checkpoints(self.folder)][-1:] or ["the start"]
            cause = f"{first_line(error)} ({shutil.disk_usage(self.folder).free >> 20:,} MB free)"
            raise SproutError(f"cannot save {what}: {cause}; --resume continues from {last[0]}") from error
        finally:
            if self.writes:
                shutil.rmtree(staging, ignore_errors=True)

    def _complete_model(self, folder: Path) -> None:
        (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, with local paths and the Hub token
        name_adapter_base(self.trainer.model, folder)

    def _save_checkpoint(self) -> None:
        trainer, (step, total) = self.trainer, self._position()
        if not all(parameter.isfinite().all() for parameter in trainer.model.parameters() if parameter.requires_grad):
            raise SproutError(f"the weights are not finite after step {step}; no checkpoint holds them")
        with self._staging(f"step {step}") as staging:
            written = trainer.write_checkpoint(staging)
            trainer.accelerator.wait_for_everyone()
            if self.writes:
                self._complete_model(written)
                checkpoints.seal(written, {"step": step, "unlogged_steps": trainer.unlogged_steps, "run": self.record})
                written.rename(self._checkpoint(step))
                checkpoints.rotate(self.folder, trainer.state.log_history, self.args.save_total_limit)
        trainer.accelerator.wait_for_everyone()
        if self._uploader:
            self._uploader.send_checkpoint(
                self._checkpoint(step), trainer.control.should_training_stop or step == total
            )

    def _finish(self) -> dict[str, Any]:
        trainer, history = self.trainer, self.trainer.state.log_history
        results = self.record["results"] = final_results(history, trainer.steps_per_epoch)
        trainer.model.config.use_cache = True  # Trainer turned it off
        with self._staging("the final model") as staging:
            trainer.write_model(staging)
            if self.writes:
                self._complete_model(staging)
                write_text(staging / "README.md", model_card(self.record))
                flush_to_disk(staging.iterdir())
                # The config last: until it is there, no loader takes the folder for a model.
                for path in sorted(
                    staging.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")
                ):
                    path.replace(self.folder / path.name)
                write_json(self.folder / RUN_FILE, self.record)

        summary = (
            f"{results['steps']:,} steps, {results['seconds']:,.0f} s, {results['tokens_per_second']:,.0f} tokens/s"
        )
        if "best_step" in results:
            first, last = (results[f"{end}_validation"]["eval_loss"] for end in ("first", "last"))
            summary += f", validation loss {first:.4f} -> {last:.4f}"
        logger.info("%-9s %s", "finished", summary)
        best = checkpoints.best_of(checkpoints.list_checkpoints(self.folder), history)
        better = f" (validation was best at {best})" if best and checkpoints.step_of(best) != results["steps"] else ""
        logger.info("%-9s %s%s", "saved", self.folder, better)
        if self._uploader:
            self._uploader.send_model(self.folder)
        return results
