"""Prompt lookup decoding: a rewrite mostly copies its input, so the prompt proposes the answer's next tokens."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from sprout_hf.engine.sampler import Processor

_LONGEST_MATCH = 8  # tokens


class PromptLookup(Processor):
    """Proposes what follows the longest match of the answer's end in the `prompt`. It changes no score."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.prompt = list(prompt)
        self._ends: dict[int, list[int]] = defaultdict(list)  # the positions after each token
        for end, token in enumerate(prompt, 1):
            self._ends[token].append(end)

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        return

    def proposed_tokens(self, tokens: list[int]) -> Sequence[int]:
        ends = self._ends.get(tokens[-1], [])
        for length in range(2, min(len(tokens), _LONGEST_MATCH) + 1):
            ends = [end for end in ends if end >= length and self.prompt[end - length] == tokens[-length]] or ends
        return self.prompt[ends[-1] :] if ends else ()
