"""Stop a run whose loss or gradient is no longer a finite number."""

import math

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.errors import SproutError
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import Metrics


class FiniteGuard(TrainerCallback):
    """Fails the run on a loss or gradient that is not finite, before the optimizer can apply it."""

    def __init__(self, trainer: SproutTrainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if args.fp16 and self.trainer.accelerator.scaler.get_scale() >= 1:
            return  # an overflow only skips the step and lowers the scale, for as long as that can help
        step = self.trainer.flow.step_metrics
        _require_finite("loss", step["loss"] + step.get("replay_loss", 0), state.global_step + 1)
        _require_finite("gradient", _as_float(self.trainer.grad_norm), state.global_step + 1)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Metrics
    ) -> None:
        _require_finite("validation loss", kwargs["metrics"].get("eval_loss", 0), state.global_step)


def total_norm(tensors: list[torch.Tensor]) -> float:
    """Return the total norm, which is the same on every rank even if the tensors are sharded."""
    return _as_float(torch.nn.utils.get_total_norm(tensors))


def _as_float(norm: torch.Tensor | float) -> float:
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise SproutError(f"the {what} is not finite at step {step}; no checkpoint holds it. Try a lower rate")
