"""Direct preference optimization, and the precomputed reference log-probabilities that it shares with KTO."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.trainer_utils import TrainOutput
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.data.formats import Purpose
from sprout_hf.data.records import Row
from sprout_hf.data.stories import WeightOptions
from sprout_hf.data.tokenization import IGNORE
from sprout_hf.display import progress_bar
from sprout_hf.errors import SproutError
from sprout_hf.isolation import overriding
from sprout_hf.options import option
from sprout_hf.trainers.base import ParentArguments, SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.updates import Batch, MicroBatch, Terms

if TYPE_CHECKING:
    from sprout_hf.trainers.kto import KTOArguments


class ReferenceModelTrainer(SproutTrainer):
    """The base of the DPO and KTO trainers, which compare the policy with a reference model.

    A recipe precomputes the reference log-probabilities in `train`, not in the constructor, so that a run is checked,
    and can be stopped, before that work.
    """

    reference_columns: ClassVar[tuple[str, str]]

    args: "DPOArguments | KTOArguments"
    ref_model: PreTrainedModel | None
    precompute_ref_logps: bool
    compute_ref_log_probs: Callable[..., tuple[Tensor, Tensor | None]]

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        args = cast("DPOArguments | KTOArguments", args)
        model, rows = parent["model"], parent.get("train_dataset")
        if args.precompute_ref_log_probs is None:
            args.precompute_ref_log_probs = isinstance(rows, Dataset) and not args.sync_ref_model
        needs_copy = not (args.precompute_ref_log_probs or parent.get("peft_config"))
        if needs_copy and isinstance(model, PreTrainedModel) and parent.get("ref_model") is None:
            # TRL would load the model again by its name, which is the base's if an adapter was merged into it.
            parent["ref_model"] = copy.deepcopy(model)
        args.remove_unused_columns &= not self.tokenizes(rows)  # keep the column of token weights
        super().build(args, parent)
        if self._defers_reference() and isinstance(self.model, PeftModel) and "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")  # TRL's frozen copy is not needed, as the starting weights are scored

    def model_inputs(self, batch: Batch) -> Batch:
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}

    def reference_batch_size(self, split: str) -> int:
        """Return the batch size of validation, so that the first validation's rewards are exactly zero."""
        return self.args.per_device_eval_batch_size

    def _defers_reference(self) -> bool:
        return self.settings.splits_updates and self.precompute_ref_logps and not self.is_deepspeed_enabled

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        if not self._defers_reference():
            return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]
        return self._with_reference(dataset, name) if hasattr(self, "patch") else dataset

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.compute_reference()  # before a checkpoint replaces the starting weights
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.compute_reference()
        return super().evaluate(*args, **kwargs)

    def compute_reference(self) -> None:
        """Add the reference log-probabilities to each dataset that lacks them, if the constructor deferred that."""
        if not self._defers_reference():
            return
        self.train_dataset = self._with_reference(self.train_dataset, "train")
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {name: self._with_reference(rows, name) for name, rows in self.eval_dataset.items()}
        elif self.eval_dataset is not None:
            self.eval_dataset = self._with_reference(self.eval_dataset, "eval")

    @torch.no_grad()
    def _with_reference(self, dataset: Dataset, name: str) -> Dataset:
        if self.reference_columns[0] in dataset.column_names:
            return dataset
        if self.state.global_step and self.ref_model is None:
            raise SproutError("the starting weights are gone; give this dataset to the trainer before training")
        model, args = (self.ref_model or self.model).eval(), self.args
        for module in model.modules():
            if type(module).__name__ == "Linear8bitLt":  # on a CPU it uses another matmul while training
                module.training = name == "train"
        size = args.precompute_ref_batch_size or self.reference_batch_size(name)
        table = torch.zeros(len(dataset), 2, device=args.device)
        with (
            progress_bar("Reference", len(dataset), "row") as bar,
            overriding(self, ref_model=model),  # or TRL would turn the adapter off
            model.disable_adapter() if isinstance(model, PeftModel) and _is_new_lora(model) else nullcontext(),
        ):
            for first in range(args.process_index * size, len(dataset), args.world_size * size):
                rows: list[Row] = [dataset[i] | {"index": i} for i in range(first, min(first + size, len(dataset)))]
                for micro_batch in self.cut([rows]):
                    inputs = self._prepare_inputs(self.data_collator(micro_batch))
                    scores = self.compute_ref_log_probs(model, inputs)
                    log_probs = torch.stack([values for values in scores if values is not None], 1)
                    table[[row["index"] for row in micro_batch], : log_probs.shape[1]] = log_probs
                bar.update(min(args.world_size * size, len(dataset) - bar.n))
        for column, values in zip(self.reference_columns, self.accelerator.reduce(table, "sum").T, strict=True):
            dataset = dataset.add_column(column, values.cpu().numpy())
        return dataset


def _is_new_lora(model: PeftModel) -> bool:
    """Return whether the adapter changes nothing yet, so that computing it would be wasted."""
    added = {name: weight for name, weight in model.named_parameters() if weight.requires_grad or ".lora_" in name}
    if not all(weight.requires_grad for weight in added.values()):
        return False  # turning the adapter on again would unfreeze all of it
    return all(".lora_A." in name or (".lora_B." in name and not weight.any()) for name, weight in added.items())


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
        if self.tokenizes(dataset):
            return self.tokenizing(args, processing_class)(dataset, weighted=dataset_name == "train")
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
