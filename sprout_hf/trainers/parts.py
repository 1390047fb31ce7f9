"""An update in parts: what each part counts for, and means over all of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from accelerate.utils import gather_object
from torch import Tensor
from transformers import DataCollator

from sprout_hf.data.encoding import IGNORE
from sprout_hf.data.records import Row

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
