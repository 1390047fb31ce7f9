"""The order of the rows, and what one update holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sprout_hf.data.encoding import Document
from sprout_hf.runs.examples import read_tokens


@dataclass(frozen=True)
class Item:
    """A row's documents, which always share a micro-batch."""

    documents: tuple[Document, ...]
    index: int
    replay: bool = False

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))


@dataclass(frozen=True)
class Totals:
    """The denominators of a whole update, over all processes, so that its micro-batches simply add up."""

    rows: int
    weight: float  # of the answers' tokens; in a pair, the chosen one's
    replay_weight: float

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Totals":
        weights = np.array([item.documents[0].weights.sum(dtype=np.float64) for item in items])
        replay = np.array([item.replay for item in items])
        return cls(int((~replay).sum()), float(weights[~replay].sum()), float(weights[replay].sum()))


def read_items(dataset: Any, indices: Sequence[int], replay: bool = False) -> list[Item]:
    rows = zip(indices, read_tokens(dataset, indices), strict=True)
    return [Item(tuple(sequence.document() for sequence in row), int(index), replay) for index, row in rows]


@dataclass
class Batches:
    """Stands in for a `DataLoader`, with batches of row indices.

    The order depends only on the seed and the epoch, so a resume is exact. Every process gets every batch and takes
    its share of it later, so no row is repeated to even out the last one.
    """

    dataset: Any
    size: int
    seed: int
    drop_last: bool = False
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.dataset) // self.size if self.drop_last else -(-len(self.dataset) // self.size)

    def __iter__(self) -> Iterator[np.ndarray]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.dataset))
        return (order[batch * self.size : (batch + 1) * self.size] for batch in range(self.skipped, len(self)))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skip(self, batches: int) -> "Batches":
        return replace(self, skipped=batches)
