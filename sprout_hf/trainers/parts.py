"""An update in parts: what each part counts for, and means over all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from accelerate.utils import gather_object
from torch import Tensor
from transformers import DataCollator

from sprout_hf.data.encoding import IGNORE
from sprout_hf.data.records import Row
from sprout_hf.engine.grouping import balanced_groups, similar_groups
from sprout_hf.engine.prefixes import common_prefix_length

Batch = dict[str, Tensor]
Counts = dict[str, float]  # by unit: how much of it a part holds

ROWS = "rows"


@dataclass
class Rows:
    """Not a list, so that accelerate and `Trainer` pass it on without looking inside."""

    rows: list[Row]


@dataclass
class KeepingRows:
    """A collator that also hands on the rows, from which the parts are collated."""

    collator: DataCollator

    def __call__(self, rows: list[Row]) -> dict[str, Tensor | Rows]:
        return {**self.collator(rows), ROWS: Rows(rows)}


@dataclass(frozen=True)
class Part:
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
    def parts(self) -> int:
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
