"""The callbacks of a run: they report its progress, check its numbers, save it and stop it."""

import filecmp
import json
import logging
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from types import FrameType

import torch
from peft import PeftModel
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length
from transformers.utils import CHAT_TEMPLATE_FILE

from sprout_hf.data.task import Task
from sprout_hf.data.templates import with_defaults
from sprout_hf.display import counted, progress_bar
from sprout_hf.errors import SproutError, as_sprout_error, first_line, is_out_of_memory
from sprout_hf.interop.cards import model_card
from sprout_hf.isolation import accelerate_launcher, overriding
from sprout_hf.loading.adapters import record_adapter_base
from sprout_hf.loading.models import CausalLM, cpu_has_bfloat16, is_quantized
from sprout_hf.loading.tasks import RUN_FILE, save_task
from sprout_hf.runs import checkpoints
from sprout_hf.runs.checkpoints import CONFIG_FILES, Uploader, set_aside
from sprout_hf.runs.data import Examples
from sprout_hf.storage import STAGING_PREFIX, Json, flush_to_disk, write_json, write_text
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import Metrics

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_METRIC_FORMATS = {
    "reward": "reward {:.3f}",
    "completions/mean_length": "{:.0f} tokens long",
    "loss": "loss {:.4f}",
    "rewards/margins": "margin {:.3f}",
    "rewards/accuracies": "accuracy {:.0%}",
    "replay_loss": "replay {:.3f}",
    "learning_rate": "lr {:.1e}",
    "loss_scale": "loss scale {:.0f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}

# `accelerate launch` kills its child 5 s after a signal. Waiting longer than this would leave no time to save.
_LAUNCHER_GRACE_SECONDS = 1.5


def describe_device(args: TrainingArguments) -> str:
    device = args.device
    if device.type == "cpu":
        name = f"CPU, {counted(torch.get_num_threads(), 'thread')}"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    precision = "bf16" if args.bf16 else "fp16 with loss scaling" if args.fp16 else "float32"
    if args.bf16 and device.type == "cpu" and not cpu_has_bfloat16():
        precision += " (which this CPU emulates: float32 is faster)"
    processes = f", {args.world_size} processes" if args.world_size > 1 else ""
    return f"{name}, {precision}{processes}"


def describe_metrics(metrics: Metrics, prefix: str = "") -> str:
    names = [name for name in _METRIC_FORMATS if metrics.get(prefix + name) is not None]
    shown = (name for name in names if name != "loss" or "reward" not in names)  # GRPO's loss hovers around 0
    return ", ".join(_METRIC_FORMATS[name].format(metrics[prefix + name]) for name in shown)


def summarise_steps(lines: Sequence[Metrics]) -> Metrics:
    """Combine the metrics of several logged steps into means and totals."""
    steps = [line for line in lines if "tokens" in line]
    if not steps:
        return {}
    tokens = sum(step["tokens"] for step in steps)
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in steps)
    means = {}
    for name in ("loss", "reward", "rewards/margins", "rewards/accuracies"):
        if logged := [step for step in steps if name in step]:
            # Rewards are not weighted by tokens, so that a long completion counts no more than a short one.
            weights = None if name == "reward" else [step["tokens"] for step in logged]
            means[name] = fmean([step[name] for step in logged], weights)
    return means | {"tokens": int(tokens), "seconds": seconds, "tokens_per_second": tokens / seconds}


def summarise_epoch(state: TrainerState) -> Metrics:
    """Summarise the epoch that the latest step belongs to."""
    epoch = math.ceil(state.epoch)
    return summarise_steps([line for line in state.log_history if math.ceil(line.get("epoch", 0)) == epoch])


def log_run_summary(trainer: SproutTrainer, base: str, examples: Examples) -> None:
    """Log the run's device, model, data, settings and output folder, and any warnings about its data."""
    args, model = trainer.args, trainer.model
    trainable, total = model.num_parameters(only_trainable=True), model.num_parameters()
    unit = "windows" if args.purpose == "text" else "packed rows" if getattr(args, "packing", False) else "rows"
    unit, trained = ("prompts", "completions") if args.purpose == "prompts" else (unit, unit)
    train, validation = (_count(dataset) for dataset in (trainer.train_dataset, trainer.eval_dataset))
    lines = {
        "device": describe_device(args),
        "model": f"{base}: {trainable:,} of {total:,} parameters trainable{_describe_quantization(model)}",
        "data": f"{examples.name}, read as {examples.read_as}: {train} {unit} to train, {validation} to validate",
        "settings": f"{trainer.planned_steps()[1]:,} steps of {args.rows_per_update} {trained}, "
        f"{getattr(args.optim, 'value', args.optim)}, peak learning rate {args.learning_rate:g}, seed {args.seed}",
        "output": args.output_dir,
    }
    for label, text in lines.items():
        logger.info("%-9s %s", label, text)
    for split, counts in examples.counts.items():
        for line in counts.describe_drops():
            logger.warning("Dropped from %s: %s", split, line)
    for line in examples.notes:
        logger.warning("Note: %s", line)


def _describe_quantization(model: CausalLM) -> str:
    bits = [bits for bits in (4, 8) if getattr(model, f"is_loaded_in_{bits}bit", False)]
    return f", on a base that is quantized{f' to {bits[0]} bits' if bits else ''}" if is_quantized(model) else ""


def memory_advice(trainer: SproutTrainer) -> str:
    """Return which flags to change if the run runs out of memory."""
    args = trainer.args
    flag, now = "micro_batch_tokens", trainer.patch.head.chunk_tokens
    if trainer.keeps_batches and (trainer.patch.fallback_reason or args.method not in ("kto", "grpo")):
        flag, now = "per_device_train_batch_size", args.per_device_train_batch_size
    others = "--max_length" if isinstance(trainer.model, PeftModel) else "--max_length, or pass --use_peft"
    return f"lower --{flag}, now {now}, or {others}"


def _count(dataset: Sized | None) -> str:
    if isinstance(dataset, dict):
        return " and ".join(map(_count, dataset.values()))
    return "none" if dataset is None else f"{len(dataset):,}" if has_length(dataset) else "streamed"


class MetricsFile(TrainerCallback):
    """Writes each logged entry as a line of `metrics.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def rewrite(self, state: TrainerState) -> None:
        """Write the whole log anew. On a resume this drops the steps after the checkpoint, which will run again."""
        write_text(self.path, "".join(map(_as_line, state.log_history)))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.rewrite(state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with as_sprout_error(f"cannot write {self.path}"), self.path.open("a", encoding="utf-8") as file:
            file.write(_as_line(state.log_history[-1]))


def _as_line(entry: Metrics) -> str:
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in entry.items()}
    return json.dumps({"step": entry["step"], **finite}, default=str) + "\n"


class Console(TrainerCallback):
    """Shows a progress bar, and logs a line for each validation and each epoch."""

    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.bar is None and not args.disable_tqdm:
            layout = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]"
            self.bar = progress_bar("Training", state.max_steps, "step", initial=state.global_step, bar_format=layout)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.bar is not None and not control.should_log:
            self.bar.update(state.global_step - self.bar.n)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        logs = state.log_history[-1]
        if "loss" in logs:
            if self.bar is not None:
                self.bar.set_postfix_str(describe_metrics(logs), refresh=False)
                self.bar.update(state.global_step - self.bar.n)
            if float(state.epoch).is_integer():
                logger.info("epoch %-3d %s", state.epoch, describe_metrics(summarise_epoch(state)))
        elif losses := [name for name in logs if name.endswith("_loss")]:  # `eval_loss`, or that of a named dataset
            prefix = min(losses, key=len).removesuffix("loss")
            logger.info("step %-4d validation %s", state.global_step, describe_metrics(logs, prefix))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class FiniteGuard(TrainerCallback):
    """Fails the run on a loss or gradient that is not finite, before the optimizer can apply it."""

    def __init__(self, trainer: SproutTrainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if args.fp16 and self.trainer.accelerator.scaler.get_scale() >= 1:
            return  # an overflow only skips the step and lowers the scale, for as long as that can help
        step = self.trainer.schedule.step
        _require_finite("loss", step["loss"] + step.get("replay_loss", 0), state.global_step + 1)
        gradients = [parameter.grad for parameter in self.trainer.model.parameters() if parameter.grad is not None]
        _require_finite("gradient", _norm(gradients), state.global_step + 1)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Metrics
    ) -> None:
        _require_finite("validation loss", kwargs["metrics"].get("eval_loss", 0), state.global_step)


def _norm(tensors: list[torch.Tensor]) -> float:
    """Return the total norm, which is the same on every rank even if the tensors are sharded."""
    norm = torch.nn.utils.get_total_norm(tensors)
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise SproutError(f"the {what} is not finite at step {step}; no checkpoint holds it. Try a lower rate")


class Saver(TrainerCallback):
    """Gives each checkpoint its manifest, rotates and uploads checkpoints, and saves the final model."""

    def __init__(self, trainer: SproutTrainer, record: Json, uploader: Uploader | None) -> None:
        self.trainer, self.record, self.uploader = trainer, record, uploader
        self.folder, self.keep = trainer.args.folder, trainer.args.save_total_limit
        self.writes: bool = trainer.args.process_index == 0
        self.saved_step = 0

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"checkpoint-{self.trainer.state.global_step}"

    @contextmanager
    def managing_checkpoints(self) -> Iterator[None]:
        """Take over the rotation of checkpoints, and delete one that an error leaves half written.

        `Trainer`'s rotation would delete an older checkpoint before the new one has its manifest.
        """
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
        weights = [parameter.data for parameter in trainer.model.parameters() if parameter.requires_grad]
        if not math.isfinite(_norm(weights)):
            raise SproutError(f"the weights are not finite after step {step}; no checkpoint holds them")
        trainer.accelerator.wait_for_everyone()
        if self.writes:
            self._complete_model(self.checkpoint)
            unlogged = trainer.schedule.unlogged_steps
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

    def save_final_model(self, add_files: Callable[[Path], None]) -> None:
        """Save the model to a staging folder, let `add_files` add to it, and move it all into the run's folder."""
        staging = self.folder / f"{STAGING_PREFIX}save"
        self.trainer.model.config.use_cache = True  # Trainer turned it off
        try:
            self.trainer.save_model(str(staging))
            if self.writes:
                self._complete_model(staging)
                add_files(staging)
                write_text(staging / "README.md", model_card(self.record))
                flush_to_disk(staging.iterdir())
                # The config moves last, since no loader takes the folder for a model until it is there.
                for path in sorted(staging.iterdir(), key=lambda file: file.name in CONFIG_FILES):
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
        record_adapter_base(self.trainer.model, folder)
        if self.record["task"]:
            save_task(task := Task.from_json(self.record["task"]), folder)
            if template := with_defaults(self.trainer.processing_class, task):
                write_text(folder / CHAT_TEMPLATE_FILE, template)

    def _failure(self, what: str, error: Exception) -> SproutError:
        saved = checkpoints.list_checkpoints(self.folder)
        last = saved[-1].name if saved else "the start"
        cause = f"{first_line(error)} ({shutil.disk_usage(self.folder).free >> 20:,} MB free)"
        return SproutError(f"cannot save {what}: {cause}; --resume continues from {last}")


class StepAbandoned(Exception):
    """Raised between micro-batches, while the weights are still those of the last whole step."""


class Stopper(TrainerCallback):
    """Pauses the run at the end of a step, after a signal, a cancellation or `--stop_after` steps."""

    def __init__(self, saver: Saver, cancelled: Callable[[], bool] | None) -> None:
        self.trainer, self._saver, self._cancelled = saver.trainer, saver, cancelled
        self.signal: int | None = None
        self.paused = False
        self._deadline = float("inf")
        self._steps = 0

    def _stop_requested(self) -> bool:
        return self.signal is not None or bool(self._cancelled and self._cancelled())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._steps += 1
        self._decide_stop(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Ask for a checkpoint if the run is pausing. `Trainer` also calls this after a stop inside an epoch."""
        self._decide_stop(control)
        control.should_save |= self.paused and state.global_step > self._saver.saved_step

    def _decide_stop(self, control: TrainerControl) -> None:
        args = self.trainer.args
        if control.should_training_stop:  # the run is over, by its schedule or a callback of the user's
            return
        stop = self._stop_requested() or self._steps == args.stop_after
        if args.world_size > 1:  # a signal may have reached only some ranks so far
            stop = bool(self.trainer.accelerator.reduce(torch.tensor(float(stop), device=args.device), "sum"))
        self.paused = control.should_training_stop = stop

    def check(self) -> None:
        """Abandon the step if a stop came before training began, or if there is no time left to finish it.

        A validation is not abandoned for lack of time, because its step's log needs it.
        """
        before_first_step = self._stop_requested() and not self.trainer.is_in_train
        overdue = time.monotonic() > self._deadline and self.trainer.model.training
        if self.trainer.args.world_size == 1 and (before_first_step or overdue):
            self.paused = True
            raise StepAbandoned

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        launched = accelerate_launcher() is not None
        if self.signal is None:
            self.signal = number
            self._deadline = time.monotonic() + _LAUNCHER_GRACE_SECONDS if launched else self._deadline
            os.write(2, b"\nStopping: finishing the step, then saving.\n")  # logging is not safe in a handler
        elif not launched:  # the launcher repeats a Ctrl-C by itself; from the user, a second one means now
            self._deadline = 0
