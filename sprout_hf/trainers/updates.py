"""A recipe's training step: TRL's own loss on each micro-batch, weighted so that they add up to the update's mean.

Micro-batches are split by token count, so `micro_batch_tokens` sets the memory used, and the result does not depend on
how the rows of an update are divided among batches and ranks. Each mean has a unit, such as "rows" or "labels", which
names what it is a mean over. A micro-batch is weighted by its share of that unit.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import ClassVar, cast

import numpy as np
import torch
from accelerate.utils import DistributedType, gather_object
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import EvalLoopOutput, RemoveColumnsCollator, has_length
from transformers.training_args import OptimizerNames
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.engine.forward import shares_prefixes
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.engine.workers import count_workers
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.tokenization.rows import Row
from sprout_hf.trainers.columns import WEIGHTS
from sprout_hf.trainers.configs import Metrics, RecipeConfig, RecipeFlowCallback, TrainerSettings
from sprout_hf.trainers.micro_batches import (
    ROWS,
    WHOLE_BATCHES,
    Batch,
    KeptRows,
    Means,
    MicroBatch,
    RowKeepingCollator,
    Terms,
    UnitCounts,
    count,
    plan_micro_batches,
    total_over_ranks,
)
from sprout_hf.utils.isolation import overriding

_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


class MicroBatchTrainer(Trainer):
    """A trainer that runs each update as micro-batches. With TRL's own config, it leaves the work to TRL."""

    paired: ClassVar[bool] = True  # whether each row is a preference pair
    token_columns: ClassVar[tuple[str, ...]]  # their lengths add up to about what a row costs
    # The units of those of TRL's metrics that are not means over rows.
    metric_units: ClassVar[dict[str, str]] = {
        "entropy": "labels",
        "mean_token_accuracy": "chosen",
        "logits/chosen": "chosen",
        "logits/rejected": "rejected",
    }

    args: RecipeConfig
    model: CausalLM
    processing_class: PreTrainedTokenizerBase
    train_dataset: Dataset
    eval_dataset: Dataset | dict[str, Dataset] | None
    _metrics: dict[str, defaultdict[str, list[float]]]
    settings: TrainerSettings
    patch: ForwardPatch
    flow: RecipeFlowCallback
    grad_norm: Tensor | float = 0.0  # of the latest step, before clipping
    replay_dataset: Dataset | None
    # Takes a tokenized row and the epoch, and returns the row that a recipe trains on. A `RunCallback` may set it.
    augment: Callable[[Row, int], Row] = staticmethod(lambda row, epoch: row)
    # Returns a batch's mean loss by row, to train on in place of TRL's. A `RunCallback` may set it, for one process.
    training_loss: Callable[[Batch], Tensor] | None = None

    def model_inputs(self, batch: Batch) -> Batch:
        """Return the inputs that the model gets for a collated batch."""
        raise NotImplementedError

    def count(self, batch: Batch, rows: int, weights: Tensor | None) -> UnitCounts:
        return count(self.model_inputs(batch), rows, self.paired, weights)

    def gather_locally(self, values: Tensor) -> Tensor:
        """Skip TRL's gathering of metrics. `Means` combines the ranks later, since their micro-batches differ."""
        return torch.atleast_1d(values)

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, micro_batch: MicroBatch) -> Terms:
        """Split TRL's loss on a micro-batch into terms by unit, given the model output that it came from."""
        return {"rows": loss}

    def take_metrics(self) -> Metrics:
        """Return and clear the metrics that TRL has recorded since the last call."""
        recorded = self._metrics["train" if self.model.training else "eval"]
        metrics = {name: values[-1] for name, values in recorded.items() if name != "num_tokens"}
        recorded.clear()
        return metrics

    def micro_batch_budget(self) -> float:
        """Return how many tokens one call of TRL's loss may take.

        That is one chunk for each worker thread, or no limit if the patch keeps no activations between chunks.
        """
        if self.patch.fallback_reason:
            return self.patch.head.chunk_tokens
        if self.patch.grad_output or not torch.is_grad_enabled():
            return float("inf")
        return self.patch.head.chunk_tokens * count_workers(self.model)

    # Micro-batches

    @property
    def keeps_batches(self) -> bool:
        has_router_loss = getattr(self, "aux_loss_enabled", False)  # MoE routers balance over a batch
        return self.args.keeps_batches or has_router_loss or self.micro_batch_budget() == WHOLE_BATCHES

    def cut(self, batches: Sequence[list[Row]]) -> list[list[Row]]:
        """Regroup the rows of an update's batches into micro-batches, unless each batch has to stay whole."""
        if self.keeps_batches:
            return [rows for rows in batches if rows]
        padded = bool(self.patch.fallback_reason)
        sharing = 0
        if not padded and shares_prefixes(self.model):
            sharing = 2 if self.paired else 1
        return plan_micro_batches(list(chain(*batches)), self.token_columns, self.micro_batch_budget(), padded, sharing)

    def _collate(self, groups: Sequence[list[Row]]) -> list[MicroBatch]:
        """Collate this rank's micro-batches, and add fillers so that every rank has the same number."""
        micro_batches = []
        for rows in groups:
            batch = self.data_collator(rows)
            weights = None
            if WEIGHTS in rows[0]:
                weights = torch.tensor([weight for row in rows for weight in row[WEIGHTS]])
            counts = self.count(batch, len(rows), weights)
            if self.args.average_over == "batch" and self.paired:
                counts |= {unit: 1 for unit in counts if not unit.endswith("tokens")}
            micro_batches.append(MicroBatch(batch, counts, weights))
        most = max(gather_object([len(micro_batches)]))
        while len(micro_batches) < most:
            filler = groups[0][0] if groups else self.train_dataset[0]
            micro_batches.append(MicroBatch(self.data_collator([filler]), {}))
        return micro_batches

    def _replay_micro_batch(self, dataset: Dataset, windows: list[int]) -> MicroBatch:
        indices = windows[self.args.process_index :: self.args.world_size]
        batch = DataCollatorForLanguageModeling(pad_token_id=0)([dataset[index] for index in indices or [0]])
        tokens = count(batch, len(indices), False, None)["tokens"] if indices else 0
        return MicroBatch(batch, {"replay": tokens, "tokens": tokens}, replay=True)

    def _measure(self, model: nn.Module, inputs: Batch, micro_batch: MicroBatch, means: Means) -> Terms:
        """Return the loss terms of one micro-batch, and add them and TRL's metrics to `means`."""
        if micro_batch.replay:
            loss_name = "replay_loss"
            terms = {"replay": model(**inputs, fused_lm_head=True).loss}
        elif self.training_loss and model.training:
            loss_name = "loss"
            terms = {"rows": self.training_loss(inputs)}
        else:
            loss_name = "loss"
            with (
                # TRL calls the accelerator from inside its loss, so there is no method of the trainer to override.
                overriding(self.accelerator, gather=self.gather_locally, gather_for_metrics=self.gather_locally),
                self.patch.expecting(None if self.paired else micro_batch.weights),
                _fused_outputs(model) as outputs,
            ):
                loss = cast(Tensor, self.compute_loss(model, inputs))
            terms = self.loss_terms(loss, outputs[0], micro_batch) if outputs else {"rows": loss}

        values = {(loss_name, unit): term.item() for unit, term in terms.items()}
        for name, value in self.take_metrics().items():
            values[name, self.metric_units.get(name, "rows")] = value
        means.add(micro_batch.counts, values)
        return terms

    # An update

    def accumulate(self, model: nn.Module, batches: Sequence[list[Row]], replay: Sequence[int] = ()) -> Metrics:
        """Accumulate the gradient of one update, and return its metrics.

        `batches` holds this rank's rows, and `replay` holds the indices into `replay_dataset` for all ranks.
        """
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer has modes too
            self.optimizer.train()  # type: ignore[union-attr]
        return self.accumulate_groups(model, self.cut(batches), replay)

    def accumulate_groups(self, model: nn.Module, groups: Sequence[list[Row]], replay: Sequence[int] = ()) -> Metrics:
        """Run each group of rows as one micro-batch, forward and backward, and return the metrics of them all."""
        args = self.args
        micro_batches = self._collate(groups)
        if replay and self.replay_dataset is not None:
            micro_batches.append(self._replay_micro_batch(self.replay_dataset, list(replay)))

        # What one of each unit weighs in the update. DDP averages the ranks' gradients, which `world_size` undoes.
        totals = total_over_ranks([micro_batch.counts for micro_batch in micro_batches])
        scales = {unit: args.world_size / total for unit, total in totals.items() if total}
        local_weight = sum(micro_batch.counts.get("weight", 0) for micro_batch in micro_batches)
        if local_weight and not args.average_tokens_across_devices:
            scales["weight"] = 1 / local_weight
        scales["replay"] = scales.get("replay", 0) * args.replay_weight

        means = Means()
        offloading = getattr(self, "maybe_activation_offload_context", nullcontext())  # TRL's ORPO has none
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            self.accelerator.sync_gradients = is_last
            syncing = nullcontext() if is_last else self.accelerator.no_sync(model)
            context_parallel, inputs = self._prepare_context_parallel_inputs(model, micro_batch.batch)
            with syncing, offloading, context_parallel():
                with self.compute_loss_context_manager():
                    terms = self._measure(model, self._prepare_inputs(inputs), micro_batch, means)
                self._backward(micro_batch.share_of_update(terms, scales))
            del terms  # or the nodes of its graph would outlive the next forward pass
        return means.over_ranks() | {name: totals[name] for name in ("tokens", "num_tokens")}

    def _backward(self, loss: Tensor) -> None:
        """Run the backward pass as `Trainer.training_step` does, for a loss that is already scaled."""
        args = self.args
        if args.torch_empty_cache_steps and self.state.global_step % args.torch_empty_cache_steps == 0:
            clear_device_cache()
            if torch.backends.mps.is_available() and hasattr(torch.mps, "clear_graph_cache"):
                torch.mps.clear_graph_cache()
        options: dict[str, float | bool] = {}
        if args.optim in (OptimizerNames.LOMO, OptimizerNames.ADALOMO):  # they update the weights during this pass
            options["learning_rate"] = self._get_learning_rate()
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            options["scale_wrt_gas"] = False
        self.accelerator.backward(loss, **options)

    # Overrides of `Trainer`'s loop

    def get_train_dataloader(self) -> DataLoader:
        return self._keeping_rows(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        return self._keeping_rows(super().get_eval_dataloader(eval_dataset))

    def _keeping_rows(self, loader: DataLoader) -> DataLoader:
        """Make each batch of a recipe's `loader` carry its rows."""
        if not self.settings.splits_updates:
            return loader
        inner = getattr(loader, "base_dataloader", loader)  # accelerate wraps PyTorch's loader
        collator = RowKeepingCollator(self.data_collator)
        if isinstance(inner.collate_fn, RemoveColumnsCollator):  # a stream's unused columns are removed first
            inner.collate_fn.data_collator = collator
        else:
            inner.collate_fn = collator
        return loader

    def _without_repeats(self, rows: list[Row], dataset: object) -> list[Row]:
        """Drop the repeated rows with which accelerate fills the ranks' last batches, or they would count twice."""
        args = self.args
        evened_out = args.world_size > 1 and self.accelerator.even_batches and not args.dataloader_drop_last
        last = self.accelerator.gradient_state.end_of_dataloader and has_length(dataset)
        if not (evened_out and last) or args.average_over == "batch":
            return rows
        real = len(dataset) % (len(rows) * args.world_size)  # type: ignore[arg-type]
        return rows[: max(0, real - args.process_index * len(rows))] if real else rows

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Tensor | int | None]:
        """Fetch the batches of one update, and put all of their rows in the last, for `training_step` to train on."""
        if not self.settings.resumes_exactly:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self.flow.step_started = time.perf_counter()
        torch.manual_seed(self.args.seed + int(self.state.epoch or 0))  # a sampler may draw an epoch's order from it
        samples, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if samples and self.settings.splits_updates:
            batches = [sample.pop(ROWS).rows for sample in samples]
            if self.args.train_sampling_strategy != "batch_rebalance":  # that sampler divides the rows itself
                batches[-1] = self._without_repeats(batches[-1], self.train_dataset)
            samples[-1][ROWS] = [KeptRows(rows) for rows in batches]
        return samples, None

    def seed_step(self) -> list[int]:
        """Seed the RNG from the step number, so that a resumed step repeats exactly. Return its replay row indices."""
        seeds = np.random.default_rng([self.args.seed, self.state.global_step])
        windows = []
        if self.replay_dataset is not None:
            windows = seeds.integers(len(self.replay_dataset), size=self.args.replay_rows).tolist()
        torch.manual_seed(int(seeds.integers(2**31)) + self.args.process_index)
        return windows

    def training_step(self, model: nn.Module, inputs: dict, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not self.settings.splits_updates:
            return super().training_step(model, inputs, num_items_in_batch)
        batches = inputs.pop(ROWS, None)
        if not batches:  # this batch's rows were moved into the update's last batch
            return torch.tensor(0.0, device=self.args.device)
        windows = self.seed_step()
        rows = [[self.augment(row, int(self.state.epoch or 0)) for row in batch.rows] for batch in batches]
        self.flow.step_metrics = self.accumulate(model, rows, windows)
        loss = self.flow.step_metrics.setdefault("loss", 0.0)
        return torch.tensor(loss, device=self.args.device)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | float:
        """Keep the norm that `Trainer` takes in each step, since it hands that to no callback."""
        norm = super()._get_grad_norm(model, grad_norm)
        self.grad_norm = 0.0 if norm is None else norm  # DeepSpeed may not know it
        return norm

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._eval_means = Means()
        self._eval_rows = getattr(dataloader, "dataset", None)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self.settings.resumes_exactly and output.metrics is not None:
            output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in self._eval_means.over_ranks().items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if not self.settings.splits_updates or not isinstance(inputs.get(ROWS), KeptRows):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        rows = self._without_repeats(inputs.pop(ROWS).rows, self._eval_rows)
        with torch.no_grad():
            for micro_batch in self._collate(self.cut([rows])):
                self._measure(model, self._prepare_inputs(micro_batch.batch), micro_batch, self._eval_means)
        if prediction_loss_only:
            return None, None, None
        predictions = super().prediction_step(model, inputs, False, ignore_keys)  # for `compute_metrics`
        self.take_metrics()
        return predictions

    def log(self, logs: Metrics, start_time: float | None = None) -> None:
        """Log a recipe's metrics, which match between a resumed and an unbroken run but for `tokens_per_second`."""
        if not self.settings.resumes_exactly:
            super().log(logs, start_time)
        elif "loss" in logs:
            scale = {"loss_scale": self.accelerator.scaler.get_scale()} if self.args.fp16 else {}
            super().log(logs | self.flow.take_line(self.state.log_history) | scale, start_time)
        elif "train_runtime" not in logs:
            super().log({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)}, start_time)


@contextmanager
def _fused_outputs(model: nn.Module) -> Iterator[list[FusedCausalLMOutput]]:
    """Collect the fused outputs that `model` returns within the block.

    TRL's `compute_loss` cannot return them: with `return_outputs`, it runs the model again to make logits.
    """
    outputs: list[FusedCausalLMOutput] = []

    def keep(module: nn.Module, inputs: tuple, output: object) -> None:
        if isinstance(output, FusedCausalLMOutput):
            outputs.append(output)

    with model.register_forward_hook(keep):
        yield outputs
