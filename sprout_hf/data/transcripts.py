"""Conversations written as one text, with `Human:` and `Assistant:` before the turns."""

import re

from sprout_hf.data.messages import ROLES, message
from sprout_hf.data.records import Message

_SPEAKER = "(System|Human|User|Assistant|SYSTEM|HUMAN|USER|ASSISTANT): ?"
# The widest separator that the text uses is its separator, so that an answer may quote a narrower one.
_TURN_STARTS = [re.compile(rf"{start}{_SPEAKER}") for start in (r"\n{0,2}### ", r"(?:^|\n\n)", r"(?:^|\n)")]


def transcript_messages(text: object) -> list[Message] | None:
    """None if it is no transcript. One that waits for an answer ends with an empty turn."""
    if not isinstance(text, str) or not re.match(rf"\s*(### )?{_SPEAKER}", text):
        return None
    for pattern in _TURN_STARTS:
        before, *parts = pattern.split(text.strip())
        turns = [message(ROLES[who.lower()], said) for who, said in zip(parts[0::2], parts[1::2], strict=True)]
        if not before and {"user", "assistant"} <= {turn["role"] for turn in turns}:
            return turns
    return None


def waiting_prompt(text: object) -> list[Message] | None:
    """The turns before a final `Assistant:`. A prompt that only quotes a conversation has no such end."""
    turns = transcript_messages(text)
    return turns[:-1] if turns and turns[-1] == message("assistant", "") else None
