"""Write the instruction that asks for a story, and read back what one asks for."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

FIELDS = {"summary": "Summary", "words": "Words", "sentence": "Random sentence", "features": "Features"}
STORY_TASK = "Write a short story."
DRILL_TASK = "Write a few sentences."


def format_instruction(fields: Mapping[str, str], task: str = STORY_TASK) -> str:
    return "\n".join([task, *(f"{label}: {fields[key]}" for key, label in FIELDS.items() if fields.get(key))])


def story_instruction(
    *, summary: str = "", words: str | Sequence[str] = "", sentence: str = "", features: str | Sequence[str] = ""
) -> str:
    """Return the user's message that asks Sprout for a story. White space inside a value is collapsed.

    Args:
        summary: What happens in the story.
        words: The words that it must use, as a list or separated by commas.
        sentence: A sentence that it must contain.
        features: Tags such as `Dialogue`, as a list or separated by commas.

    Example:
        >>> print(story_instruction(words=["cat", "river"]))
        Write a short story.
        Words: cat, river
    """
    values = {"summary": summary, "words": words, "sentence": sentence, "features": features}
    joined = {key: value if isinstance(value, str) else ", ".join(value) for key, value in values.items()}
    return format_instruction({key: " ".join(value.split()) for key, value in joined.items()})


def parse_instruction(instruction: str) -> dict[str, str]:
    """Return the story fields that an instruction holds. Any other text has none."""
    lines = dict(line.split(": ", 1) for line in instruction.splitlines() if ": " in line)
    return {key: lines[label].strip() for key, label in FIELDS.items() if label in lines}


def words_and_sentence(instruction: str) -> tuple[list[str], str]:
    """Return the words and the sentence that an instruction asks for."""
    fields = parse_instruction(instruction)
    return split_words(fields.get("words", "")), fields.get("sentence", "")


def asks_for_a_story(instruction: str) -> bool:
    """Return whether this is a story instruction. A `Summary:` or `Features:` line alone is too common to count."""
    return instruction.startswith(STORY_TASK) or bool(parse_instruction(instruction).keys() & {"words", "sentence"})


def mostly_ask_for_stories(instructions: Sequence[str]) -> bool:
    """Return whether at least half of the instructions ask for a story."""
    return 2 * sum(map(asks_for_a_story, instructions)) >= len(instructions)


def split_words(words: str) -> list[str]:
    return [word.strip() for word in words.split(",") if word.strip()]


@lru_cache(maxsize=1 << 14)
def word_pattern(word: str) -> re.Pattern[str]:
    """Return a pattern that matches `word` as a whole word, in any letter case."""
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)
