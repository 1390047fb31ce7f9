"""Draw and hash items in the same way on every machine."""

import hashlib
import random
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def seeded_sample(items: Iterable[Item], count: int) -> list[Item]:
    """Draw `count` items uniformly from a stream of any length, and return them in their original order."""
    rng, reservoir = random.Random(0), list[tuple[int, Item]]()
    for index, item in enumerate(items):
        if index < count:
            reservoir.append((index, item))
        elif (slot := rng.randrange(index + 1)) < count:
            reservoir[slot] = index, item
    return [item for _, item in sorted(reservoir, key=lambda entry: entry[0])]


def loose_hash(texts: list[str]) -> int:
    return text_hash(" ".join(" ".join(texts).casefold().split()))


def text_hash(text: str, salt: bytes = b"") -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8, salt=salt).digest(), "big"
    )
