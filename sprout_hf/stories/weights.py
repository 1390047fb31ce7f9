"""More weight in the loss for the tokens with which a story follows its instruction."""

import math
from dataclasses import dataclass, fields

import numpy as np

from sprout_hf.errors import SproutError
from sprout_hf.options import option
from sprout_hf.stories.format import parse_instruction, split_words, word_pattern

_SENTENCE_START_TOKENS = 4


@dataclass(frozen=True)
class Emphasis:
    """A `TokenWeigher`. Tokens that it does not name weigh 1."""

    word: float = 1.0  # a requested word's first occurrence
    repeat: float = 1.0  # its later occurrences
    sentence: float = 1.0  # the first tokens of the requested sentence
    copy: float = 1.0  # the rest of it

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (weight := getattr(self, field.name)) < math.inf:
                raise SproutError(f"--{field.name}_weight must be above 0, not {weight}")

    def __call__(self, instruction: str, pieces: list[str]) -> np.ndarray:
        asked, weights = parse_instruction(instruction), np.ones(len(pieces), np.float32)
        answer, lengths = "".join(pieces), np.array([len(piece) for piece in pieces])
        starts, following = lengths.cumsum() - lengths, np.where(lengths, lengths.cumsum(), len(answer) + 1)
        ends = np.minimum.accumulate(following[::-1])[::-1]  # a piece of a character ends where the character does

        def tokens_of(start: int, end: int) -> slice:
            start -= answer[start - 1 : start] == " "  # that space may be a token of its own, which begins the word
            return slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end, "left"))

        for word in split_words(asked.get("words", "")):
            for count, found in enumerate(word_pattern(word).finditer(answer)):
                span = tokens_of(*found.span())
                if count:
                    weights[span.start] = self.repeat  # once begun, the word should still be spelt right
                else:
                    weights[span] = self.word
        if (sentence := asked.get("sentence")) and (start := answer.find(sentence)) >= 0:
            opening, rest = np.split(weights[tokens_of(start, start + len(sentence))], [_SENTENCE_START_TOKENS])
            np.maximum(opening, self.sentence, out=opening)
            rest *= self.copy
        return weights


@dataclass
class WeightOptions:
    word_weight: float = option(1.0, "The loss weight of a requested word's first occurrence.")
    repeat_weight: float = option(1.0, "The loss weight of its later occurrences.")
    sentence_weight: float = option(1.0, "The loss weight of the requested sentence's first tokens.")
    copy_weight: float = option(1.0, "The loss weight of the rest of that sentence.")

    @property
    def token_weigher(self) -> Emphasis | None:
        emphasis = Emphasis(self.word_weight, self.repeat_weight, self.sentence_weight, self.copy_weight)
        return emphasis if emphasis != Emphasis() else None
