"""What a chat template leaves out of a row, found by looking for it in what was rendered."""

import json
import re
from collections.abc import Iterator

from sprout_hf.data.chat import ChatFormat, missing_lines, reasoning_of
from sprout_hf.data.records import Message, Note, Row, Unusable


def omissions(chat: ChatFormat, messages: list[Message], row: Row, text: str) -> Iterator[Note]:
    """A row whose tool calls or their results are left out makes no sense, so that is `Unusable`."""
    for turn in messages:
        content = turn["content"]
        if content.strip() not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            removed = missing_lines(content, text)
            if removed and turn["role"] == "tool":
                _require_use(chat, messages, row, turn, {"content": ""}, "a tool's result")
            elif removed:
                yield Note(f"the chat template removes text of the {turn['role']}", _shortened(" ".join(removed)))
        if len(turn) == 2:
            continue
        if calls := turn.get("tool_calls"):
            renamed = [call | {"function": call["function"] | {"name": "_"}} for call in calls]
            _require_use(chat, messages, row, turn, {"tool_calls": renamed}, "tool calls")
        if removed := missing_lines(reasoning_of(turn), text):
            whose = "the last answer" if turn is messages[-1] else "an earlier answer"
            yield Note(f"the chat template leaves out the reasoning of {whose}", _shortened(" ".join(removed)))
        if turn["role"] != "tool" and turn.get("name", "") not in text:
            yield Note("the chat template has no use for a message's name", _shortened(turn["name"]))
    for name in ("tools", "documents"):
        if row.get(name) and _rendered(chat, messages, row | {name: None}) == _rendered(chat, messages, row):
            yield Note(f"the chat template has no use for {name}")
    for name in row.get("chat_template_kwargs") or ():
        if not re.search(rf"\b{re.escape(name)}\b", str(chat.tokenizer.chat_template)):
            yield Note(f"the chat template has no use for {name!r} in chat_template_kwargs")


def _require_use(chat: ChatFormat, messages: list[Message], row: Row, turn: Message, change: Row, what: str) -> None:
    changed = [own | change if own is turn else own for own in messages]
    if _rendered(chat, changed, row) == _rendered(chat, messages, row):
        raise Unusable(f"the chat template of {chat.tokenizer.name_or_path} leaves out {what}", "tool_calls")


def _rendered(chat: ChatFormat, messages: list[Message], row: Row) -> str | None:
    try:
        return chat.render(messages, row)
    except Unusable:
        return None


def _shortened(text: str, most: int = 120) -> str:
    return repr(text if len(text) <= most else text[:most] + "...")
