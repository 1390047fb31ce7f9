"""Direct preference optimization."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Purpose
from sprout_hf.tokenization.sequences import Tokens
from sprout_hf.trainers.columns import TokenColumns, answer_start
from sprout_hf.trainers.micro_batches import MicroBatch, Terms
from sprout_hf.trainers.reference import ReferenceConfig, ReferenceModelTrainer
from sprout_hf.utils.options import option


def _token_values(chosen: Tokens, rejected: Tokens) -> tuple[np.ndarray, ...]:
    start = answer_start(chosen)
    return chosen.ids[:start], chosen.ids[start:], rejected.ids[start:]


@dataclass
class DPOArguments(ReferenceConfig, DPOConfig):
    """TRL's `DPOConfig` with the recipe's defaults and settings. `training/` adds the flags of a `token_weigher`."""

    method: ClassVar[str] = "dpo"
    purpose: ClassVar[Purpose] = "preference"
    collator_columns: ClassVar[TokenColumns] = TokenColumns(("prompt_ids", "chosen_ids", "rejected_ids"), _token_values)

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
    precompute_ref_log_probs: bool | None = option(  # type: ignore[assignment]
        None, "Score the pairs once, and keep no reference model. By default wherever that is possible."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_weigher and ("sft" not in self.loss_type or self.use_weighting):
            fix = "drop --use_weighting" if self.use_weighting else "add sft to --loss_type"
            raise SproutError(f"the token weights apply to the chosen answer's likelihood; {fix}")

    @property
    def keeps_batches(self) -> bool:
        sorts_the_batch = any(name.startswith("aot") for name in self.loss_type)
        return super().keeps_batches or sorts_the_batch or (self.use_weighting and "sft" in self.loss_type)


class SproutDPOTrainer(ReferenceModelTrainer, DPOTrainer):
    """TRL's `DPOTrainer`, with the same losses and a faster forward and backward pass.

    Args:
        *args, **kwargs: The arguments of `trl.DPOTrainer`. Pass `DPOArguments` as `args` to train as the recipe does.
        replay_dataset: Plain text to mix into every update. It needs `DPOArguments`.

    Example:
        >>> trainer = SproutDPOTrainer("sprout-nano", args=DPOConfig("runs/out"), train_dataset=rows)
        >>> trainer.train()
    """

    token_columns = ("prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids")
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")
    args: DPOArguments

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: DPOConfig,
        dataset_name: str,
    ) -> Dataset:
        if self.should_tokenize(dataset):
            return self.dataset_tokenizer(args, processing_class)(dataset, weighted=dataset_name == "train")
        return super()._prepare_dataset(dataset, processing_class, args, dataset_name)

    def micro_batch_budget(self) -> float:
        if not getattr(self.model, "is_loaded_in_8bit", False):
            return super().micro_batch_budget()
        # 8-bit matmuls pick their outliers by batch, so a pair matches its reference only if it runs alone and whole.
        self.patch.head = replace(self.patch.head, chunk_tokens=2 * self._context)
        return 1

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, micro_batch: MicroBatch) -> Terms:
        chosen, rejected = output["log_probs"].chunk(2)
        # Unlike rewards/accuracies, this metric is meaningful at step 0, where all rewards are zero.
        likelier = (chosen.sum(1) > rejected.sum(1)).float().mean().item()
        self._metrics["train" if self.model.training else "eval"]["logps/accuracies"].append(likelier)
        weight = sum(weight for name, weight in zip(self.loss_types, self.loss_weights, strict=True) if name == "sft")
        if not weight or self.use_weighting:
            return {"rows": loss}
        losses = -chosen[output["label_mask"][: len(chosen)]]  # only this term is a mean over tokens
        return {"rows": loss - weight * losses.mean(), "weight": weight * micro_batch.weighted_mean(losses)}
