"""Kahneman-Tversky optimization."""

import logging
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import KTOConfig, KTOTrainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from sprout_hf.loading.inspection import row_limit
from sprout_hf.tokenization.rows import Purpose
from sprout_hf.tokenization.sequences import Tokens
from sprout_hf.trainers.base import ParentArguments, data_seed
from sprout_hf.trainers.columns import TokenColumns
from sprout_hf.trainers.configs import RecipeConfig, require_choice
from sprout_hf.trainers.micro_batches import Batch, UnitCounts
from sprout_hf.trainers.reference import ReferenceConfig, ReferenceModelTrainer
from sprout_hf.utils.options import option

logger = logging.getLogger(__name__)

_BALANCE = (1, 4 / 3)  # the KTO paper's range for the total weight of desirable rows over undesirable ones


def _token_values(sequence: Tokens) -> tuple[np.ndarray, ...]:
    """Return the prompt, the last answer and its label. An undesirable answer has negative weights."""
    scored = sequence.weights != 0
    start = np.flatnonzero(scored[1:] & ~scored[:-1])[-1] + 1
    return sequence.ids[:start], sequence.ids[start:], sequence.weights[start] > 0


@dataclass
class KTOArguments(ReferenceConfig, KTOConfig):
    """TRL's `KTOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout kto`.

    Example:
        >>> args = KTOArguments(output_dir="runs/kto", learning_rate=1e-4)
    """

    method: ClassVar[str] = "kto"
    purpose: ClassVar[Purpose] = "unpaired"
    collator_columns: ClassVar[TokenColumns] = TokenColumns(("prompt_ids", "completion_ids", "label"), _token_values)
    positive: ClassVar[tuple[str, ...]] = ("beta", "desirable_weight", "undesirable_weight")

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the rows.")
    desirable_weight: float = option(1.0, "The weight of rows labelled true. By default it balances the labels.")
    undesirable_weight: float = option(1.0, "The weight of rows labelled false.")
    train_sampling_strategy: str = option("sequential", "The rows are shuffled once: each is matched with a neighbour.")
    precompute_ref_log_probs: bool | None = option(  # type: ignore[assignment]
        None, "Score the rows once, and keep no reference model. By default wherever that is possible."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss_type", self.loss_type, ("kto", "apo_zero_unpaired"))

    @property
    def keeps_batches(self) -> bool:
        return True  # the KL baseline is a mean over the batch


class SproutKTOTrainer(ReferenceModelTrainer, KTOTrainer):
    """TRL's `KTOTrainer`, with the same losses and a faster forward and backward pass.

    Args:
        *args, **kwargs: The arguments of `trl.KTOTrainer`. Pass `KTOArguments` as `args` to train as the recipe does.
        replay_dataset: Plain text to mix into every update. It needs `KTOArguments`.

    Example:
        >>> trainer = SproutKTOTrainer("sprout-nano", args=KTOConfig("runs/out"), train_dataset=rows)
        >>> trainer.train()
    """

    paired = False
    token_columns = ("prompt_ids", "completion_ids")
    reference_columns = ("ref_logps", "ref_KL_logps")
    metric_units = {
        "entropy": "labels",
        "rewards/margins": "mixed",
        **{f"{name}/chosen": "desirable" for name in ("rewards", "logps", "logits")},
        **{f"{name}/rejected": "undesirable" for name in ("rewards", "logps", "logits")},
    }
    args: KTOArguments

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        super().build(args, parent)
        self._balance_labels(self.args)
        if isinstance(self.data_collator, DataCollatorForUnpairedPreference):
            # A prompt with its neighbour's answer may be longer than either row.
            self.data_collator.max_length = row_limit(self._context, args.max_length)

    def _balance_labels(self, args: KTOArguments) -> None:
        """Weigh the desirable rows so that neither label outweighs the other, unless the user has set a weight."""
        if not isinstance(self.train_dataset, Dataset):
            return
        desirable = sum(self.train_dataset["label"])
        undesirable = len(self.train_dataset) - desirable
        if not desirable or not undesirable:
            logger.warning("Note: every row is labelled %s; KTO learns best from both.", str(bool(desirable)).lower())
        elif args.is_unset("desirable_weight") and args.is_unset("undesirable_weight") and not args.recorded:
            is_balanced = 0.9 * _BALANCE[0] <= desirable / undesirable <= 1.1 * _BALANCE[1]
            weight = 1.0 if is_balanced else undesirable / desirable
            self.desirable_weight = weight
            args.desirable_weight = weight
            if weight != 1:
                logger.info(
                    "%d rows are labelled true and %d false, so a true one weighs %.3g.", desirable, undesirable, weight
                )

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: KTOConfig,
        dataset_name: str,
    ) -> Dataset:
        if not self.should_tokenize(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        tokens = self.dataset_tokenizer(args, processing_class)(dataset, weighted=dataset_name == "train")
        # Shuffle the validation rows too, or a row's neighbour would be the other side of the same pair.
        tokens = tokens.shuffle(seed=data_seed(args))
        if not self.calculate_KL:
            return tokens
        size = args.per_device_train_batch_size
        return tokens.map(_neighbours, input_columns="completion_ids", batched=True, batch_size=size)

    def count(self, batch: Batch, rows: int, weights: Tensor | None) -> UnitCounts:
        desirable = int(batch["label"].sum())
        has_both_labels = 0 < desirable < rows
        sides = {"desirable": desirable, "undesirable": rows - desirable, "mixed": rows if has_both_labels else 0}
        return super().count(batch, rows, weights) | sides

    def gather_locally(self, values: Tensor) -> Tensor:
        """Gather over the ranks after all, since the KL baseline is a mean over the batches of all ranks."""
        return type(self.accelerator).gather(self.accelerator, values.reshape(-1))

    def reference_batch_size(self, split: str) -> int:
        """Score the training rows in their training batches, since 8-bit matmuls pick their outliers by batch."""
        return self.args.per_device_train_batch_size if split == "train" else super().reference_batch_size(split)


def _neighbours(completions: list[list[int]]) -> dict[str, list[list[int]]]:
    """Pair each row of a batch with the previous row's completion, from which KTO estimates the KL term."""
    return {"KL_completion_ids": completions[-1:] + completions[:-1]}
