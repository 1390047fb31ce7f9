"""Stop a run whose numbers are no longer finite, before a checkpoint can hold them."""

import math

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.errors import SproutError
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.schedule import Metrics


class FiniteGuard(TrainerCallback):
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
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Metrics
    ) -> None:
        _require_finite("validation loss", given["metrics"].get("eval_loss", 0), state.global_step)


def is_finite(tensors: list[torch.Tensor]) -> bool:
    return math.isfinite(_norm(tensors))


def _norm(tensors: list[torch.Tensor]) -> float:
    """The same on every rank, of sharded tensors too."""
    norm = torch.nn.utils.get_total_norm(tensors)
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise SproutError(f"the {what} is not finite at step {step}; no checkpoint holds it. Try a lower rate")
