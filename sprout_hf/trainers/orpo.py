"""Odds-ratio preference optimization."""

import warnings
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
from datasets import Dataset

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Purpose
from sprout_hf.tokenization.sequences import Tokens
from sprout_hf.trainers.base import ParentArguments, SproutTrainer
from sprout_hf.trainers.columns import TokenColumns, answer_start, labels_of
from sprout_hf.trainers.configs import Metrics, RecipeConfig
from sprout_hf.trainers.micro_batches import Batch
from sprout_hf.trainers.patching import overrides_orpo
from sprout_hf.utils.options import option

# `trl.experimental` warns that its API may change. The supported range of TRL versions and the tests cover that.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer


_ID_COLUMNS = [
    f"{side}_{name}" for side in ("prompt", "chosen", "rejected") for name in ("input_ids", "attention_mask")
]


def _token_values(chosen: Tokens, rejected: Tokens) -> tuple[np.ndarray, ...]:
    prompt = chosen.ids[: answer_start(chosen)]
    masked = (array for ids in (prompt, chosen.ids, rejected.ids) for array in (ids, np.ones_like(ids)))
    return *masked, labels_of(chosen), labels_of(rejected)


@dataclass
class ORPOArguments(RecipeConfig, ORPOConfig):
    """TRL's `ORPOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout orpo`.

    Example:
        >>> args = ORPOArguments(output_dir="runs/orpo", learning_rate=1e-4)
    """

    method: ClassVar[str] = "orpo"
    trains_on_answers: ClassVar[bool] = True
    purpose: ClassVar[Purpose] = "preference"
    collator_columns: ClassVar[TokenColumns] = TokenColumns(
        (*_ID_COLUMNS, "chosen_labels", "rejected_labels"), _token_values
    )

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
        tokenizer = parent.get("processing_class")
        if tokenizer is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        args.remove_unused_columns = False  # TRL would set this itself, with a warning
        # TRL tokenizes inside its constructor, so give it a placeholder row and put the real datasets in afterwards.
        real = {}
        for name in ("train_dataset", "eval_dataset"):
            if self.should_tokenize(parent.get(name)):
                real[name] = parent[name]
                parent[name] = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        # Without a limit TRL would cut rows at 512 tokens, and under a low one it would drop the placeholder.
        max_length = self._context if real or not args.max_length else args.max_length
        self.build_parent(parent, max_length=max_length)
        for name, rows in real.items():
            setattr(self, name, self.dataset_tokenizer(args, self.processing_class)(rows))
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
