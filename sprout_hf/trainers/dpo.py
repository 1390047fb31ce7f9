"""Direct preference optimization."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.trainer_utils import TrainOutput
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.data.encoding import IGNORE
from sprout_hf.data.records import Row
from sprout_hf.errors import SproutError
from sprout_hf.overriding import overriding
from sprout_hf.progress import progress_bar
from sprout_hf.trainers.base import Given, SproutTrainer
from sprout_hf.trainers.configs import DPORecipeConfig
from sprout_hf.trainers.parts import Batch, Part
from sprout_hf.trainers.updates import Terms

_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


class SproutDPOTrainer(SproutTrainer, DPOTrainer):
    """TRL's `DPOTrainer`, faster. It takes the same arguments, and with `DPOArguments` also a `replay_dataset`."""

    token_columns = ("prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids")
    args: DPORecipeConfig

    @contextmanager
    def setting_up(self, args: DPORecipeConfig, given: Given) -> Iterator[None]:  # type: ignore[override]
        model, rows = given["model"], given.get("train_dataset")
        if args.precompute_ref_log_probs is None:
            args.precompute_ref_log_probs = isinstance(rows, Dataset) and not args.sync_ref_model
        needs_copy = isinstance(model, PreTrainedModel) and not (
            args.precompute_ref_log_probs or given.get("peft_config")
        )
        if needs_copy and given.get("ref_model") is None:
            # TRL would load the model again by its name, which is the base's if an adapter was merged into it.
            given["ref_model"] = copy.deepcopy(model)
        args.remove_unused_columns &= not self.tokenizes(args, rows)  # the token weights are a column
        yield
        if self._defers_reference() and isinstance(self.model, PeftModel) and "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")  # TRL's frozen copy: the starting weights will do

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

    def model_inputs(self, batch: Batch) -> Batch:
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}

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

    # In a recipe the reference waits for `train`, so that a run is checked, and can be stopped, before the long work.

    def _defers_reference(self) -> bool:
        return self.as_recipe and self.precompute_ref_logps and not self.is_deepspeed_enabled

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        if not self._defers_reference():
            return super()._precompute_ref_logps(dataset, name, batch_size)
        return self._with_reference(dataset, name) if hasattr(self, "seam") else dataset

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.compute_reference()  # before a checkpoint replaces the starting weights
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.compute_reference()
        return super().evaluate(*args, **kwargs)

    def compute_reference(self) -> None:
        if not self._defers_reference():
            return
        self.train_dataset = self._with_reference(self.train_dataset, "train")
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {name: self._with_reference(own, name) for name, own in self.eval_dataset.items()}
        elif self.eval_dataset is not None:
            self.eval_dataset = self._with_reference(self.eval_dataset, "eval")

    @torch.no_grad()
    def _with_reference(self, dataset: Dataset, name: str) -> Dataset:
        if _REFERENCE_COLUMNS[0] in dataset.column_names:
            return dataset
        if self.state.global_step and self.ref_model is None:
            raise SproutError("the starting weights are gone; give this dataset to the trainer before training")
        model, args = (self.ref_model or self.model).eval(), self.args
        for module in model.modules():
            if type(module).__name__ == "Linear8bitLt":  # on a CPU it uses another matmul while training
                module.training = name == "train"
        # In validation's own batches, so that its first rewards are exactly zero.
        size = args.precompute_ref_batch_size or args.per_device_eval_batch_size
        table = torch.zeros(len(dataset), 2, device=args.device)
        with (
            progress_bar("Reference", len(dataset), "pair") as bar,
            overriding(self, ref_model=model),  # or TRL would turn the adapter off
        ):
            for first in range(args.process_index * size, len(dataset), args.world_size * size):
                rows: list[Row] = [dataset[i] | {"index": i} for i in range(first, min(first + size, len(dataset)))]
                for own in self.cut([rows]):
                    sides = self.compute_ref_log_probs(model, self._prepare_inputs(self.data_collator(own)))
                    table[[row["index"] for row in own]] = torch.stack(sides, 1)
                bar.update(min(args.world_size * size, len(dataset) - bar.n))
        for column, values in zip(_REFERENCE_COLUMNS, self.accelerator.reduce(table, "sum").T, strict=True):
            dataset = dataset.add_column(column, values.cpu().numpy())
        return dataset
