"""Odds-ratio preference optimization."""

from dataclasses import dataclass
from typing import ClassVar, cast

from datasets import Dataset

from sprout_hf.data.formats import Purpose
from sprout_hf.errors import SproutError
from sprout_hf.isolation import overriding
from sprout_hf.options import option
from sprout_hf.trainers.base import ORPOConfig, ORPOTrainer, ParentArguments, SproutTrainer, overrides_orpo
from sprout_hf.trainers.configs import Metrics, RecipeConfig
from sprout_hf.trainers.updates import Batch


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
