"""TRL's rows and messages, and the error for a row that cannot be used."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Row = dict[str, Any]
Message = dict[str, Any]  # `role` and `content`, and perhaps tool calls, reasoning, a `name` or a `weight`


class UnusableRecord(Exception):
    """A record cannot be used. `cause` explains why to the user, and `reason` is the key that it is counted under."""

    def __init__(self, cause: str, reason: str = "malformed", text: str | None = None) -> None:
        """Pass the raw line as `text` if the record could not be split into cells."""
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason
        # This holds as much of the record as could be read, under the file's column names.
        self.written: Row = {} if text is None else {"unread_text": text}


@dataclass(frozen=True, slots=True)
class Note:
    """A remark to the user about a file or a row. Nothing is dropped because of it."""

    text: str
    example: str = ""


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


REASONING = ("reasoning_content", "thinking", "reasoning")
# What rows are read for. Prompts are read alone, with all columns for rewards, or with references to score answers by.
Purpose = Literal["any", "supervised", "preference", "unpaired", "text", "prompts", "rewards", "references"]
PROMPT_PURPOSES = ("prompts", "rewards", "references")
TEMPLATE_COLUMNS = ("tools", "documents", "chat_template_kwargs")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def strip_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def answer_of(row: Row) -> str | None:
    """Return the text of a row's completion or chosen answer without its reasoning, or None if it has none."""
    turns = row.get("completion") or row.get("chosen")
    return (strip_reasoning(turns[-1]["content"]) or None) if turns else None


def each_turn(row: Row) -> list[Row]:
    """Return a row for each answer of a conversation that is trained, with its true history as the prompt."""
    turns = row["prompt"] + (row.get("completion") or [])
    if not row.get("completion") or "rejected" in row:
        return [row]
    return [row | {"prompt": turns[:n], "completion": [turn]} for n, turn in enumerate(turns) if is_trained(turn)]


def as_json(text: str) -> dict | list | None:
    """Parse a text that is exactly one JSON object or array. Return None for any other text."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def check_exchange(prompt: list[Message], *answers: list[Message]) -> list[Message]:
    """Refuse turns that no chat template renders faithfully, and return the prompt without empty system messages."""
    prompt = [turn for turn in prompt if turn["role"] != "system" or turn["content"].strip()]
    for answer in answers:
        if not answer or answer[-1]["role"] != "assistant":
            raise UnusableRecord("it does not end with an answer from the assistant")
        if not all(map(_has_content, answer)):
            raise UnusableRecord("the answer is empty")
    if not prompt or not all(map(_has_content, prompt)):
        raise UnusableRecord("the prompt, or a turn in it, is empty")
    if any(turn["role"] == "system" for turns in (prompt[1:], *answers) for turn in turns):
        raise UnusableRecord("a system message stands after the first turn")
    if prompt[0]["role"] == "assistant":
        raise UnusableRecord("the assistant speaks first")
    return prompt


def _has_content(turn: Message) -> bool:
    return bool(turn["content"].strip()) or "tool_calls" in turn or turn["role"] == "tool"


def prompt_and_completion(turns: list[Message]) -> Row:
    """Split turns into a prompt and a completion: the last trainable answer, with the tool calls that lead to it."""
    end = len(turns)
    if turns[-1].get("weight") == 0:
        end = max((index + 1 for index, turn in enumerate(turns) if is_trained(turn)), default=0)
        if not end:
            raise UnusableRecord("every answer is marked as not to be trained", "untrained")
    start = end - 1
    roles = [turn["role"] for turn in turns]
    while start > 1 and "tool" in (roles[start - 1], roles[start]) and roles[start - 1] != "user":
        start -= 1
    completion = turns[start:end]
    if completion[-1].get("weight") == 1:
        del completion[-1]["weight"]
    return {"prompt": check_exchange(turns[:start], completion), "completion": completion}


def unpaired(row: Row) -> list[Row]:
    """Split a preference pair into two labelled rows. A row that has a label stays as it is."""
    if "label" in row:
        return [row]
    shared = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    return [shared | {"completion": row[side], "label": side == "chosen"} for side in ("chosen", "rejected")]


def answer_texts(row: Row) -> list[Row]:
    """Return each trained answer of a conversation as a text row."""
    *earlier, last = row["prompt"] + row["completion"]
    answers = [turn for turn in earlier if is_trained(turn) and turn["content"].strip()]
    return [{"text": turn["content"]} for turn in (*answers, last)]


# An example is stored as JSON in one column, since Arrow would force one type and one set of keys on each real column.
EXAMPLE_COLUMN, SOURCE_COLUMN = "reward_case", "reward_source"
