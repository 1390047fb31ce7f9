"""Weight the tokens of the words and the sentence that an instruction asks for."""

import math
from dataclasses import dataclass, fields

import numpy as np

from sprout_hf.errors import SproutError
from sprout_hf.stories.instructions import word_pattern, words_and_sentence
from sprout_hf.utils.options import option

_SENTENCE_START_TOKENS = 4  # how many tokens of a requested sentence get `Emphasis.sentence`


@dataclass(frozen=True)
class Emphasis:
    """A `TokenWeigher` for the words and the sentence that an instruction asks for. All other tokens weigh 1."""

    word: float = 1.0  # a requested word's first occurrence
    repeat: float = 1.0  # its later occurrences
    sentence: float = 1.0  # the first tokens of the requested sentence
    copy: float = 1.0  # the rest of it

    def __post_init__(self) -> None:
        for field in fields(self):
            weight = getattr(self, field.name)
            if not 0 < weight < math.inf:
                raise SproutError(f"--{field.name}_weight must be above 0, not {weight}")

    def __call__(self, instruction: str, pieces: list[str]) -> np.ndarray:
        words, sentence = words_and_sentence(instruction)
        answer = "".join(pieces)
        weights = np.ones(len(pieces), np.float32)

        # Find where each token starts and ends in the answer.
        lengths = np.array([len(piece) for piece in pieces])
        starts = lengths.cumsum() - lengths
        following = np.where(lengths, lengths.cumsum(), len(answer) + 1)
        ends = np.minimum.accumulate(following[::-1])[::-1]  # a piece of a character ends where the character does

        def tokens_of(start: int, end: int) -> slice:
            if answer[start - 1 : start] == " ":  # that space may be a token of its own, which begins the word
                start -= 1
            return slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end, "left"))

        for word in words:
            for count, match in enumerate(word_pattern(word).finditer(answer)):
                span = tokens_of(*match.span())
                if count:
                    weights[span.start] = self.repeat  # once begun, the word should still be spelt right
                else:
                    weights[span] = self.word
        if sentence and sentence in answer:
            start = answer.index(sentence)
            opening, rest = np.split(weights[tokens_of(start, start + len(sentence))], [_SENTENCE_START_TOKENS])
            np.maximum(opening, self.sentence, out=opening)
            rest *= self.copy
        return weights


@dataclass
class WeightOptions:
    """The flags that set the weights of `Emphasis`."""

    word_weight: float = option(1.0, "The loss weight of a requested word's first occurrence.")
    repeat_weight: float = option(1.0, "The loss weight of its later occurrences.")
    sentence_weight: float = option(1.0, "The loss weight of the requested sentence's first tokens.")
    copy_weight: float = option(1.0, "The loss weight of the rest of that sentence.")

    @property
    def token_weigher(self) -> Emphasis | None:
        emphasis = Emphasis(self.word_weight, self.repeat_weight, self.sentence_weight, self.copy_weight)
        return emphasis if emphasis != Emphasis() else None
