"""Which rows run together."""

import heapq
from collections.abc import Sequence

import numpy as np

from sprout_hf.data.encoding import Document
from sprout_hf.engine.prefixes import in_prefix_order

_KIN = 1 / 8  # of a document; for a shorter prefix, even loads matter more than sharing it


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


def sharing_groups(documents: Sequence[Document], budget: int, lanes: int = 1) -> list[list[int]]:
    """Like `balanced_groups`, but documents with a long prefix in common stay together, and it counts once.

    A group may pass the budget to hold twice such a prefix, or it would have room for nothing else.
    """
    order = list(in_prefix_order(documents))

    def gather(fullness: float) -> tuple[list[list[int]], list[int]]:
        families: list[list[int]] = []
        sizes: list[int] = []
        for index, common in order:
            size = len(documents[index])
            if common > _KIN * size and sizes[-1] + size - common <= fullness * max(budget, 2 * common):
                families[-1].append(index)
                sizes[-1] += size - common
            else:
                families.append([index])
                sizes.append(size)
        return families, sizes

    families, sizes = gather(1)
    mostly_prefix = len(sizes) == 1 and sizes[0] < 1.25 * max(common for _, common in order)
    if len(families) < len(documents) and not mostly_prefix:  # for one of those, a second lane would only repeat it
        # Filled to the brim, the last family would be short, and its lane idle.
        wanted = -(-len(families) // lanes) * lanes
        families, sizes = next(own for own in map(gather, np.arange(1, 33) / 32) if len(own[0]) <= wanted)
    groups = balanced_groups(sizes, budget, lanes)
    return [[index for family in group for index in families[family]] for group in groups if group]
