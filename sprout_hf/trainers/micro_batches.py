"""Divide an update into micro-batches, count what each holds, and combine their means into the update's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import DataCollator

from sprout_hf.engine.batching import balanced_groups, common_prefix_length, similar_groups
from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import IGNORE

Batch = dict[str, Tensor]
UnitCounts = dict[str, float]  # how many of each unit a micro-batch holds
Terms = dict[str, Tensor]  # a loss as a sum of means, keyed by the unit of each

ROWS = "rows"  # the key under which a batch carries its uncollated rows
WHOLE_BATCHES = 2**62  # as `micro_batch_tokens`: each batch is one pass, as in TRL


@dataclass
class KeptRows:
    """Wraps a list of rows, so that accelerate and `Trainer` pass it on without looking inside."""

    rows: list[Row]


@dataclass
class RowKeepingCollator:
    """A collator that also hands on the rows, from which the micro-batches are collated."""

    collator: DataCollator

    def __call__(self, rows: list[Row]) -> dict[str, Tensor | KeptRows]:
        return {**self.collator(rows), ROWS: KeptRows(rows)}


@dataclass(frozen=True)
class MicroBatch:
    """The collated rows of one forward and backward pass."""

    batch: Batch
    counts: UnitCounts  # empty for a filler that only keeps the ranks in step
    weights: Tensor | None = None  # one for each label, or in preference pairs, for each chosen label
    replay: bool = False

    def weighted_mean(self, values: Tensor) -> Tensor:
        if self.weights is None:
            return values.mean()
        return (values * self.weights.to(values.device)).sum() / self.weights.sum()

    def share_of_update(self, terms: Terms, scales: dict[str, float]) -> Tensor:
        """Return this micro-batch's part of the update's loss. `scales` says what one of each unit weighs in it."""
        scaled = [term * (self.counts.get(unit, 0) * scales.get(unit, 0)) for unit, term in terms.items()]
        return torch.stack(scaled).sum()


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
        budget = max(budget - common, (budget + 1) // 2)
    groups = similar_groups(sizes, budget) if padded else balanced_groups(sizes, budget)
    return [[rows[index] for index in sorted(group)] for group in groups]


def count(inputs: Batch, rows: int, paired: bool, weights: Tensor | None) -> UnitCounts:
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


def total_over_ranks(counts: list[UnitCounts]) -> UnitCounts:
    total: Counter[str] = Counter()
    for micro_batch_counts in gather_object(counts):
        total.update(micro_batch_counts)
    return defaultdict(float, total)


class Means:
    """Combines per-micro-batch means into the mean of the whole update, weighted by token or row count."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], float] = defaultdict(float)
        self._counts: list[UnitCounts] = []

    @property
    def micro_batches(self) -> int:
        return len(self._counts)

    def add(self, counts: UnitCounts, means: dict[tuple[str, str], float]) -> None:
        """Add one micro-batch's `means`, keyed by name and unit. Means that share a name are summed in the result."""
        self._counts.append(counts)
        for (name, unit), mean in means.items():
            if counts.get(unit):
                self._sums[name, unit] += mean * counts[unit]

    def over_ranks(self) -> dict[str, float]:
        totals = total_over_ranks(self._counts)
        result: dict[str, float] = defaultdict(float)
        for (name, unit), total in gather_object(list(self._sums.items())):
            result[name] += total / totals[unit]
        return dict(result)
