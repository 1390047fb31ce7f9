"""Direct preference optimization."""

from dataclasses import replace

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.trainers.methods import DPORecipeConfig
from sprout_hf.trainers.parts import Part
from sprout_hf.trainers.reference import AgainstReference
from sprout_hf.trainers.updates import Terms


class SproutDPOTrainer(AgainstReference, DPOTrainer):
    """TRL's `DPOTrainer`, faster. It takes the same arguments, and with `DPOArguments` also a `replay_dataset`."""

    token_columns = ("prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids")
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")
    args: DPORecipeConfig

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: DPOConfig,
        dataset_name: str,
    ) -> Dataset:
        if self.tokenizes(args, dataset):
            return self.tokenizing(args, processing_class)(dataset, training=dataset_name == "train")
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
