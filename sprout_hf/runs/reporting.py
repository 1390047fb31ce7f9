"""What the user sees of a run, and its `metrics.jsonl`."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from sprout_hf.errors import blame
from sprout_hf.progress import progress_bar
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.machine import describe_device
from sprout_hf.storage import write_text

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_SHOWN = {
    "loss": "loss {:.4f}",
    "rewards/margins": "margin {:.3f}",
    "rewards/accuracies": "accuracy {:.0%}",
    "replay_loss": "replay {:.3f}",
    "learning_rate": "lr {:.1e}",
    "loss_scale": "loss scale {:.0f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}


def describe_figures(figures: dict[str, float], prefix: str = "") -> str:
    return ", ".join(form.format(figures[prefix + name]) for name, form in _SHOWN.items() if prefix + name in figures)


def summarise(lines: Sequence[dict[str, float]]) -> dict[str, float]:
    """The figures of several logged steps as one, weighted by their tokens."""
    steps = [line for line in lines if "loss" in line]
    if not steps:
        return {}
    tokens, seconds = sum(s["tokens"] for s in steps), sum(s["tokens"] / s["tokens_per_second"] for s in steps)
    names = [name for name in ("loss", "rewards/margins", "rewards/accuracies") if name in steps[0]]
    means = {name: sum(step[name] * step["tokens"] for step in steps) / tokens for name in names}
    return means | {"tokens": int(tokens), "seconds": seconds, "tokens_per_second": tokens / seconds}


def announce(trainer: Any, base: str, examples: Examples) -> None:
    args, model, corpus = trainer.args, trainer.model, examples.corpus
    trainable, total = model.num_parameters(only_trainable=True), model.num_parameters()
    shapes = ", ".join(dict.fromkeys(shape.name for shape in corpus.shapes.values()))
    unit = "windows" if corpus.purpose == "text" else "rows"
    validation = f"{len(examples.validation):,}" if examples.validation else "none"
    optimizer = getattr(args.optim, "value", args.optim)
    lines = {
        "device": describe_device(args),
        "model": f"{base}: {trainable:,} of {total:,} parameters trainable",
        "data": f"{examples.name}, read as {shapes}: {len(examples.train):,} {unit} to train, {validation} to validate",
        "settings": f"{trainer.total_steps:,} steps of {args.rows_per_update} {unit}, {optimizer}, "
        f"peak learning rate {args.learning_rate:g}, seed {args.seed}",
        "output": args.output_dir,
    }
    for label, text in lines.items():
        logger.info("%-9s %s", label, text)
    for split, tally in corpus.tallies.items():
        for line in tally.describe_drops():
            logger.warning("Dropped from %s: %s", split, line)
    several_turns = any(turn["role"] == "assistant" for row in examples.first_rows for turn in row.get("prompt", []))
    if several_turns and args.method == "sft" and not args.assistant_only_loss:
        logger.warning("Only each conversation's last answer is trained; --assistant_only_loss trains them all.")


class MetricsFile(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # On a resume this drops the steps after the checkpoint, which are about to be run again.
        write_text(self.path, "".join(map(_as_line, state.log_history)))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with blame(f"cannot write {self.path}"), self.path.open("a", encoding="utf-8") as file:
            file.write(_as_line(state.log_history[-1]))


def _as_line(entry: dict[str, float]) -> str:
    finite = {name: value if math.isfinite(value) else None for name, value in entry.items()}
    return json.dumps({"step": entry["step"], **finite}) + "\n"


class Console(TrainerCallback):
    """A progress bar, each validation, and a line for each epoch."""

    def __init__(self, steps_per_epoch: int) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.bar: Any = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]"
            self.bar = progress_bar("Training", state.max_steps, "step", initial=state.global_step, bar_format=layout)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix_str(describe_figures(logs), refresh=False)
            self.bar.update(state.global_step - self.bar.n)
            if state.global_step % self.steps_per_epoch == 0:
                start = state.global_step - self.steps_per_epoch
                figures = summarise([line for line in state.log_history if line["step"] > start])
                logger.info("epoch %-3d %s", state.global_step // self.steps_per_epoch, describe_figures(figures))
        else:
            logger.info("step %-4d validation %s", state.global_step, describe_figures(logs, "eval_"))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
