"""A micro-batch's tokens as rows, with a prefix that documents share laid out once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sprout_hf.data.encoding import IGNORE, Document

_SHORTEST_PREFIX = 8  # a shorter one saves less than gathering its keys costs


def common_prefix_length(sequences: Sequence[ArrayLike]) -> int:
    """Count the positions at the start in which all `sequences` agree. A position may hold several numbers."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    length = min(map(len, arrays), default=0)
    for array in arrays[1:]:
        differing = np.nonzero(array[:length] != arrays[0][:length])[0]
        length = int(differing[0]) if len(differing) else length
    return length


def in_prefix_order(documents: Sequence[Document]) -> Iterator[tuple[int, int]]:
    """Each document's index, and how many positions it has in common with the one before.

    The targets must agree too, so that a shared row has one score.
    """
    tables = [np.stack([own.inputs, own.targets, _positions(own)], 1) for own in documents]
    previous = np.empty((0, 3))
    for index in sorted(range(len(tables)), key=lambda index: tables[index].tobytes()):
        table = tables[index]
        common = common_prefix_length([previous, table])
        yield index, common if common >= _SHORTEST_PREFIX else 0
        previous = table


class PrefixTree:
    """Without `share`, the documents lie end to end."""

    def __init__(self, documents: Sequence[Document], share: bool) -> None:
        self.shares = share
        self.paths = [np.empty(0, int)] * len(documents)  # the rows of each document
        self.branches: list[tuple[np.ndarray, int]] = []  # a path, and how many of its rows belong to earlier ones
        columns, path, rows = [], np.empty(0, int), 0
        for index, common in in_prefix_order(documents) if share else ((own, 0) for own in range(len(documents))):
            document = documents[index]
            self.paths[index] = path = np.concatenate([path[:common], np.arange(rows, rows + len(document) - common)])
            self.branches.append((path, common))
            columns.append([own[common:] for own in (document.inputs, document.targets, _positions(document))])
            rows += len(document) - common
        self.inputs, self.targets, self.positions = map(np.concatenate, zip(*columns, strict=True))
        self.scored = np.flatnonzero(self.targets != IGNORE)

    def score_order(self) -> np.ndarray:
        """For each scored target of each document, its place in `scored`."""
        rows = np.concatenate(self.paths)
        return np.searchsorted(self.scored, rows[self.targets[rows] != IGNORE])


def _positions(document: Document) -> np.ndarray:
    return np.arange(len(document)) if document.positions is None else document.positions
