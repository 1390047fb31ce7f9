"""Odds-ratio preference optimization."""

import warnings
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from datasets import Dataset
from torch import Tensor

from sprout_hf.data.formats import Purpose
from sprout_hf.data.tokenization import IGNORE
from sprout_hf.errors import SproutError
from sprout_hf.isolation import overriding
from sprout_hf.options import option
from sprout_hf.trainers.base import ParentArguments, SproutTrainer
from sprout_hf.trainers.configs import Metrics, RecipeConfig
from sprout_hf.trainers.updates import Batch

# `trl.experimental` warns that its API may change. The supported range of TRL versions and the tests cover that.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer


@dataclass
class ORPOArguments(RecipeConfig, ORPOConfig):
    """TRL's `ORPOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout orpo`.

    Example:
        >>> args = ORPOArguments(output_dir="runs/orpo", learning_rate=1e-4)
    """

    method: ClassVar[str] = "orpo"
    purpose: ClassVar[Purpose] = "preference"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
    completion_only_loss: bool = option(True, "The likelihood term covers the answer alone; TRL's adds the prompt.")

    @property
    def keeps_batches(self) -> bool:
        return super().keeps_batches or not self.completion_only_loss


def overrides_orpo(trainer: object) -> bool:
    """Return whether the user has overridden a method that `fused_concatenated_forward` would bypass."""
    names = ("concatenated_forward", "get_batch_logps")
    methods = ((getattr(trainer, name), getattr(ORPOTrainer, name)) for name in names)
    return any(getattr(method, "__func__", method) is not original for method, original in methods)


def fused_concatenated_forward(trainer: ORPOTrainer, model: torch.nn.Module, batch: dict) -> tuple[Tensor, ...]:
    """Run ORPO's `concatenated_forward` on the fused head. Mean logits replace the logits, which ORPO only averages."""
    answer_only = getattr(trainer.args, "completion_only_loss", False)  # TRL's own config has no such setting
    joined = trainer.concatenated_inputs(batch, padding_value=trainer.padding_value, device=trainer.accelerator.device)
    ids, mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    scored = labels if answer_only else ids.masked_fill(mask == 0, IGNORE)
    output = model(input_ids=ids, attention_mask=mask, labels=scored, fused_lm_head=True)
    in_answer, pairs = labels[:, 1:] != IGNORE, len(ids) // 2
    means = (output.log_probs * in_answer).sum(1) / in_answer.sum(1)
    if answer_only:
        nll, means = -means[:pairs].mean(), means.clamp(max=-1e-6)  # a memorised answer has infinite odds
    else:
        nll = -output.log_probs[:pairs].sum() / output.label_mask[:pairs].sum()
    sides = zip(output.mean_logits.chunk(2), output.label_mask.chunk(2), strict=True)
    logits = (mean_logits[label_mask] for mean_logits, label_mask in sides)
    return *means.chunk(2), *logits, nll, output.aux_loss


class SproutORPOTrainer(SproutTrainer, ORPOTrainer):
    """TRL's `ORPOTrainer`, with the same losses and a faster forward and backward pass.

    Args:
        *args, **kwargs: The arguments of `trl.ORPOTrainer`. Pass `ORPOArguments` as `args` to train as the recipe does.
        replay_dataset: Plain text to mix into every update. It needs `ORPOArguments`.

    Example:
        >>> trainer = SproutORPOTrainer("sprout-nano", args=ORPOConfig("runs/out"), train_dataset=rows)
        >>> trainer.train()
    """

    token_columns = ("chosen_input_ids", "rejected_input_ids")
    args: ORPOArguments

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        if (tokenizer := parent.get("processing_class")) is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        args.remove_unused_columns = False  # TRL would set this itself, with a warning
        # TRL tokenizes inside its constructor, so give it a placeholder row and put the real datasets in afterwards.
        real = {name: parent[name] for name in ("train_dataset", "eval_dataset") if self.tokenizes(parent.get(name))}
        parent |= dict.fromkeys(real, Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]))
        with overriding(args, max_length=self._context if real else args.max_length or self._context):
            super().build(args, parent)
        for name, rows in real.items():
            setattr(self, name, self.tokenizing(args, self.processing_class)(rows))
        if self.args.completion_only_loss and overrides_orpo(self):
            raise SproutError(
                f"{type(self).__name__} has its own forward pass, which decides what the likelihood covers; "
                "pass --completion_only_loss false"
            )

    def model_inputs(self, batch: Batch) -> Batch:
        joined = self.concatenated_inputs(cast(dict, batch), padding_value=self.padding_value)
        return {name: joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels")}

    def take_metrics(self) -> Metrics:
        metrics = {name: values[-1] for name, values in self._stored_metrics["train"].items()}
        self._stored_metrics.clear()
        return metrics
