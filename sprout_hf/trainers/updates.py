"""A recipe's training step: TRL's own loss on each micro-batch, weighted so that they add up to the update's mean.

Micro-batches are split by token count, so `micro_batch_tokens` sets the memory used, and the result does not depend on
how the rows of an update are divided among batches and ranks. Each mean has a unit, such as "rows" or "labels", which
names what it is a mean over. A micro-batch is weighted by its share of that unit.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import ClassVar

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollator, PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import EvalLoopOutput, has_length
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.data.records import Row
from sprout_hf.data.tokenization import IGNORE
from sprout_hf.engine.batching import balanced_groups, common_prefix_length, similar_groups
from sprout_hf.engine.forward import shares_prefixes
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.engine.workers import count_workers
from sprout_hf.isolation import overriding
from sprout_hf.loading.models import CausalLM
from sprout_hf.trainers.configs import Metrics, RecipeConfig, RecipeFlowCallback, TrainerSettings
from sprout_hf.trainers.tokens import WEIGHTS

Batch = dict[str, Tensor]
Counts = dict[str, float]  # how many of each unit a micro-batch holds
Terms = dict[str, Tensor]  # a loss as a sum of means, keyed by the unit of each

ROWS = "rows"  # the key under which a batch carries its uncollated rows
WHOLE_BATCHES = 2**62  # as `micro_batch_tokens`: each batch is one pass, as in TRL
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


@dataclass
class Rows:
    """Wraps a list of rows, so that accelerate and `Trainer` pass it on without looking inside."""

    rows: list[Row]


@dataclass
class RowKeepingCollator:
    """A collator that also hands on the rows, from which the micro-batches are collated."""

    collator: DataCollator

    def __call__(self, rows: list[Row]) -> dict[str, Tensor | Rows]:
        return {**self.collator(rows), ROWS: Rows(rows)}


@dataclass(frozen=True)
class MicroBatch:
    """The collated rows of one forward and backward pass."""

    batch: Batch
    counts: Counts  # empty for a filler that only keeps the ranks in step
    weights: Tensor | None = None  # one for each label, or in preference pairs, for each chosen label
    replay: bool = False

    def weighted_mean(self, values: Tensor) -> Tensor:
        if self.weights is None:
            return values.mean()
        return (values * self.weights.to(values.device)).sum() / self.weights.sum()


def plan_micro_batches(
    rows: list[Row], token_columns: Sequence[str], budget: float, padded: bool, sharing: int
) -> list[list[Row]]:
    """Divide the rows of an update into micro-batches of about `budget` tokens.

    Args:
        token_columns: The columns whose lengths add up to what a row costs.
        padded: Whether a micro-batch is padded to its longest row. Rows of similar length then go together.
        sharing: How many sequences of each row begin with the rows' common prefix, which is computed only once.
    """
    sizes = [sum(len(row.get(name) or ()) for name in token_columns) or 1 for row in rows]
    budget = int(min(budget, sum(sizes) + 1))
    if sharing:
        common = common_prefix_length([row[token_columns[0]] for row in rows])
        sizes = [max(1, size - common * sharing) for size in sizes]
        budget = max(budget - common, -(-budget // 2))
    groups = similar_groups(sizes, budget) if padded else balanced_groups(sizes, budget)
    return [[rows[index] for index in sorted(group)] for group in groups]


def count(inputs: Batch, rows: int, paired: bool, weights: Tensor | None) -> Counts:
    """Count each unit in a model's inputs. In a batch of preference pairs, the chosen sequences come first."""
    labels = (inputs["labels"][:, 1:] != IGNORE).sum(1)
    chosen = int(labels[: rows if paired else None].sum())
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    tokens = inputs["labels"].numel() if mask is None else int(mask.sum())
    sequences = int((positions == 0).sum()) if mask is None and positions is not None else len(labels)
    return {
        "rows": rows,
        "labels": int(labels.sum()),
        "chosen": chosen,
        "rejected": int(labels.sum()) - chosen,
        "weight": chosen if weights is None else float(weights.double().sum()),
        "tokens": tokens - sequences,  # a sequence's last token is only a target
        "num_tokens": tokens,  # as TRL counts them
    }


def total_over_ranks(counts: list[Counts]) -> Counts:
    total: Counter[str] = Counter()
    for micro_batch_counts in gather_object(counts):
        total.update(micro_batch_counts)
    return defaultdict(float, total)


class Means:
    """Combines per-micro-batch means into the mean of the whole update, weighted by token or row count."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._counts: list[Counts] = []

    @property
    def micro_batches(self) -> int:
        return len(self._counts)

    def add(self, counts: Counts, means: dict[tuple[str, str], float]) -> None:
        """Add one micro-batch's `means`, keyed by name and unit. Means that share a name are summed in the result."""
        self._counts.append(counts)
        for (name, unit), mean in means.items():
            if counts.get(unit):
                self._sums[name, unit] += mean * counts[unit]

    def over_ranks(self) -> dict[str, float]:
        totals, result = total_over_ranks(self._counts), defaultdict[str, float](float)
        for (name, unit), total in gather_object(list(self._sums.items())):
            result[name] += total / totals[unit]
        return dict(result)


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
    schedule: RecipeFlowCallback
    replay_dataset: Dataset | None

    def model_inputs(self, batch: Batch) -> Batch:
        """Return the inputs that the model gets for a collated batch."""
        raise NotImplementedError

    def count(self, batch: Batch, rows: int, weights: Tensor | None) -> Counts:
        return count(self.model_inputs(batch), rows, self.paired, weights)

    def gather_locally(self, values: Tensor) -> Tensor:
        """Stand in for TRL's gathering of metrics, which `Means` does, as the ranks' micro-batches differ in size."""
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
        sharing = (1 + self.paired) * (not padded and shares_prefixes(self.model))
        return plan_micro_batches(list(chain(*batches)), self.token_columns, self.micro_batch_budget(), padded, sharing)

    def _micro_batches(self, batches: Sequence[list[Row]]) -> list[MicroBatch]:
        """Collate this rank's micro-batches, and add fillers so that every rank has the same number."""
        micro_batches = []
        for rows in self.cut(batches):
            batch = self.data_collator(rows)
            weights = torch.tensor(list(chain(*(row[WEIGHTS] for row in rows)))) if WEIGHTS in rows[0] else None
            counts = self.count(batch, len(rows), weights)
            if self.args.average_over == "batch" and self.paired:
                counts |= {unit: 1 for unit in counts if not unit.endswith("tokens")}
            micro_batches.append(MicroBatch(batch, counts, weights))
        for _ in range(max(gather_object([len(micro_batches)])) - len(micro_batches)):
            filler = [*islice(chain(*batches), 1)] or [self.train_dataset[0]]
            micro_batches.append(MicroBatch(self.data_collator(filler), {}))
        return micro_batches

    def _replay_micro_batch(self, dataset: Dataset, windows: list[int]) -> MicroBatch:
        indices = windows[self.args.process_index :: self.args.world_size]
        batch = DataCollatorForLanguageModeling(pad_token_id=0)([dataset[index] for index in indices or [0]])
        tokens = count(batch, len(indices), False, None)["tokens"] if indices else 0
        return MicroBatch(batch, {"replay": tokens, "tokens": tokens}, replay=True)

    def _measure(
        self, micro_batch: MicroBatch, means: Means, compute_loss: Callable, model: nn.Module, inputs: Batch
    ) -> Terms:
        """Return the loss terms of one micro-batch, and add them and TRL's metrics to `means`."""
        if micro_batch.replay:
            terms, name = {"replay": model(**inputs, fused_lm_head=True).loss}, "replay_loss"
        else:
            with (
                overriding(self.accelerator, gather=self.gather_locally, gather_for_metrics=self.gather_locally),
                self.patch.expecting(None if self.paired else micro_batch.weights),
                _fused_outputs(model) as outputs,
            ):
                loss = compute_loss(model, inputs)
            terms, name = self.loss_terms(loss, outputs[0], micro_batch) if outputs else {"rows": loss}, "loss"
        metrics = {(key, self.metric_units.get(key, "rows")): value for key, value in self.take_metrics().items()}
        means.add(micro_batch.counts, {(name, unit): term.item() for unit, term in terms.items()} | metrics)
        return terms

    def accumulate(self, model: nn.Module, batches: Sequence[list[Row]], replay: Sequence[int] = ()) -> Metrics:
        """Accumulate the gradient of one update, and return its metrics.

        `batches` holds this rank's rows, and `replay` holds the indices into `replay_dataset` for all ranks.
        """
        model.train()
        micro_batches, means, args = self._micro_batches(batches), Means(), self.args
        if replay and self.replay_dataset is not None:
            micro_batches.append(self._replay_micro_batch(self.replay_dataset, list(replay)))
        totals = total_over_ranks([micro_batch.counts for micro_batch in micro_batches])
        # DDP averages the ranks' gradients.
        scales = {unit: args.world_size / total for unit, total in totals.items() if total}
        local_weight = sum(micro_batch.counts.get("weight", 0) for micro_batch in micro_batches)
        if local_weight and not args.average_tokens_across_devices:
            scales["weight"] = 1 / local_weight
        scales["replay"] = scales.get("replay", 0) * args.replay_weight

        def scaled_loss(
            micro_batch: MicroBatch, compute_loss: Callable, model: nn.Module, inputs: Batch, **_: object
        ) -> Tensor:
            terms = self._measure(micro_batch, means, compute_loss, model, inputs)
            scaled = [term * (micro_batch.counts.get(unit, 0) * scales.get(unit, 0)) for unit, term in terms.items()]
            return torch.stack(scaled).sum()

        for micro_batch in micro_batches:
            self.accelerator.sync_gradients = last = micro_batch is micro_batches[-1]
            loss = partial(scaled_loss, micro_batch, self.compute_loss)
            with (
                nullcontext() if last else self.accelerator.no_sync(model),
                overriding(self, compute_loss=loss, current_gradient_accumulation_steps=1),
            ):
                super().training_step(model, micro_batch.batch)
        return means.over_ranks() | {name: totals[name] for name in ("tokens", "num_tokens")}

    # Overrides of `Trainer`'s loop

    def get_train_dataloader(self) -> DataLoader:
        with self._keeping_rows():
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        with self._keeping_rows():
            return super().get_eval_dataloader(eval_dataset)

    @contextmanager
    def _keeping_rows(self) -> Iterator[None]:
        collator = RowKeepingCollator(self.data_collator) if self.settings.splits_updates else self.data_collator
        with overriding(self, data_collator=collator):  # `Trainer` has no argument for it
            yield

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
        self.schedule.step_started = time.perf_counter()
        torch.manual_seed(self.args.seed + int(self.state.epoch or 0))  # a sampler may draw an epoch's order from it
        samples, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches := [sample.pop(ROWS).rows for sample in samples if self.settings.splits_updates]:
            if self.args.train_sampling_strategy != "batch_rebalance":  # that sampler divides the rows itself
                batches[-1] = self._without_repeats(batches[-1], self.train_dataset)
            samples[-1][ROWS] = [Rows(rows) for rows in batches]
        return samples, None

    def seed_step(self) -> list[int]:
        """Seed the RNG from the step number, so that a resumed step repeats exactly. Return its replay row indices."""
        seeds, replay = np.random.default_rng([self.args.seed, self.state.global_step]), self.replay_dataset
        windows = [] if replay is None else seeds.integers(len(replay), size=self.args.replay_rows).tolist()
        torch.manual_seed(int(seeds.integers(2**31)) + self.args.process_index)
        return windows

    def training_step(self, model: nn.Module, inputs: dict, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not self.settings.splits_updates:
            return super().training_step(model, inputs, num_items_in_batch)
        loss = 0.0
        if batches := inputs.pop(ROWS, None):
            windows = self.seed_step()
            self.schedule.step = self.accumulate(model, [batch.rows for batch in batches], windows)
            loss = self.schedule.step.setdefault("loss", 0.0)
        return torch.tensor(loss, device=self.args.device)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._eval_means, self._eval_rows = Means(), getattr(dataloader, "dataset", None)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self.settings.resumes_exactly and output.metrics is not None:
            output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in self._eval_means.over_ranks().items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if not self.settings.splits_updates or not isinstance(inputs.get(ROWS), Rows):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        means, rows = self._eval_means, inputs.pop(ROWS).rows
        with torch.no_grad():
            for micro_batch in self._micro_batches([self._without_repeats(rows, self._eval_rows)]):
                self._measure(micro_batch, means, self.compute_loss, model, self._prepare_inputs(micro_batch.batch))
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
            super().log(logs | self.schedule.take_line(self.state.log_history) | scale, start_time)
        elif "train_runtime" not in logs:
            super().log({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)}, start_time)


@contextmanager
def _fused_outputs(model: nn.Module) -> Iterator[list[FusedCausalLMOutput]]:
    """Collect the fused outputs that `model` returns within the block."""
    outputs: list[FusedCausalLMOutput] = []

    def keep(module: nn.Module, inputs: tuple, output: object) -> None:
        if isinstance(output, FusedCausalLMOutput):
            outputs.append(output)

    with model.register_forward_hook(keep):
        yield outputs
