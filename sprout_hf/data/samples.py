"""Seeded samples, for whatever is too slow to do on all rows. Files are often sorted, so their first rows mislead."""

import random
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def seeded_sample(items: Iterable[Item], count: int, seed: int = 0) -> list[Item]:
    """Draw `count` items evenly from a stream of any length, and return them in their own order."""
    rng, reservoir = random.Random(seed), list[tuple[int, Item]]()
    for index, item in enumerate(items):
        if index < count:
            reservoir.append((index, item))
        elif (slot := rng.randrange(index + 1)) < count:
            reservoir[slot] = index, item
    return [item for _, item in sorted(reservoir, key=lambda entry: entry[0])]
