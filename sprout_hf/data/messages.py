"""Read chat messages out of the many ways in which files hold them."""

import re
from collections.abc import Sequence

from sprout_hf.data.records import Message, Unusable, normal_key
from sprout_hf.data.values import Fields, as_flag, as_structure, as_text, parse_cell

REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("it has images, audio or video, which a text model cannot take", "images")

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter", "customer", "client"], "user"),
    **dict.fromkeys(["assistant", "bot", "chatbot", "model", "ai", "agent", "llm"], "assistant"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "claude", "gemini"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),  # ShareGPT's turn that holds a call as JSON
}
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_MARKS = ("weight", "loss", "train", "training", "loss_weight")
# A table's cell may hold messages as text. Any other JSON in a prompt or an answer stays text.
_MESSAGES_CELL = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](content|value|text|parts)["']\s*:).*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""",
    re.I | re.S,
)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def as_messages(value: object, name: str, unused: set[str], role: str | None = None) -> list[Message]:
    """A list of messages, or one. Where `role` is given, anything else is what that role says."""
    if isinstance(value, str) and (_MESSAGES_CELL.match(value) if role else value.lstrip().startswith("[")):
        value = parse_cell(value, name)
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        value = value["messages"]
    items: Sequence = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, dict) for item in items):
        turns = [Fields({normal_key(key): own for key, own in item.items()}, unused, "message field") for item in items]
        if all(_is_message(turn, any_role=role is None) for turn in turns):
            return [_read_message(turn) for turn in turns]
    if role is None:
        raise Unusable(f"{name} is not a list of messages with roles")
    return [message(role, as_content(value))]


def as_content(value: object) -> str:
    """Text, text parts joined, or any other structure as its JSON."""
    parts = _parts(value)
    return as_text(value) if parts is None else parts["text"]


def check_exchange(prompt: list[Message], *answers: list[Message]) -> list[Message]:
    """Refuse what no template renders faithfully, and return the prompt without an empty system message."""
    prompt = [turn for turn in prompt if turn["role"] != "system" or turn["content"].strip()]
    for answer in answers:
        if not answer or answer[-1]["role"] != "assistant":
            raise Unusable("it does not end with an answer from the assistant")
        if not all(map(_says_something, answer)):
            raise Unusable("the answer is empty")
    if not prompt or not all(map(_says_something, prompt)):
        raise Unusable("the prompt, or a turn in it, is empty")
    if any(turn["role"] == "system" for turns in (prompt[1:], *answers) for turn in turns):
        raise Unusable("a system message stands after the first turn")
    if prompt[0]["role"] == "assistant":
        raise Unusable("the assistant speaks first")
    return prompt


def _says_something(turn: Message) -> bool:
    return bool(turn["content"].strip()) or "tool_calls" in turn or turn["role"] == "tool"


def _is_message(turn: Fields, any_role: bool) -> bool:
    """Where a structure could be the answer itself, such as a person with a `role`, it takes more."""
    if turn.first(*_ROLE_KEYS) is None and turn.left.get("type") in ("system", "human", "ai", "tool"):
        turn.left["role"] = turn.left.pop("type")  # LangChain's
    if (key := turn.first(*_ROLE_KEYS)) is None:
        return False
    has_content = turn.first(*_CONTENT_KEYS, "tool_calls", "function_call") is not None
    return any_role or (key in ("role", "from") and has_content and normal_key(as_text(turn.left[key])) in ROLES)


def _read_message(fields: Fields) -> Message:
    spelling = as_text(fields.take(*_ROLE_KEYS))
    if (role := ROLES.get(normal_key(spelling))) is None:
        raise Unusable(f"unknown role {spelling!r}")
    content, calls = fields.take(*_CONTENT_KEYS), None
    if role == "call":
        role, content, calls = "assistant", "", content
    parts = None if role == "tool" else _parts(content)
    turn = message(role, as_text(content) if parts is None else parts["text"])
    if parts and parts["reasoning"]:
        turn[REASONING[0]] = parts["reasoning"]
    if not fields.left and not calls:
        return turn

    if role == "assistant":
        if calls := as_structure(calls or fields.take("tool_calls", "function_call"), "a tool call"):
            turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if (key := fields.first(*REASONING)) and (reasoning := as_text(fields.take(key))).strip():
            turn[key] = reasoning
    if (key := fields.first(*_MARKS)) and (mark := as_flag(fields.left[key])) is not None:
        if role == "assistant":
            turn["weight"] = int(mark)
        if role == "assistant" or not mark:
            fields.take(key)
    turn |= {key: text for key in ("name", "tool_call_id") if (text := as_text(fields.take(key)))}
    fields.close()
    return turn


def _tool_call(call: object) -> dict[str, object]:
    """As Transformers' templates take it: under `function`, with the arguments as an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise Unusable("a tool call is not an object", "tool_calls")
    if not function.get("name"):
        raise Unusable("a tool call has no name", "tool_calls")
    given = function.get("arguments", function.get("parameters"))
    function = {"name": function["name"], "arguments": as_structure(given, "a tool call's arguments") or {}}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}


def _parts(value: object) -> dict[str, str] | None:
    """The text and the reasoning in OpenAI's or Gemini's parts, or None if `value` is something else."""
    value = value["parts"] if isinstance(value, dict) and "parts" in value.keys() <= {"parts", "role"} else value
    if not isinstance(value, list) or not value or not all(isinstance(part, dict) for part in value):
        return None
    found = {"text": "", "reasoning": ""}
    for part in value:
        keys = {key for key, own in part.items() if own is not None}
        kind = str(part["type"] if "type" in keys else next(iter(keys)) if len(keys) == 1 else "")
        if re.fullmatch(r"(input_)?(image|audio|video|file)(_url)?|(inline|file)_?data", kind, re.I):
            raise Unusable(*MEDIA)
        if re.fullmatch(r"tool_(use|call|result)|function_?(call|response)", kind, re.I):
            raise Unusable("it has a tool call among a message's parts; put it under tool_calls", "tool_calls")
        text = next((part[key] for key in ("text", "value", "thinking") if key in keys), None)
        if not isinstance(text, str) or not re.fullmatch(r"(input_|output_)?text|thinking|reasoning", kind):
            return None
        found["text" if kind.endswith("text") else "reasoning"] += text
    return found
