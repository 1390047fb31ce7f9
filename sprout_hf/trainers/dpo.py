"""Direct preference optimization."""

from dataclasses import dataclass, replace
from typing import ClassVar

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.data.shapes import Purpose
from sprout_hf.errors import SproutError
from sprout_hf.options import option
from sprout_hf.stories.weights import WeightOptions
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.parts import Part
from sprout_hf.trainers.reference import AgainstReference
from sprout_hf.trainers.updates import Terms


@dataclass
class DPOArguments(WeightOptions, RecipeConfig, DPOConfig):
    """TRL's `DPOConfig` with the recipes' defaults and settings. Each field is a flag of `sprout dpo`.

    Example:
        >>> args = DPOArguments(output_dir="runs/dpo", learning_rate=1e-4)
    """

    method: ClassVar[str] = "dpo"
    purpose: ClassVar[Purpose] = "preference"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
    precompute_ref_log_probs: bool | None = option(  # type: ignore[assignment]
        None, "Score the pairs once, and keep no reference model. By default wherever that is possible."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_weigher and ("sft" not in self.loss_type or self.use_weighting):
            cure = "drop --use_weighting" if self.use_weighting else "add sft to --loss_type"
            raise SproutError(f"the token weights apply to the chosen answer's likelihood; {cure}")

    @property
    def keeps_batches(self) -> bool:
        sorts_the_batch = any(name.startswith("aot") for name in self.loss_type)
        return super().keeps_batches or sorts_the_batch or (self.use_weighting and "sft" in self.loss_type)


class SproutDPOTrainer(AgainstReference, DPOTrainer):
    """TRL's `DPOTrainer`, faster, with the same losses.

    Args:
        *args, **kwargs: Those of `trl.DPOTrainer`. With `DPOArguments` as `args`, it is the recipe's trainer.
        replay_dataset: Plain text to mix into every update, under that config.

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
        if self.tokenizes(dataset):
            return self.tokenizing(args, processing_class)(dataset, weighted=dataset_name == "train")
        return super()._prepare_dataset(dataset, processing_class, args, dataset_name)

    def part_tokens(self) -> float:
        if not getattr(self.model, "is_loaded_in_8bit", False):
            return super().part_tokens()
        # 8-bit matmuls pick their outliers by batch, so a pair matches its reference only if it runs alone and whole.
        self.seam.head = replace(self.seam.head, chunk_tokens=2 * self._context)
        return 1

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, part: Part) -> Terms:
        chosen, rejected = output["log_probs"].chunk(2)
        # The rewards' accuracy has no meaning at step 0, where all are zero. This one has.
        likelier = (chosen.sum(1) > rejected.sum(1)).float().mean().item()
        self._metrics["train" if self.model.training else "eval"]["logps/accuracies"].append(likelier)
        weight = sum(weight for name, weight in zip(self.loss_types, self.loss_weights, strict=True) if name == "sft")
        if not weight or self.use_weighting:
            return {"rows": loss}
        losses = -chosen[output["label_mask"][: len(chosen)]]  # only this term is a mean over tokens
        return {"rows": loss - weight * losses.mean(), "weight": weight * part.weighted_mean(losses)}
