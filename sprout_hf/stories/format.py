"""The story format: fields to an instruction and back, and what counts as a word or sentence of a story."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

FIELDS = {"summary": "Summary", "words": "Words", "sentence": "Random sentence", "features": "Features"}
STORY_TASK = "Write a short story."

_END = r"""[.!?]++["”’']?(?=\s++["“]?[A-Z]|\s*$)"""
_SENTENCE = re.compile(rf"\S(?:{_END}|[^\n]*?(?:(?<![.!?]){_END}|$))", re.MULTILINE)  # a run of dots is tried once


def format_instruction(fields: Mapping[str, str], task: str = STORY_TASK) -> str:
    return "\n".join([task, *(f"{label}: {fields[key]}" for key, label in FIELDS.items() if fields.get(key))])


def story_instruction(
    *, summary: str = "", words: str | Sequence[str] = "", sentence: str = "", features: str | Sequence[str] = ""
) -> str:
    """The user's message that asks Sprout for a story. White space inside a value is collapsed."""
    values = {"summary": summary, "words": words, "sentence": sentence, "features": features}
    joined = {key: value if isinstance(value, str) else ", ".join(value) for key, value in values.items()}
    return format_instruction({key: " ".join(value.split()) for key, value in joined.items()})


def parse_instruction(instruction: str) -> dict[str, str]:
    """The story fields that an instruction holds; any other text has none."""
    lines = dict(line.split(": ", 1) for line in instruction.splitlines() if ": " in line)
    return {key: lines[label].strip() for key, label in FIELDS.items() if label in lines}


def asks_for_a_story(instruction: str) -> bool:
    """A `Summary:` or `Features:` line alone is too common to tell."""
    return instruction.startswith(STORY_TASK) or bool(parse_instruction(instruction).keys() & {"words", "sentence"})


def ask_for_stories(instructions: Sequence[str]) -> bool:
    return 2 * sum(map(asks_for_a_story, instructions)) >= len(instructions)


def split_words(words: str) -> list[str]:
    return [word.strip() for word in words.split(",") if word.strip()]


@lru_cache(maxsize=1 << 14)
def word_pattern(word: str) -> re.Pattern[str]:
    """A word counts when it appears whole, in any letter case."""
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)


def split_sentences(story: str) -> list[str]:
    return [sentence.rstrip() for sentence in _SENTENCE.findall(story)]
