"""Choose the rows that are held out for validation, and find the prompts that have conflicting answers.

Both work on hashes, so the rows need not be kept in memory.
"""

import hashlib
import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from sprout_hf.data.records import Record, Row
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json

Item = TypeVar("Item")

HEAD_ROWS = 20_000  # how many rows are read to size the validation split
_FEWEST_ROWS = 20  # with fewer distinct rows, none is held out by default
_TAIL = 0.1  # the default share that is cut off the end of each text, if there are too few texts to hold one out
_LONG_TEXT = 5_000  # by default, texts are cut only if the longest has this many characters
# The default share for up to so many prompts. It must not grow with the data, or trained prompts would be held out.
_SHARES = {500: 0.2, 1000: 0.1, 2000: 0.05, 5000: 0.02}
_LEAST_SHARE = 0.01
_COMMON_SHARE, _FEWEST_USES = 0.05, 10  # an opening is common if this share and number of the prompts start with it

CONFLICTS_FILE = "conflicts.jsonl"


def seeded_sample(items: Iterable[Item], count: int) -> list[Item]:
    """Draw `count` items uniformly from a stream of any length, and return them in their original order."""
    rng, reservoir = random.Random(0), list[tuple[int, Item]]()
    for index, item in enumerate(items):
        if index < count:
            reservoir.append((index, item))
        elif (slot := rng.randrange(index + 1)) < count:
            reservoir[slot] = index, item
    return [item for _, item in sorted(reservoir, key=lambda entry: entry[0])]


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


def loose_hash(texts: list[str]) -> int:
    return text_hash(" ".join(" ".join(texts).casefold().split()))


def text_hash(text: str, salt: bytes = b"") -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8, salt=salt).digest(), "big")


def prompt_and_answer(row: Row) -> tuple[int, int]:
    """Hash a row's prompt and its answer. In a labelled row, the label is the answer and all else is the prompt."""
    answer = "label" if "label" in row else "completion"
    asked = {name: value for name, value in row.items() if name != answer}
    return text_hash(json.dumps(asked)), text_hash(json.dumps(row[answer]))


class Conflicts:
    """Finds prompts with several answers. It keeps only hashes, and `describe` fetches their text afterwards."""

    def __init__(self) -> None:
        self.prompts: set[int] = set()
        self._first_answers: dict[int, int] = {}

    def add(self, prompt: int, answer: int) -> None:
        if self._first_answers.setdefault(prompt, answer) != answer:
            self.prompts.add(prompt)

    def describe(self, rows: Iterable[tuple[Record, Row]]) -> list[Json]:
        """List each conflicting prompt with its answers, how many rows give each, and where the first of those is."""
        conflicts: dict[int, tuple[str, dict[int, Json]]] = {}
        for record, row in rows if self.prompts else ():
            if "completion" in row and (hashes := prompt_and_answer(row))[0] in self.prompts:
                _, answers = conflicts.setdefault(hashes[0], (row["prompt"][-1]["content"], {}))
                last = row["completion"][-1]
                answer = row.get("label", last.get("tool_calls") or last["content"])
                first = {"answer": answer, "rows": 0, "file": record.file, "line": record.line}
                answers.setdefault(hashes[1], first)["rows"] += 1
        return [{"prompt": prompt, "answers": list(answers.values())} for prompt, answers in conflicts.values()]


def summarise_conflicts(conflicts: list[Json]) -> str:
    one, other, *_ = conflicts[0]["answers"]
    second = f"line {other['line']}" if one["file"] == other["file"] else f"{other['file']}, line {other['line']}"
    count = "1 prompt has" if len(conflicts) == 1 else f"{len(conflicts):,} prompts have"
    return (
        f"{count} conflicting answers (first: {one['file']}, line {one['line']} against {second}); "
        f"{CONFLICTS_FILE} in the output folder lists them"
    )
