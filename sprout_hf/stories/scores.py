"""Score a story by how well it follows its instruction."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from sprout_hf.stories.instructions import word_pattern

# A story loses reward for going beyond these.
USUAL_LENGTH = (110, 300)  # in words
USUAL_OVERUSE = 3
USUAL_REPETITION = 0.02


@dataclass(frozen=True)
class StoryScore:
    """How well a story follows its instruction. A field is None where the instruction did not ask for it."""

    all_words: bool | None
    share_of_words: float | None
    sentence: bool | None
    ended: bool
    length: int  # in words
    repeated_4grams: float  # the share of its 4-grams that it has used before
    overuse: int | None  # the count of its most repeated requested word

    @property
    def reward(self) -> float:
        """Give up to 2 for the words, 1 for the sentence and 1 for ending, less penalties for gaming those."""
        shortest, longest = USUAL_LENGTH
        gains = (self.share_of_words or 0) + bool(self.all_words) + bool(self.sentence) + self.ended
        overuse = 0.15 * max(0, (self.overuse or 0) - USUAL_OVERUSE)
        repetition = 10 * max(0, self.repeated_4grams - USUAL_REPETITION)
        odd_length = 2 * max(0, 1 - self.length / shortest, self.length / longest - 1)
        return gains - overuse - repetition - odd_length


def highlight(story: str, words: Sequence[str], sentence: str) -> list[tuple[str, str]]:
    """Split the story into (kind, text) pieces. The kind is "word" or "sentence" where that was requested, or ""."""
    kinds = [""] * len(story)
    if sentence and sentence in story:
        start = story.index(sentence)
        kinds[start : start + len(sentence)] = ["sentence"] * len(sentence)
    for word in words:
        for match in word_pattern(word).finditer(story):
            kinds[match.start() : match.end()] = ["word"] * len(match[0])
    runs = groupby(zip(kinds, story, strict=True), key=lambda pair: pair[0])
    return [(kind, "".join(char for _, char in run)) for kind, run in runs]


def four_grams(story: str) -> list[tuple[str, ...]]:
    words = re.findall(r"\w+(?:['’]\w+)?", story.lower())
    return [tuple(words[start : start + 4]) for start in range(len(words) - 3)]


def score_story(story: str, words: Sequence[str] = (), sentence: str = "", ended: bool = True) -> StoryScore:
    counts = [len(word_pattern(word).findall(story)) for word in words]
    grams = four_grams(story)
    return StoryScore(
        all_words=all(counts) if counts else None,
        share_of_words=sum(map(bool, counts)) / len(counts) if counts else None,
        sentence=sentence in story if sentence else None,
        ended=ended,
        length=len(story.split()),
        repeated_4grams=1 - len(set(grams)) / len(grams) if grams else 0.0,
        overuse=max(counts, default=None),
    )
