"""Bring a row in any of TRL's dataset formats into the one that `RowTokenizer` takes: a prompt and its answers."""

import json
from contextlib import suppress

from sprout_hf.tokenization.rows import (
    TEMPLATE_COLUMNS,
    Message,
    Purpose,
    Row,
    UnusableRecord,
    answer_texts,
    check_exchange,
    message,
    prompt_and_completion,
    unpaired,
)

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def rows_for(purpose: Purpose, row: Row, text_field: str = "text") -> list[Row]:
    """Return the rows that one of a dataset's gives for `purpose`, or raise `UnusableRecord`."""
    row = {name: value for name, value in row.items() if value is not None}  # Arrow pads each row with nulls
    if purpose == "preference" or (purpose == "unpaired" and "rejected" in row):
        pair = _pair(row) | _template_columns(row)
        return [pair] if purpose == "preference" else unpaired(pair)

    has_answer = not row.keys().isdisjoint(("messages", "conversations", "completion", "chosen"))
    if text_field in row and purpose != "unpaired" and (purpose == "text" or not has_answer):
        if not str(row[text_field]).strip():
            raise UnusableRecord("the text is empty")
        return [{"text": str(row[text_field])}]

    answered = _answered(row) | _template_columns(row)
    if purpose == "unpaired":
        return [answered | {"label": bool(_column(row, "label"))}]
    if row.get("label") is False:
        raise UnusableRecord("its answer is labelled false", "labelled_false")
    return answer_texts(answered) if purpose == "text" else [answered]


def _answered(row: Row) -> Row:
    if "completion" in row:
        turns = _messages(_column(row, "prompt"), "user") + _messages(row["completion"], "assistant")
    elif "chosen" in row:
        turns = _whole_conversation(row, "chosen")
    else:
        turns = _messages(row.get("conversations") or _column(row, "messages"), "user")
    return prompt_and_completion(turns)


def _pair(row: Row) -> Row:
    *prompt, chosen = _whole_conversation(row, "chosen")
    *other_prompt, rejected = _whole_conversation(row, "rejected")
    if prompt != other_prompt:
        raise UnusableRecord("chosen and rejected differ before their last turn")
    if chosen == rejected:
        raise UnusableRecord("chosen and rejected are the same")
    return {"prompt": check_exchange(prompt, [chosen], [rejected]), "chosen": [chosen], "rejected": [rejected]}


def _whole_conversation(row: Row, side: str) -> list[Message]:
    """Return one side of a pair with its prompt, which TRL's implicit format has in each side."""
    turns = _messages(_column(row, side), "assistant")
    if turns[0]["role"] != "assistant":
        return turns
    return _messages(_column(row, "prompt"), "user") + turns


def _column(row: Row, name: str) -> object:
    if name not in row:
        raise UnusableRecord(f"it has no {name!r}")
    return row[name]


def _messages(value: object, role: str) -> list[Message]:
    """Read a list of messages. A string, as in TRL's standard formats, is one message from `role`."""
    if isinstance(value, str):
        return [message(role, value)]
    if not value or not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UnusableRecord("a prompt or an answer is neither a string nor a list of messages")
    return [_message(turn) for turn in value]


def _message(given: Message) -> Message:
    others = {key: value for key, value in given.items() if value is not None and value != []}
    role, content = others.pop("role", others.pop("from", None)), others.pop("content", others.pop("value", ""))
    if not isinstance(role, str) or not isinstance(content, str):
        raise UnusableRecord("a message lacks a role, or its content is not text")
    if "tool_calls" in others:
        others["tool_calls"] = [_with_parsed_arguments(call) for call in others["tool_calls"]]
    return message(_SHAREGPT_ROLES.get(role, role), content) | others


def _with_parsed_arguments(call: Row) -> Row:
    """OpenAI writes a call's arguments as JSON text, and chat templates take an object."""
    function = call.get("function", call)
    return call | {"function": function | {"arguments": _parsed(function.get("arguments")) or {}}}


def _template_columns(row: Row) -> Row:
    return {name: _parsed(row[name]) for name in TEMPLATE_COLUMNS if row.get(name)}


def _parsed(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
