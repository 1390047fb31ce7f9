"""A recipe's step: TRL's own loss on each micro-batch, weighted so that they add up to the whole update's."""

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
from sprout_hf.engine.patch import ForwardPatch, count_workers
from sprout_hf.isolation import overriding
from sprout_hf.loading.models import CausalLM
from sprout_hf.trainers.configs import Metrics, RecipeConfig, Schedule, TrainerSettings
from sprout_hf.trainers.tokens import WEIGHTS

Batch = dict[str, Tensor]
Counts = dict[str, float]  # by unit: how much of it a part holds

ROWS = "rows"

Terms = dict[str, Tensor]  # a loss, as a sum of means, each under the unit that it is a mean over

_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


@dataclass
class Rows:
    """Not a list, so that accelerate and `Trainer` pass it on without looking inside."""

    rows: list[Row]


@dataclass
class RowKeepingCollator:
    """A collator that also hands on the rows, from which the parts are collated."""

    collator: DataCollator

    def __call__(self, rows: list[Row]) -> dict[str, Tensor | Rows]:
        return {**self.collator(rows), ROWS: Rows(rows)}


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    counts: Counts  # all zero for one that only keeps the ranks in step
    weights: Tensor | None = None  # one for each label; in pairs, of the chosen sides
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
        padded: Whether a micro-batch is padded to its longest row. Rows of like length then go together.
        sharing: How many sequences of each row share the start that all rows have, which is computed only once.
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
    """From a model's inputs. In pairs, the chosen sides come first."""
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
    for own in gather_object(counts):
        total.update(own)
    return defaultdict(float, total)


class Means:
    """A part's mean counts by its share of the unit that it is a mean over, so the parts give the whole's mean."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._counts: list[Counts] = []

    @property
    def micro_batches(self) -> int:
        return len(self._counts)

    def add(self, counts: Counts, means: dict[tuple[str, str], float]) -> None:
        """`means` go by name and unit. Those of one name add up."""
        self._counts.append(counts)
        for (name, unit), mean in means.items():
            if counts.get(unit):
                self._sums[name, unit] += mean * counts[unit]

    def over_ranks(self) -> dict[str, float]:
        totals, result = total_over_ranks(self._counts), defaultdict[str, float](float)
        for (name, unit), total in gather_object(list(self._sums.items())):
            result[name] += total / totals[unit]
        return dict(result)


# The recipes' step: TRL's own loss on parts of an update, weighted so that they add up to the whole update's mean.
#
# The parts are cut by tokens, so `micro_batch_tokens` sets the memory, and how an update's rows are divided among
# batches and ranks makes no difference to the result.


class MicroBatchTrainer(Trainer):
    """Under TRL's own config, every method here leaves the work to TRL."""

    paired: ClassVar[bool] = True
    token_columns: ClassVar[tuple[str, ...]]  # together, about what a row costs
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
    schedule: Schedule
    replay_dataset: Dataset | None

    def model_inputs(self, batch: Batch) -> Batch:
        """What the model gets for a collator's batch."""
        raise NotImplementedError

    def count(self, batch: Batch, rows: int, weights: Tensor | None) -> Counts:
        return count(self.model_inputs(batch), rows, self.paired, weights)

    def gather_locally(self, values: Tensor) -> Tensor:
        """TRL gathers each metric over the ranks, whose parts differ in size. `Means` does that instead."""
        return torch.atleast_1d(values)

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, micro_batch: MicroBatch) -> Terms:
        """From TRL's loss on a part, and the model's output that it came from."""
        return {"rows": loss}

    def take_metrics(self) -> Metrics:
        """What TRL has noted for its log since the last call."""
        noted = self._metrics["train" if self.model.training else "eval"]
        metrics = {name: values[-1] for name, values in noted.items() if name != "num_tokens"}
        noted.clear()
        return metrics

    def micro_batch_budget(self) -> float:
        """Enough for a micro-batch in each lane, or any number where the seam frees each micro-batch by itself."""
        if self.patch.fallback_reason:
            return self.patch.head.chunk_tokens
        if self.patch.grad_output or not torch.is_grad_enabled():
            return float("inf")
        return self.patch.head.chunk_tokens * count_workers(self.model)

    # Parts

    def cut(self, batches: Sequence[list[Row]]) -> list[list[Row]]:
        if self.args.keeps_batches or getattr(self, "aux_loss_enabled", False):  # routers balance over a batch
            return [rows for rows in batches if rows]
        padded = bool(self.patch.fallback_reason)
        sharing = (1 + self.paired) * (not padded and shares_prefixes(self.model))
        return plan_micro_batches(list(chain(*batches)), self.token_columns, self.micro_batch_budget(), padded, sharing)

    def _micro_batches(self, batches: Sequence[list[Row]]) -> list[MicroBatch]:
        """As many on every rank."""
        micro_batches = []
        for rows in self.cut(batches):
            batch = self.data_collator(rows)
            weights = torch.tensor(list(chain(*(row[WEIGHTS] for row in rows)))) if WEIGHTS in rows[0] else None
            counts = self.count(batch, len(rows), weights)
            if self.args.average_over == "batch" and self.paired:
                counts |= {unit: 1 for unit in counts if not unit.endswith("tokens")}
            micro_batches.append(MicroBatch(batch, counts, weights))
        for _ in range(max(gather_object([len(micro_batches)])) - len(micro_batches)):
            micro_batches.append(
                MicroBatch(self.data_collator([*islice(chain(*batches), 1)] or [self.train_dataset[0]]), {})
            )
        return micro_batches

    def _replay_micro_batch(self, dataset: Dataset, windows: list[int]) -> MicroBatch:
        own = windows[self.args.process_index :: self.args.world_size]
        batch = DataCollatorForLanguageModeling(pad_token_id=0)([dataset[index] for index in own or [0]])
        tokens = count(batch, len(own), False, None)["tokens"] if own else 0
        return MicroBatch(batch, {"replay": tokens, "tokens": tokens}, replay=True)

    def _measure(
        self, micro_batch: MicroBatch, means: Means, compute_loss: Callable, model: nn.Module, inputs: Batch
    ) -> Terms:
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
        """Add one update's gradient, from this rank's `batches` and all ranks' windows of `replay_dataset`."""
        model.train()
        micro_batches, means, args = self._micro_batches(batches), Means(), self.args
        if replay and self.replay_dataset is not None:
            micro_batches.append(self._replay_micro_batch(self.replay_dataset, list(replay)))
        totals = total_over_ranks([micro_batch.counts for micro_batch in micro_batches])
        # DDP averages the ranks' gradients.
        scales = {unit: args.world_size / total for unit, total in totals.items() if total}
        if not args.average_tokens_across_devices and (
            own := sum(micro_batch.counts.get("weight", 0) for micro_batch in micro_batches)
        ):
            scales["weight"] = 1 / own
        scales["replay"] = scales.get("replay", 0) * args.replay_weight

        def share(
            micro_batch: MicroBatch, compute_loss: Callable, model: nn.Module, inputs: Batch, **_: object
        ) -> Tensor:
            terms = self._measure(micro_batch, means, compute_loss, model, inputs)
            return torch.stack(
                [v * (micro_batch.counts.get(unit, 0) * scales.get(unit, 0)) for unit, v in terms.items()]
            ).sum()

        for micro_batch in micro_batches:
            self.accelerator.sync_gradients = last = micro_batch is micro_batches[-1]
            loss = partial(share, micro_batch, self.compute_loss)
            with (
                nullcontext() if last else self.accelerator.no_sync(model),
                overriding(self, compute_loss=loss, current_gradient_accumulation_steps=1),
            ):
                super().training_step(model, micro_batch.batch)
        return means.over_ranks() | {name: totals[name] for name in ("tokens", "num_tokens")}

    # `Trainer`'s loop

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
        """accelerate fills up the ranks' last batches with rows from the start, which would count twice."""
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
        """The update's last batch carries the rows of all."""
        if not self.settings.resumes_exactly:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self.schedule.step_started = time.perf_counter()
        torch.manual_seed(self.args.seed + int(self.state.epoch or 0))  # a sampler may draw an epoch's order from it
        samples, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches := [sample.pop(ROWS).rows for sample in samples if self.settings.splits_updates]:
            if self.args.train_sampling_strategy != "batch_rebalance":  # which shares out the rows by itself
                batches[-1] = self._without_repeats(batches[-1], self.train_dataset)
            samples[-1][ROWS] = [Rows(rows) for rows in batches]
        return samples, None

    def seed_step(self) -> list[int]:
        """Chance depends on the step alone, so that a step can be run again. The result is its windows of replay."""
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
        self._validation = Means(), getattr(dataloader, "dataset", None)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self.settings.resumes_exactly and output.metrics is not None:
            output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in self._validation[0].over_ranks().items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if not self.settings.splits_updates or not isinstance(inputs.get(ROWS), Rows):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        (means, dataset), rows = self._validation, inputs.pop(ROWS).rows
        with torch.no_grad():
            for micro_batch in self._micro_batches([self._without_repeats(rows, dataset)]):
                self._measure(micro_batch, means, self.compute_loss, model, self._prepare_inputs(micro_batch.batch))
        if prediction_loss_only:
            return None, None, None
        predictions = super().prediction_step(model, inputs, False, ignore_keys)  # for `compute_metrics`
        self.take_metrics()
        return predictions

    def log(self, logs: Metrics, start_time: float | None = None) -> None:
        """But for `tokens_per_second`, the log of a resumed run is that of an unbroken one."""
        if not self.settings.resumes_exactly:
            super().log(logs, start_time)
        elif "loss" in logs:
            scale = {"loss_scale": self.accelerator.scaler.get_scale()} if self.args.fp16 else {}
            super().log(logs | self.schedule.take_line(self.state.log_history) | scale, start_time)
        elif "train_runtime" not in logs:
            super().log({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)}, start_time)


@contextmanager
def _fused_outputs(model: nn.Module) -> Iterator[list[FusedCausalLMOutput]]:
    outputs: list[FusedCausalLMOutput] = []

    def keep(module: nn.Module, inputs: tuple, output: object) -> None:
        if isinstance(output, FusedCausalLMOutput):
            outputs.append(output)

    with model.register_forward_hook(keep):
        yield outputs
