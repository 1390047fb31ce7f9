"""A run's metrics: their log in `metrics.jsonl`, and their summaries over an epoch or the whole run."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.runs.checkpoints import checkpoint_rank
from sprout_hf.storage import Json, append_jsonl, write_jsonl
from sprout_hf.trainers.configs import Metrics

METRICS_FILE = "metrics.jsonl"


def summarise_steps(lines: Sequence[Metrics]) -> Metrics:
    """Combine the metrics of several logged steps into means and totals."""
    steps = [line for line in lines if "tokens" in line]
    if not steps:
        return {}
    tokens = sum(step["tokens"] for step in steps)
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in steps)
    means = {}
    for name in ("loss", "reward", "rewards/margins", "rewards/accuracies"):
        logged = [step for step in steps if name in step]
        if logged:
            # Rewards are not weighted by tokens, so that a long completion counts no more than a short one.
            weights = None if name == "reward" else [step["tokens"] for step in logged]
            means[name] = fmean([step[name] for step in logged], weights)
    return means | {"tokens": int(tokens), "seconds": seconds, "tokens_per_second": tokens / seconds}


def summarise_epoch(state: TrainerState) -> Metrics:
    """Summarise the epoch that the latest step belongs to."""
    epoch = math.ceil(state.epoch)
    return summarise_steps([line for line in state.log_history if math.ceil(line.get("epoch", 0)) == epoch])


def final_results(history: list[dict[str, float]], steps_per_epoch: int) -> Json:
    """Return the record's `results`: the whole run's metrics, but the loss and reward of its last epoch."""
    validations = [line for line in history if "eval_loss" in line]
    steps, whole = history[-1]["step"], summarise_steps(history)
    last_epoch = summarise_steps([line for line in history if line["step"] > steps - steps_per_epoch])
    results: Json = {"steps": steps, **whole}
    for name in ("loss", "reward"):
        if name in last_epoch:
            results[name] = last_epoch[name]
    if validations:
        best = min(validations, key=checkpoint_rank)
        results |= {"first_validation": validations[0], "last_validation": validations[-1], "best_step": best["step"]}
    return results


class MetricsFile(TrainerCallback):
    """Writes each logged entry as a line of `metrics.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def rewrite(self, state: TrainerState) -> None:
        """Write the whole log anew. On a resume this drops the steps after the checkpoint, which will run again."""
        write_jsonl(self.path, map(_as_row, state.log_history))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.rewrite(state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        append_jsonl(self.path, _as_row(state.log_history[-1]))


def _as_row(entry: Metrics) -> Json:
    """Put the step first, and replace the numbers that JSON cannot hold with None."""
    row: Json = {"step": entry["step"]}
    for name, value in entry.items():
        if isinstance(value, float) and not math.isfinite(value):
            row[name] = None
        else:
            row[name] = value
    return row
