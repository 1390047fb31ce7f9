"""Which token sequences run together in a micro-batch, and how a prefix that they share is laid out once."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sprout_hf.data.tokenization import IGNORE, TokenSequence

_SHORTEST_PREFIX = 8  # a shorter one saves less than gathering its keys costs

_KIN = 1 / 8  # of a document; for a shorter prefix, even loads matter more than sharing it


def common_prefix_length(sequences: Sequence[ArrayLike]) -> int:
    """Count the positions at the start in which all `sequences` agree. A position may hold several numbers."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    length = min(map(len, arrays), default=0)
    for array in arrays[1:]:
        differing = np.nonzero(array[:length] != arrays[0][:length])[0]
        length = int(differing[0]) if len(differing) else length
    return length


def in_prefix_order(sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, int]]:
    """Each document's index, and how many positions it has in common with the one before.

    The targets must agree too, so that a shared row has one score.
    """
    tables = [np.stack([own.inputs, own.targets, _positions(own)], 1) for own in sequences]
    previous = np.empty((0, 3))
    for index in sorted(range(len(tables)), key=lambda index: tables[index].tobytes()):
        table = tables[index]
        common = common_prefix_length([previous, table])
        yield index, common if common >= _SHORTEST_PREFIX else 0
        previous = table


class PrefixTree:
    """Without `share`, the documents lie end to end."""

    def __init__(self, sequences: Sequence[TokenSequence], share: bool) -> None:
        self.shares = share
        self.paths = [np.empty(0, int)] * len(sequences)  # the rows of each document
        self.branches: list[tuple[np.ndarray, int]] = []  # a path, and how many of its rows belong to earlier ones
        columns, path, rows = [], np.empty(0, int), 0
        for index, common in in_prefix_order(sequences) if share else ((own, 0) for own in range(len(sequences))):
            sequence = sequences[index]
            self.paths[index] = path = np.concatenate([path[:common], np.arange(rows, rows + len(sequence) - common)])
            self.branches.append((path, common))
            columns.append([own[common:] for own in (sequence.inputs, sequence.targets, _positions(sequence))])
            rows += len(sequence) - common
        self.inputs, self.targets, self.positions = map(np.concatenate, zip(*columns, strict=True))
        self.scored = np.flatnonzero(self.targets != IGNORE)

    def score_order(self) -> np.ndarray:
        """For each scored target of each document, its place in `scored`."""
        rows = np.concatenate(self.paths)
        return np.searchsorted(self.scored, rows[self.targets[rows] != IGNORE])


def _positions(sequence: TokenSequence) -> np.ndarray:
    return np.arange(len(sequence)) if sequence.positions is None else sequence.positions


def balanced_groups(sizes: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Share out the indices of `sizes` evenly over groups of about `budget`, as many as a multiple of `multiple`.

    Groups stay empty only where there are too few items.
    """
    count = min(-(-sum(sizes) // budget), len(sizes))
    groups: list[list[int]] = [[] for _ in range(-(-count // multiple) * multiple)]
    loads = [(0, place) for place in range(len(groups))]
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        load, lightest = loads[0]
        groups[lightest].append(index)
        heapq.heapreplace(loads, (load + sizes[index], lightest))
    return groups


def similar_groups(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """For rows that will be padded: groups of like sizes, which stay within `budget` with their padding."""
    groups: list[list[int]] = []
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        if not groups or (len(groups[-1]) + 1) * sizes[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def sharing_groups(sequences: Sequence[TokenSequence], budget: int, workers: int = 1) -> list[list[int]]:
    """Like `balanced_groups`, but documents with a long prefix in common stay together, and it counts once.

    A group may pass the budget to hold twice such a prefix, or it would have room for nothing else.
    """
    order = list(in_prefix_order(sequences))

    def gather(fullness: float) -> tuple[list[list[int]], list[int]]:
        families: list[list[int]] = []
        sizes: list[int] = []
        for index, common in order:
            size = len(sequences[index])
            if common > _KIN * size and sizes[-1] + size - common <= fullness * max(budget, 2 * common):
                families[-1].append(index)
                sizes[-1] += size - common
            else:
                families.append([index])
                sizes.append(size)
        return families, sizes

    families, sizes = gather(1)
    mostly_prefix = len(sizes) == 1 and sizes[0] < 1.25 * max(common for _, common in order)
    if len(families) < len(sequences) and not mostly_prefix:  # for one of those, a second lane would only repeat it
        # Filled to the brim, the last family would be short, and its lane idle.
        wanted = -(-len(families) // workers) * workers
        families, sizes = next(own for own in map(gather, np.arange(1, 33) / 32) if len(own[0]) <= wanted)
    groups = balanced_groups(sizes, budget, workers)
    return [[index for family in group for index in families[family]] for group in groups if group]
