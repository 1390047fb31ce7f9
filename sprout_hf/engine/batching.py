"""Group token sequences into micro-batches, and lay out a prefix that they share only once."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sprout_hf.tokenization.sequences import IGNORE, TokenSequence

_SHORTEST_PREFIX = 8  # a shorter prefix saves less than it costs to gather its keys
_MIN_SHARED_FRACTION = 1 / 8  # if a sequence shares less of itself, even loads matter more than sharing the prefix
_MOST_PER_PREFIX = 3  # the length of a group, as a multiple of its prefix, up to which it is not split among workers


def common_prefix_length(sequences: Sequence[ArrayLike]) -> int:
    """Count the positions at the start in which all `sequences` agree. A position may hold several numbers."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    length = min(map(len, arrays), default=0)
    for array in arrays[1:]:
        differing = np.nonzero(array[:length] != arrays[0][:length])[0]
        length = int(differing[0]) if len(differing) else length
    return length


def in_prefix_order(sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, int]]:
    """Yield the sequences' indices in sorted order, each with the length of the prefix shared with the one before.

    The targets and positions must agree too, so that a shared row has one score.
    """
    tables = [np.stack([sequence.inputs, sequence.targets, _positions(sequence)], 1) for sequence in sequences]
    previous = np.empty((0, 3))
    for index in sorted(range(len(tables)), key=lambda index: tables[index].tobytes()):
        table = tables[index]
        common = common_prefix_length([previous, table])
        yield index, common if common >= _SHORTEST_PREFIX else 0
        previous = table


class PrefixTree:
    """Sequences laid out as one row per token. With `share`, a common prefix appears only once."""

    def __init__(self, sequences: Sequence[TokenSequence], share: bool) -> None:
        self.paths = [np.empty(0, int)] * len(sequences)  # the rows of each sequence
        self.branches: list[tuple[np.ndarray, int]] = []  # a path, and how many of its rows belong to earlier ones
        columns, path, rows = [], np.empty(0, int), 0
        order = in_prefix_order(sequences) if share else ((index, 0) for index in range(len(sequences)))
        for index, common in order:
            sequence = sequences[index]
            self.paths[index] = path = np.concatenate([path[:common], np.arange(rows, rows + len(sequence) - common)])
            self.branches.append((path, common))
            columns.append([array[common:] for array in (sequence.inputs, sequence.targets, _positions(sequence))])
            rows += len(sequence) - common
        self.inputs, self.targets, self.positions = map(np.concatenate, zip(*columns, strict=True))
        self.scored = np.flatnonzero(self.targets != IGNORE)

    def score_order(self) -> np.ndarray:
        """Return the index in `scored` of each scored target, sequence by sequence."""
        rows = np.concatenate(self.paths)
        return np.searchsorted(self.scored, rows[self.targets[rows] != IGNORE])


def _positions(sequence: TokenSequence) -> np.ndarray:
    return np.arange(len(sequence)) if sequence.positions is None else sequence.positions


def balanced_groups(sizes: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Spread the indices of `sizes` evenly over groups whose sizes add up to about `budget`.

    The number of groups is a multiple of `multiple`. A group is empty only if there are too few items.
    """
    count = min(-(-sum(sizes) // budget), len(sizes))
    groups: list[list[int]] = [[] for _ in range(-(-count // multiple) * multiple)]
    loads = [(0, group) for group in range(len(groups))]
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        load, lightest = loads[0]
        groups[lightest].append(index)
        heapq.heapreplace(loads, (load + sizes[index], lightest))
    return groups


def similar_groups(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Group the indices of rows with similar sizes, so that each group stays within `budget` once it is padded."""
    groups: list[list[int]] = []
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        if not groups or (len(groups[-1]) + 1) * sizes[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def sharing_groups(sequences: Sequence[TokenSequence], budget: int, workers: int = 1) -> list[list[int]]:
    """Group like `balanced_groups`, but keep sequences with a long common prefix together, and count it once.

    A group may exceed the budget, up to twice the prefix's length. Otherwise it could hold little but the prefix.
    """
    order = list(in_prefix_order(sequences))

    def gather(fullness: float) -> tuple[list[list[int]], list[int]]:
        families: list[list[int]] = []
        sizes: list[int] = []
        for index, common in order:
            size = len(sequences[index])
            related = common > _MIN_SHARED_FRACTION * size
            if related and sizes[-1] + size - common <= fullness * max(budget, 2 * common):
                families[-1].append(index)
                sizes[-1] += size - common
            else:
                families.append([index])
                sizes.append(size)
        return families, sizes

    # With a long prefix, one micro-batch on all threads beats one on each worker, which would each repeat the prefix.
    prefix = min((common for _, common in order[1:]), default=0)
    total = sum(len(sequences[index]) - common for index, common in order)
    if total <= _MOST_PER_PREFIX * prefix:
        return [[index for index, _ in order]]
    families, sizes = gather(1)
    if len(families) < len(sequences):
        # Fill the families as little as possible. Otherwise the last would be short, and its worker thread idle.
        wanted = -(-len(families) // workers) * workers
        attempts = map(gather, np.arange(1, 33) / 32)
        families, sizes = next(attempt for attempt in attempts if len(attempt[0]) <= wanted)
    groups = balanced_groups(sizes, budget, workers)
    return [[index for family in group for index in families[family]] for group in groups if group]
