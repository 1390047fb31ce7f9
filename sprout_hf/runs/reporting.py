"""What the user sees of a run, and its `metrics.jsonl`."""

import json
import logging
import math
from collections.abc import Sequence, Sized
from pathlib import Path
from statistics import fmean

from peft import PeftModel
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from sprout_hf.errors import blame
from sprout_hf.progress import progress_bar
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.machine import describe_device
from sprout_hf.storage import write_text
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.schedule import Metrics

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_SHOWN = {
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


def describe_metrics(metrics: Metrics, prefix: str = "") -> str:
    names = [name for name in _SHOWN if metrics.get(prefix + name) is not None]
    shown = (name for name in names if name != "loss" or "reward" not in names)  # GRPO's loss hovers around 0
    return ", ".join(_SHOWN[name].format(metrics[prefix + name]) for name in shown)


def summarise(lines: Sequence[Metrics]) -> Metrics:
    """The metrics of several logged steps as one, weighted by their tokens."""
    steps = [line for line in lines if "tokens" in line]
    if not steps:
        return {}
    tokens, seconds = sum(s["tokens"] for s in steps), sum(s["tokens"] / s["tokens_per_second"] for s in steps)
    means = {}
    for name in ("loss", "reward", "rewards/margins", "rewards/accuracies"):
        if own := [step for step in steps if name in step]:  # a long completion's reward counts no more
            means[name] = fmean([step[name] for step in own], None if name == "reward" else [s["tokens"] for s in own])
    return means | {"tokens": int(tokens), "seconds": seconds, "tokens_per_second": tokens / seconds}


def summarise_epoch(state: TrainerState) -> Metrics:
    """Of the epoch that the latest step belongs to."""
    return summarise([line for line in state.log_history if math.ceil(line.get("epoch", 0)) == math.ceil(state.epoch)])


def announce(trainer: SproutTrainer, base: str, examples: Examples) -> None:
    args, model = trainer.args, trainer.model
    trainable, total = model.num_parameters(only_trainable=True), model.num_parameters()
    unit = "windows" if args.purpose == "text" else "packed rows" if getattr(args, "packing", False) else "rows"
    unit, trained = ("prompts", "completions") if args.purpose == "prompts" else (unit, unit)
    train, validation = (_count(dataset) for dataset in (trainer.train_dataset, trainer.eval_dataset))
    lines = {
        "device": describe_device(args),
        "model": f"{base}: {trainable:,} of {total:,} parameters trainable",
        "data": f"{examples.name}, read as {examples.read_as}: {train} {unit} to train, {validation} to validate",
        "settings": f"{trainer.planned_steps()[1]:,} steps of {args.rows_per_update} {trained}, "
        f"{getattr(args.optim, 'value', args.optim)}, peak learning rate {args.learning_rate:g}, seed {args.seed}",
        "output": args.output_dir,
    }
    for label, text in lines.items():
        logger.info("%-9s %s", label, text)
    for split, tally in examples.tallies.items():
        for line in tally.describe_drops():
            logger.warning("Dropped from %s: %s", split, line)
    for line in examples.notes:
        logger.warning("Note: %s", line)


def memory_advice(trainer: SproutTrainer) -> str:
    args = trainer.args
    flag, now = "micro_batch_tokens", trainer.seam.head.chunk_tokens
    if args.keeps_batches and (trainer.seam.uncovered or args.method not in ("kto", "grpo")):
        flag, now = "per_device_train_batch_size", args.per_device_train_batch_size
    others = "--max_length" if isinstance(trainer.model, PeftModel) else "--max_length, or pass --use_peft"
    return f"lower --{flag}, now {now}, or {others}"


def _count(dataset: Sized | None) -> str:
    if isinstance(dataset, dict):
        return " and ".join(map(_count, dataset.values()))
    return "none" if dataset is None else f"{len(dataset):,}" if has_length(dataset) else "streamed"


class MetricsFile(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def rewrite(self, state: TrainerState) -> None:
        """On a resume this drops the steps after the checkpoint, which are about to be run again."""
        write_text(self.path, "".join(map(_as_line, state.log_history)))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.rewrite(state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with blame(f"cannot write {self.path}"), self.path.open("a", encoding="utf-8") as file:
            file.write(_as_line(state.log_history[-1]))


def _as_line(entry: Metrics) -> str:
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in entry.items()}
    return json.dumps({"step": entry["step"], **finite}, default=str) + "\n"


class Console(TrainerCallback):
    """A progress bar, each validation, and a line for each epoch."""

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
