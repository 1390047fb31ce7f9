"""The rewards that need no file. They have TRL's signature, and take completions as strings or as messages."""

import re
from collections.abc import Callable, Sequence

from sprout_hf.tokenization.rows import Message, as_json, strip_reasoning

Turns = Sequence[str | list[Message]]  # the prompts or the completions of a batch


def text_of(turn: str | list[Message]) -> str:
    """Return the text of a prompt or a completion, which for a conversation is that of its last message."""
    if isinstance(turn, str):
        return turn
    return turn[-1].get("content") or ""


def exact_match(completions: Turns, answers: Sequence[str | None], **_: object) -> list[bool | None]:
    """Reward a completion that is the right answer, apart from its reasoning. A row without one is not scored."""
    return [
        None if answer is None else strip_reasoning(text_of(completion)) == answer
        for completion, answer in zip(completions, answers, strict=True)
    ]


def valid_json(completions: Turns, **_: object) -> list[bool]:
    return [as_json(strip_reasoning(text_of(completion))) is not None for completion in completions]


def regex_reward(pattern: str) -> Callable[..., list[bool]]:
    """Return a reward for the completions in which `pattern` is found."""
    compiled = re.compile(pattern)

    def regex(completions: Turns, **_: object) -> list[bool]:
        return [compiled.search(strip_reasoning(text_of(completion))) is not None for completion in completions]

    return regex
