"""What a run shows on the console: its set-up, its progress and its outcome."""

import logging
import math
from collections.abc import Sized

import torch
from peft import PeftModel
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from sprout_hf.loading.devices import cpu_has_bfloat16
from sprout_hf.loading.inspection import CausalLM, is_quantized
from sprout_hf.runs.checkpoints import best_of, list_checkpoints, step_of
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.metrics import summarise_epoch
from sprout_hf.storage import Json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import Metrics, RecipeConfig
from sprout_hf.utils.display import counted, progress_bar

logger = logging.getLogger(__name__)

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
    if "reward" in names and "loss" in names:
        names.remove("loss")  # GRPO's loss hovers around 0
    return ", ".join(_METRIC_FORMATS[name].format(metrics[prefix + name]) for name in names)


def log_run_summary(trainer: SproutTrainer, base: str, examples: Examples) -> None:
    """Log the run's device, model, data, settings and output folder, and any warnings about its data."""
    args, model = trainer.args, trainer.model
    trainable, total = model.num_parameters(only_trainable=True), model.num_parameters()
    if args.purpose == "text":
        unit = trained = "windows"
    elif args.purpose == "prompts":
        unit, trained = "prompts", "completions"
    else:
        unit = trained = "packed rows" if getattr(args, "packing", False) else "rows"
    train, validation = _count(trainer.train_dataset), _count(trainer.eval_dataset)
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


def log_outcome(args: RecipeConfig, state: TrainerState, results: Json) -> None:
    """Log what a finished run measured, and where its model and its best checkpoint are."""
    summary = f"{results['steps']:,} steps, {results['seconds']:,.0f} s, {results['tokens_per_second']:,.0f} tokens/s"
    if "best_step" in results:
        name = "reward" if "eval_reward" in results["first_validation"] else "loss"
        first = results["first_validation"].get(f"eval_{name}", math.nan)
        last = results["last_validation"].get(f"eval_{name}", math.nan)
        summary += f", validation {name} {first:.4f} -> {last:.4f}"
    logger.info("%-9s %s", "finished", summary)
    best = best_of(list_checkpoints(args.folder), state)
    note = ""
    if best and step_of(best) != results["steps"]:
        note = f" (from {best})" if args.load_best_model_at_end else f" (validation was best at {best})"
    logger.info("%-9s %s%s", "saved", args.folder, note)


def _describe_quantization(model: CausalLM) -> str:
    if not is_quantized(model):
        return ""
    for bits in (4, 8):
        if getattr(model, f"is_loaded_in_{bits}bit", False):
            return f", on a base that is quantized to {bits} bits"
    return ", on a base that is quantized"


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
    if dataset is None:
        return "none"
    return f"{len(dataset):,}" if has_length(dataset) else "streamed"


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
            return
        losses = [name for name in logs if name.endswith("_loss")]  # `eval_loss`, or that of a named dataset
        if losses:
            prefix = min(losses, key=len).removesuffix("loss")
            logger.info("step %-4d validation %s", state.global_step, describe_metrics(logs, prefix))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
