"""Find what a rewrite, such as a redaction or a correction, has changed in its input."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import median
from typing import NamedTuple

import regex

from sprout_hf.tasks.definition.words import TOKEN, WORD
from sprout_hf.tokenization.rows import Row

_SPACED_TOKEN = regex.compile(rf"\s*(?:{TOKEN.pattern})")
_COLUMN_NAME = re.compile(r"(?m)^[^:\n]{1,40}: ")
_COMPARED_ROWS = 200


class Edit(NamedTuple):
    """The tokens of the input from `start` up to `end` are replaced by `text`."""

    start: int
    end: int
    text: str


def tokens_of(text: str) -> list[str]:
    """Split a text into words and signs, each with the white space before it."""
    return _SPACED_TOKEN.findall(f" {text.strip()}")


def edits_between(source: str, text: str) -> set[Edit]:
    before, after = tokens_of(source), tokens_of(text)
    changes = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return {Edit(start, end, "".join(after[i:j])) for change, start, end, i, j in changes if change != "equal"}


def count_edits(source: str, prediction: str, answer: str) -> tuple[int, int, int]:
    """Return the numbers of right, made and expected edits.

    A wrong edit counts once for each token that it should have left alone, or it would cost little to wreck a text.
    """
    made, expected = edits_between(source, prediction), edits_between(source, answer)
    to_change = {token for edit in expected for token in range(edit.start, edit.end)}
    wrong = sum(max(1, len(set(range(edit.start, edit.end)) - to_change)) for edit in made - expected)
    right = len(made & expected)
    return right, right + wrong, len(expected)


def inputs_of(rows: Sequence[Row]) -> list[str]:
    """Return the text that each row is about, without an instruction or other columns that all rows put around it."""
    messages = [row["prompt"][-1]["content"].strip() for row in rows]
    if len(set(messages)) < 2:
        return messages

    # A prompt of several columns has a named line for each. The longest one is the input.
    uses = Counter(name for text in messages for name in set(_COLUMN_NAME.findall(text)))
    names = [name for name, count in uses.items() if 2 * count > len(messages)]
    if len(names) > 1:
        named_line = re.compile(f"(?m)^(?:{'|'.join(map(re.escape, names))})")
        return [max(named_line.split(text), key=len).strip() for text in messages]

    start = os.path.commonprefix(messages)  # noqa: RUF071 - these are texts, not paths
    end = os.path.commonprefix([text[::-1] for text in messages])[::-1]  # noqa: RUF071
    opening, closing = re.match(r"(?s)(.*[.!?:]\s+)?", start), re.search(r"(?s)(\n.*)?\Z", end)
    before, after = (match[0] if match else "" for match in (opening, closing))
    return [text.removeprefix(before).removesuffix(after).strip() for text in messages]


def are_edits(inputs: Sequence[str], answers: Sequence[str]) -> bool:
    """Return whether most answers keep over half of their input, so that a mere copy would have a high overlap."""
    pairs = list(zip(inputs, answers, strict=True))
    if all(source == answer for source, answer in pairs):
        return False
    similarities = []
    for pair in pairs[:: 1 + len(pairs) // _COMPARED_ROWS]:
        before, after = (WORD.findall(text.casefold()) for text in pair)
        similarities.append(SequenceMatcher(None, before, after, autojunk=False).ratio())
    return median(similarities) > 0.5
