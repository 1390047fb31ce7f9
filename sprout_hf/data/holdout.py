"""Choose the rows that are held out for validation. This works on hashes, so they need not be kept in memory."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import islice

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.sampling import loose_hash, text_hash

HEAD_ROWS = 20_000  # how many rows are read to size the validation split
_FEWEST_ROWS = 20  # with fewer distinct rows, none is held out by default
_TAIL = 0.1  # the default share that is cut off the end of each text, if there are too few texts to hold one out
_LONG_TEXT = 5_000  # by default, texts are cut only if the longest has this many characters
# The default share for up to so many prompts. It must not grow with the data, or trained prompts would be held out.
_SHARES = {500: 0.2, 1000: 0.1, 2000: 0.05, 5000: 0.02}
_LEAST_SHARE = 0.01
_COMMON_SHARE, _FEWEST_USES = 0.05, 10  # an opening is common if this share and number of the prompts start with it


def split_position(row: Row) -> float:
    """Hash a row to a position in [0, 1): a text by the original's rule, and a preference row by its prompt."""
    text = row.get("text", "").strip() or json.dumps(row["prompt"] if row.keys() & {"chosen", "label"} else row)
    value = text_hash(text, salt=b"sprout-v1-split")
    return (value % 10_000 + (value >> 32) / 2**32) / 10_000


@dataclass(frozen=True)
class Holdout:
    """A rule that divides rows between training and validation. It is false if it holds nothing out."""

    below: float = 0.0  # a row is held out when its position is below this
    tail: float = 0.0  # if set, this share at the end of each text is held out instead
    position: Callable[[Row], float] = split_position

    @classmethod
    def by_prompt(cls, rows: Iterable[Row], fraction: float | None, key: Callable[[Row], int]) -> "Holdout":
        """Hold out the prompts whose hash is below a threshold, which correcting or adding rows can only lower."""

        def position(row: Row) -> float:
            return key(row) / 2**64

        positions: set[float] = set()
        count = 0
        for count, row in enumerate(rows, 1):  # noqa: B007
            positions.add(position(row))
            if len(positions) > HEAD_ROWS:  # more prompts would change nothing
                return cls(fraction or _LEAST_SHARE, position=position)
        if fraction and len(positions) == 1 < count:
            raise SproutError("all rows have one prompt, so none can be held out by it; pass --split_by row")
        if len(positions) < (2 if fraction else _FEWEST_ROWS):
            return cls()
        share = fraction or next((share for most, share in _SHARES.items() if len(positions) <= most), _LEAST_SHARE)
        # Clamp the threshold, so that neither split is empty however the hashes fall.
        return cls(min(max(share, math.nextafter(min(positions), 1)), max(positions)), position=position)

    @classmethod
    def by_row(cls, rows: Iterable[Row], fraction: float | None, cuts_texts: bool) -> "Holdout":
        """Hold out an exact share of the rows. This is the rule for plain texts, which have no prompt."""
        positions, count, longest = set(), 0, 0
        for count, row in enumerate(islice(rows, HEAD_ROWS), 1):  # noqa: B007
            positions.add(split_position(row))
            longest = max(longest, len(row.get("text", "")))
        share = fraction or max(_LEAST_SHARE, min(0.2, 100 / max(count, 1)))
        if count == HEAD_ROWS:
            return cls(share)
        # A fixed threshold would often leave a small file with no validation row, so it gets its exact share.
        enough = len(positions) >= _FEWEST_ROWS
        held = min(max(round(share * len(positions)), enough), len(positions) - 1) if fraction or enough else 0
        if held < 1:
            return cls(tail=(fraction or _TAIL) if cuts_texts and (fraction or longest >= _LONG_TEXT) else 0.0)
        return cls(sorted(positions)[held])

    def __bool__(self) -> bool:
        return bool(self.below or self.tail)

    def part(self, row: Row, split: str) -> Row | None:
        """Return the part of `row` that belongs to `split`, or None. Only texts are ever cut in two."""
        if not self.tail:
            return row if (self.position(row) < self.below) == (split == "validation") else None
        text = row["text"]
        # Cut at the end of a paragraph, or else of a line or a word, if there is one nearby.
        ideal, slack = round(len(text) * (1 - self.tail)), round(len(text) * self.tail / 2)
        breaks = (re.compile(gap).search(text, ideal, ideal + slack) for gap in (r"\n\n", r"\n", " "))
        cut = next((match.end() for match in breaks if match), ideal)
        cut = cut if text[:cut].strip() and text[cut:].strip() else len(text)
        piece = text[cut:] if split == "validation" else text[:cut]
        return row | {"text": piece} if piece else None


def prompt_hash(row: Row, common_openings: Container[int] = ()) -> int:
    """Hash a row's first user message, so that a conversation shares a split with its start under any system message.

    If that message is one of the `common_openings`, such as a greeting or a fixed instruction, hash the whole prompt.
    """
    user_messages = [turn["content"] for turn in row["prompt"] if turn["role"] == "user"]
    opening = loose_hash(user_messages[:1])
    return _whole_prompt_hash(row) if opening in common_openings else opening


def find_common_openings(rows: Iterable[Row]) -> set[int]:
    """Return the hashes of the first user messages that many different prompts start with."""
    prompts = {(prompt_hash(row), _whole_prompt_hash(row)) for row in rows if "prompt" in row}
    counts = Counter(opening for opening, _ in prompts)
    return {opening for opening, count in counts.items() if count >= max(_FEWEST_USES, _COMMON_SHARE * len(prompts))}


def _whole_prompt_hash(row: Row) -> int:
    given = [turn["content"] for turn in row["prompt"] if turn["role"] != "assistant"]
    return loose_hash([*given, *map(json.dumps, row.get("documents") or ())])


def content_hash(row: Row) -> int:
    """Hash a text row by its text alone, with white space collapsed, and any other row as a whole."""
    text = row.get("text")
    return text_hash(" ".join(text.split()) if text else json.dumps(row))
