"""The reference log-probabilities of DPO and KTO, which a recipe computes once before it trains."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import IGNORE
from sprout_hf.trainers.base import ParentArguments, SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.micro_batches import Batch
from sprout_hf.utils.display import progress_bar


class ReferenceConfig(RecipeConfig):
    """The base of the configs of DPO and KTO."""

    if TYPE_CHECKING:  # each of them inherits these from TRL
        precompute_ref_log_probs: bool | None
        precompute_ref_batch_size: int | None
        sync_ref_model: bool


class ReferenceModelTrainer(SproutTrainer):
    """The base of the DPO and KTO trainers, which compare the policy with a reference model.

    A recipe precomputes the reference log-probabilities in `train`, not in the constructor, so that a run is checked,
    and can be stopped, before that work.
    """

    reference_columns: ClassVar[tuple[str, str]]

    args: ReferenceConfig
    ref_model: PreTrainedModel | None
    precompute_ref_logps: bool
    compute_ref_log_probs: Callable[..., tuple[Tensor, Tensor | None]]

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        args = cast(ReferenceConfig, args)
        model, rows = parent["model"], parent.get("train_dataset")
        if args.precompute_ref_log_probs is None:
            args.precompute_ref_log_probs = isinstance(rows, Dataset) and not args.sync_ref_model
        needs_copy = not (args.precompute_ref_log_probs or parent.get("peft_config"))
        if needs_copy and isinstance(model, PreTrainedModel) and parent.get("ref_model") is None:
            # TRL would load the model again by its name, which is the base's if an adapter was merged into it.
            parent["ref_model"] = copy.deepcopy(model)
        if self.should_tokenize(rows):
            args.remove_unused_columns = False  # keep the column of token weights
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
        return self.with_reference(dataset, name) if hasattr(self, "patch") else dataset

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
        self.train_dataset = self.with_reference(self.train_dataset, "train")
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {name: self.with_reference(rows, name) for name, rows in self.eval_dataset.items()}
        elif self.eval_dataset is not None:
            self.eval_dataset = self.with_reference(self.eval_dataset, "eval")

    @torch.no_grad()
    def with_reference(self, dataset: Dataset, name: str) -> Dataset:
        """Return the split `name` with its reference log-probabilities, if the constructor deferred them."""
        if not self._defers_reference() or self.reference_columns[0] in dataset.column_names:
            return dataset
        if self.state.global_step and self.ref_model is None:
            raise SproutError("the starting weights are gone; give this dataset to the trainer before training")
        args = self.args
        model = (self.ref_model or self.model).eval()
        # A trainer without a `ref_model` turns the adapter off, although the starting weights include it.
        scorer = copy.copy(self)
        scorer.ref_model = cast(PreTrainedModel, model)
        for module in model.modules():
            if type(module).__name__ == "Linear8bitLt":  # on a CPU it uses another matmul while training
                module.training = name == "train"
        size = args.precompute_ref_batch_size or self.reference_batch_size(name)
        table = torch.zeros(len(dataset), 2, device=args.device)
        with (
            progress_bar("Reference", len(dataset), "row") as bar,
            model.disable_adapter() if isinstance(model, PeftModel) and _is_new_lora(model) else nullcontext(),
        ):
            for first in range(args.process_index * size, len(dataset), args.world_size * size):
                rows: list[Row] = [dataset[i] | {"index": i} for i in range(first, min(first + size, len(dataset)))]
                for micro_batch in self.cut([rows]):
                    inputs = self._prepare_inputs(self.data_collator(micro_batch))
                    scores = scorer.compute_ref_log_probs(model, inputs)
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
