"""Read text and chat messages out of the many ways in which files hold them."""

import re
from typing import Any

from sprout_hf.data.readers.json_files import parse_json
from sprout_hf.data.records import Message, Unusable

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}
_TOOL_ROLES = {"tool", "function", "function_call", "observation", "ipython"}
# A table's cell may hold messages as JSON. Any other JSON in a prompt or an answer is text.
_MESSAGES_CELL = re.compile(
    rf'\s*\[\s*\{{(?=\s*"(role|from|content|value)").*?"(role|from)"\s*:\s*"({"|".join(_ROLES)})"', re.I | re.S
)
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")

TOOL_CALLS = ("it has tool calls or tool definitions, which a text chat template cannot hold", "tool_calls")
MEDIA = ("it has images, audio or video, which a text chat template cannot hold", "images")


def as_text(value: Any, name: str) -> str:
    """A cell or a message's content as text. Text parts are joined, and other parts are refused."""
    if value is None:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise Unusable(f"{name} is not text")
    texts = []
    for part in value:
        kind, text = str(part.get("type", "text")), part.get("text") or part.get("value") or ""
        if "tool" in kind or "function" in kind:
            raise Unusable(*TOOL_CALLS)
        if re.search("image|audio|video|file", kind):
            raise Unusable(*MEDIA)
        if not kind.endswith("text") or not isinstance(text, str) or not {"text", "value"} & part.keys():
            raise Unusable(f"{name} has a part of type {kind!r} with no text")
        texts.append(text)
    return "".join(texts)


def as_messages(value: Any, name: str, role: str | None = None) -> list[Message]:
    """A list of messages, one message, or, where `role` is given, plain text from that role."""
    if isinstance(value, str) and (_MESSAGES_CELL.match(value) if role else value.lstrip().startswith("[")):
        value = parse_json(value)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        turns = [{key.lower(): field for key, field in item.items()} for item in value]
        if all(turn.get("role") or turn.get("from") for turn in turns):
            return [_as_message(turn) for turn in turns]
    if role is None:
        raise Unusable(f"{name} is not a list of messages with roles")
    return [message(role, as_text(value, name))]


def transcript_messages(text: str) -> list[Message] | None:
    """The turns of a `Human: ... Assistant: ...` transcript, as in Anthropic's HH-RLHF."""
    before, *parts = _TRANSCRIPT_TURN.split(text.strip())
    if before or not parts:
        return None
    return [message(_ROLES[who.lower()], said) for who, said in zip(parts[0::2], parts[1::2], strict=True)]


def message(role: str, content: str) -> Message:
    # White space before an answer would merge with the template's newline into another token.
    return {"role": role, "content": content.strip() if role == "assistant" else content}


def check_exchange(prompt: list[Message], *answers: list[Message]) -> list[Message]:
    """Refuse what no template renders faithfully, and return the prompt without an empty system message."""
    prompt = [turn for turn in prompt if turn["role"] != "system" or turn["content"].strip()]
    for answer in answers:
        if len(answer) != 1 or answer[0]["role"] != "assistant":
            raise Unusable("it does not end with one answer from the assistant")
        if not answer[0]["content"]:
            raise Unusable("the answer is empty")
    if not prompt or not all(turn["content"].strip() for turn in prompt):
        raise Unusable("the prompt, or a turn in it, is empty")
    if any(turn["role"] == "system" for turn in prompt[1:]):
        raise Unusable("a system message stands after the first turn")
    if prompt[0]["role"] == "assistant":
        raise Unusable("the assistant speaks first")
    return prompt


def _as_message(turn: dict[str, Any]) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    if role in _TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
        raise Unusable(*TOOL_CALLS)
    if role not in _ROLES:
        raise Unusable(f"unknown role {role!r}")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    return message(_ROLES[role], as_text(content, "a message's content"))
