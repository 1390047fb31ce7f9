"""The supported dataset formats, and how a record in each becomes one of TRL's conversational or text rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sprout_hf.data.cells import without_escapes
from sprout_hf.data.records import Fields, as_flag, as_structure, as_text, is_blank, normalise_key, parse_cell
from sprout_hf.tokenization.rows import (
    REASONING,
    TEMPLATE_COLUMNS,
    Message,
    Row,
    UnusableRecord,
    check_exchange,
    message,
    prompt_and_completion,
)

_HAS_MEDIA = ("it has images, audio or video, which a text model cannot take", "images")  # a cause and a reason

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
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "loss_weight")
# A table's cell may hold messages as text. Any other JSON in a prompt or an answer stays text.
_MESSAGES_CELL = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](content|value|text|parts)["']\s*:).*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""",
    re.I | re.S,
)

_SPEAKER = "(System|Human|User|Assistant|SYSTEM|HUMAN|USER|ASSISTANT): ?"
# The separators are tried from the most to the least distinctive, so that an answer may quote a plainer one.
_TURN_STARTS = [re.compile(rf"{start}{_SPEAKER}") for start in (r"\n{0,2}### ", r"(?:^|\n\n)", r"(?:^|\n)")]

Kind = Literal["preference", "supervised", "text", "prompt"]  # the rows that a format gives; a "prompt" has no answer

CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "inputs")
ANSWERS = ("completion", "output", "response", "answer", "solution", "target", "targets", "assistant", "reply")
CONTEXTS = ("input", "context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_ANY_PROMPT = (*PROMPTS[:2], *CONVERSATIONS, *PROMPTS[2:])


def _message_from_file(role: str, content: str) -> Message:
    return message(role, without_escapes(content) if role == "assistant" else content)


def as_messages(value: object, name: str, unused: set[str], role: str | None = None) -> list[Message]:
    """Read one message or a list of them. If `role` is given, any other value becomes a message from that role."""
    if isinstance(value, str) and (_MESSAGES_CELL.match(value) if role else value.lstrip().startswith("[")):
        value = parse_cell(value, name)
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        value = value["messages"]
    items: Sequence = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, dict) for item in items):
        normalised = ({normalise_key(key): cell for key, cell in item.items()} for item in items)
        turns = [Fields(item, unused, "message field") for item in normalised]
        if all(_is_message(turn, any_role=role is None) for turn in turns):
            return _with_calls_in_one_turn([_read_message(turn) for turn in turns])
    if role is None:
        raise UnusableRecord(f"{name} is not a list of messages with roles")
    return [_message_from_file(role, as_content(value))]


def _with_calls_in_one_turn(turns: list[Message]) -> list[Message]:
    """Join a call to the assistant's turn before it. As two turns, the model would learn to stop after the first."""
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        if "tool_calls" in turn and last["role"] == "assistant" and last.get("weight") == turn.get("weight"):
            content = "\n".join(filter(None, (last["content"], turn["content"])))
            joined[-1] = (
                turn | last | {"content": content, "tool_calls": last.get("tool_calls", []) + turn["tool_calls"]}
            )
        else:
            joined.append(turn)
    return joined


def as_content(value: object) -> str:
    """Return a message's content as text. Text parts are joined, and any other structure becomes JSON."""
    parts = _join_parts(value)
    return as_text(value) if parts is None else parts["text"]


def _is_message(turn: Fields, any_role: bool) -> bool:
    """Return whether an object is a chat message.

    Without `any_role` it could also be data, such as a person with a `role`, so it needs a known role and content.
    """
    if turn.first(*_ROLE_KEYS) is None and turn.left.get("type") in ("system", "human", "ai", "tool"):
        turn.left["role"] = turn.left.pop("type")  # LangChain calls the role `type`
    key = turn.first(*_ROLE_KEYS)
    if key is None:
        return False
    has_content = turn.first(*_CONTENT_KEYS, "tool_calls", "function_call") is not None
    return any_role or (key in ("role", "from") and has_content and normalise_key(as_text(turn.left[key])) in ROLES)


def _read_message(fields: Fields) -> Message:
    spelling = as_text(fields.take(*_ROLE_KEYS))
    role = ROLES.get(normalise_key(spelling))
    if role is None:
        raise UnusableRecord(f"unknown role {spelling!r}")
    content, calls = fields.take(*_CONTENT_KEYS), None
    if role == "call":
        role, content, calls = "assistant", "", content
    parts = None if role == "tool" else _join_parts(content)
    turn = _message_from_file(role, as_text(content) if parts is None else parts["text"])
    if parts and parts["reasoning"]:
        turn[REASONING[0]] = parts["reasoning"]
    if not fields.left and not calls:
        return turn

    if role == "assistant":
        calls = as_structure(calls or fields.take("tool_calls", "function_call"), "a tool call")
        if calls:
            turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        key = fields.first(*REASONING)
        if key and (reasoning := as_text(fields.take(key))).strip():
            turn[key] = reasoning
    key = fields.first(*_WEIGHT_KEYS)
    if key and (mark := as_flag(fields.left[key])) is not None:
        if role == "assistant":
            turn["weight"] = int(mark)
        if role == "assistant" or not mark:
            fields.take(key)
    turn |= {key: text for key in ("name", "tool_call_id") if (text := as_text(fields.take(key)))}
    fields.close()
    return turn


def _tool_call(call: object) -> dict[str, object]:
    """Return a tool call as Transformers' templates take it: under `function`, with the arguments as an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise UnusableRecord("a tool call is not an object", "tool_calls")
    if not function.get("name"):
        raise UnusableRecord("a tool call has no name", "tool_calls")
    given = function.get("arguments", function.get("parameters"))
    function = {"name": function["name"], "arguments": as_structure(given, "a tool call's arguments") or {}}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}


def _join_parts(value: object) -> dict[str, str] | None:
    """Join OpenAI's or Gemini's content parts into `text` and `reasoning`. Return None for any other value."""
    if isinstance(value, dict) and "parts" in value and value.keys() <= {"parts", "role"}:
        value = value["parts"]
    if not isinstance(value, list) or not value or not all(isinstance(part, dict) for part in value):
        return None
    joined = {"text": "", "reasoning": ""}
    for part in value:
        keys = {key for key, item in part.items() if item is not None}
        kind = str(part["type"] if "type" in keys else next(iter(keys)) if len(keys) == 1 else "")
        if re.fullmatch(r"(input_)?(image|audio|video|file)(_url)?|(inline|file)_?data", kind, re.I):
            raise UnusableRecord(*_HAS_MEDIA)
        if re.fullmatch(r"tool_(use|call|result)|function_?(call|response)", kind, re.I):
            raise UnusableRecord("it has a tool call among a message's parts; put it under tool_calls", "tool_calls")
        text = next((part[key] for key in ("text", "value", "thinking") if key in keys), None)
        if not isinstance(text, str) or not re.fullmatch(r"(input_|output_)?text|thinking|reasoning", kind):
            return None
        joined["text" if kind.endswith("text") else "reasoning"] += text
    return joined


def transcript_messages(text: object) -> list[Message] | None:
    """Split a `User: ... Assistant: ...` transcript into messages, or return None if the text is not one.

    A transcript that waits for an answer ends with an empty message.
    """
    if not isinstance(text, str) or not re.match(rf"\s*(### )?{_SPEAKER}", text):
        return None
    for pattern in _TURN_STARTS:
        before, *parts = pattern.split(text.strip())
        pairs = zip(parts[0::2], parts[1::2], strict=True)
        turns = [message(ROLES[speaker.lower()], content) for speaker, content in pairs]
        if not before and {"user", "assistant"} <= {turn["role"] for turn in turns}:
            return turns
    return None


def _unanswered_transcript(text: object) -> list[Message] | None:
    """Return the turns before a final `Assistant:`, or None. A prompt that only quotes a chat has no such ending."""
    turns = transcript_messages(text)
    return turns[:-1] if turns and turns[-1] == message("assistant", "") else None


@dataclass(frozen=True)
class DatasetFormat:
    """A layout of records, such as Alpaca or ShareGPT: the keys that identify it, and how to read a row from it."""

    name: str
    kind: Kind
    rank: int  # where several formats fit, the lowest rank wins; the user must settle a tie
    keys: tuple[str, ...]
    read: Callable[[Fields], Row]
    holds: Callable[[Row], object] = bool  # what else must be true of a row that has the keys

    def convert(self, fields: Fields) -> Row:
        _refuse_media(fields)
        missing = [key for key in self.keys if key not in fields.left]
        if missing:
            raise UnusableRecord(f"it has no {missing[0]!r}")
        row = self.read(fields)
        return row | _read_template_columns(fields) if "prompt" in row and fields.left else row


def _refuse_media(fields: Fields) -> None:
    if not all(is_blank(fields.left.get(key, "")) for key in MEDIA_COLUMNS):
        raise UnusableRecord(*_HAS_MEDIA)


def _read_template_columns(fields: Fields) -> Row:
    """Read the columns that are passed to the chat template, such as `tools`."""
    row = {name: as_structure(fields.take(name), name) for name in TEMPLATE_COLUMNS}
    if not row["tools"] and isinstance(functions := as_structure(fields.take("functions"), "functions"), list):
        row["tools"] = [{"type": "function", "function": function} for function in functions]
    if isinstance(row["documents"], list):
        row["documents"] = [{"text": item} if isinstance(item, str) else item for item in row["documents"]]
    for name in ("tools", "documents"):
        if row[name] and not (isinstance(row[name], list) and all(isinstance(item, dict) for item in row[name])):
            raise UnusableRecord(f"{name} is not a list of objects")
    if row["chat_template_kwargs"] and not isinstance(row["chat_template_kwargs"], dict):
        raise UnusableRecord("chat_template_kwargs is not an object")
    return {name: value for name, value in row.items() if value}


def read_prompt(fields: Fields, key: str | None = None) -> list[Message]:
    """Read the prompt under `key`, or under the first known name, with its context, history and system message."""
    key = key or fields.first(*_ANY_PROMPT)
    if key is None:
        return []
    value = fields.take(key)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference pairs keep tools beside the messages
        fields.left |= {name: item for name, item in value.items() if name != "messages" and item is not None}
    if key in CONVERSATIONS:
        turns = transcript_messages(value) or as_messages(value, key, fields.unused)
    else:
        turns = _unanswered_transcript(value) or as_messages(value, key, fields.unused, "user")
    if len(turns) == 1 and turns[0]["role"] == "user" and key not in CONVERSATIONS:
        parts = [turns[0]["content"], *(as_content(fields.take(name)) for name in CONTEXTS)]
        turns[0]["content"] = "\n\n".join(part for part in parts if part.strip())
    return _prepend_history(fields, turns)


def _prepend_history(fields: Fields, turns: list[Message]) -> list[Message]:
    """Put Alpaca's `history` and the system column in front of `turns`."""
    if "history" in fields.left and (history := as_structure(fields.take("history"), "history")):
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [message(("user", "assistant")[i], as_text(pair[i])) for pair in history for i in (0, 1)]
        turns = as_messages(history, "history", fields.unused) + turns
    key = fields.first(*SYSTEMS)
    if key is None:
        return turns
    system = message("system", as_content(fields.left[key]))
    if turns[0]["role"] != "system":
        turns = [system, *turns]
    if turns[0] == system:
        fields.take(key)
    return turns


def _read_answer(fields: Fields, key: str, follows_transcript: bool) -> list[Message]:
    value = fields.take(key)
    if follows_transcript and isinstance(value, str):
        value = value.removeprefix(" ")  # the space after `Assistant:`
    return as_messages(value, key, fields.unused, "assistant")


def _answered(prompt_key: str, answer_key: str, fields: Fields) -> Row:
    transcript = _unanswered_transcript(fields.left[prompt_key]) is not None
    prompt, answer = read_prompt(fields, prompt_key), _read_answer(fields, answer_key, transcript)
    if len(answer) > len(prompt) and answer[: len(prompt)] == prompt:  # the answer repeats the whole conversation
        prompt = []
    is_plain = len(answer[-1]) == 2  # it has only a role and content
    if is_plain and (key := fields.first(*REASONING)) and (reasoning := as_text(fields.take(key))).strip():
        answer[-1][key] = reasoning
    return prompt_and_completion(prompt + answer)


def _conversation(key: str, fields: Fields) -> Row:
    turns = read_prompt(fields, key)
    if turns[-1]["role"] != "assistant" and (answer := fields.first(*ANSWERS)):
        turns += _read_answer(fields, answer, follows_transcript=False)
    return prompt_and_completion(turns)


def _transcript(fields: Fields) -> Row:
    turns = transcript_messages(fields.take("text"))
    if turns is None:
        raise UnusableRecord("the text is no transcript")
    return prompt_and_completion(_prepend_history(fields, turns))


def _read_sides(fields: Fields, *keys: str) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt of a preference record, and the answer under each of `keys`."""
    prompt_key = fields.first(*_ANY_PROMPT)
    given = fields.left.get(prompt_key or "", "")
    sides = []
    for key in keys:
        whole = (is_blank(given) or transcript_messages(given)) and transcript_messages(fields.left[key])
        sides.append(whole or _read_answer(fields, key, bool(_unanswered_transcript(given))))
        fields.take(key)
    if any(side[:-1] != sides[0][:-1] for side in sides):
        raise UnusableRecord("chosen and rejected differ before their last turn")
    shared = sides[0][:-1]
    if shared and shared[0]["role"] != "assistant":  # each side is a whole conversation, with the prompt
        if isinstance(given, str) and any(given.strip() == turn["content"].strip() for turn in shared):
            fields.take(prompt_key or "")
        prompt = _prepend_history(fields, shared)
    else:
        prompt = read_prompt(fields) + shared
    if any(side[-1].get("weight") == 0 for side in sides):
        raise UnusableRecord("an answer is marked as not to be trained", "untrained")
    answers = [[{key: value for key, value in side[-1].items() if key != "weight"}] for side in sides]
    return check_exchange(prompt, *answers), answers


def _pair(fields: Fields) -> Row:
    prompt, (chosen, rejected) = _read_sides(fields, "chosen", "rejected")
    if chosen == rejected:
        raise UnusableRecord("chosen and rejected are the same")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _chosen(fields: Fields) -> Row:
    prompt, (chosen,) = _read_sides(fields, "chosen")
    return {"prompt": prompt, "completion": chosen}


def _text(fields: Fields) -> Row:
    text = as_content(fields.take("text"))
    if not text.strip():
        raise UnusableRecord("the text is empty")
    return {"text": text}


def _prompt_alone(key: str, fields: Fields) -> Row:
    return {"prompt": check_exchange(read_prompt(fields, key))}


def read_request(fields: Fields) -> Row:
    """Read only the prompt of a record in any format, whether or not it has an answer."""
    _refuse_media(fields)
    if "chosen" in fields.left:
        turns = _read_sides(fields, "chosen")[0]
    elif not (turns := read_prompt(fields) or read_prompt(fields, fields.first("text"))):
        raise UnusableRecord("it has no prompt")
    if turns[-1]["role"] == "assistant":
        turns = prompt_and_completion(turns)["prompt"]
    return {"prompt": check_exchange(turns), **_read_template_columns(fields)}


def has_text_prompt(record: Row, prompt: list[Message]) -> bool:
    """Return whether the record has `prompt` as one string, rather than as messages."""
    written = record.get(Fields(record, set()).first(*_ANY_PROMPT) or "")
    return isinstance(written, str) and written.strip() in prompt[-1]["content"]


def _is_conversation(key: str, row: Row) -> bool:
    """Return whether the cell holds a conversation. A `dialogue` column may instead be text to summarise."""
    value = row[key]
    return not isinstance(value, str) or value.lstrip().startswith("[") or transcript_messages(value) is not None


_NAMES = {"conversations": "ShareGPT", "contents": "Gemini", "instruction/output": "Alpaca"}
_PAIR_RANKS = {"instruction/output": 1, "prompt/completion": 1, "prompt/output": 2}


def _supervised_formats() -> list[DatasetFormat]:
    formats = []
    for prompt in PROMPTS:
        for answer in ANSWERS:
            name = f"{prompt}/{answer}"
            rank = _PAIR_RANKS.get(name, 5 if prompt in CONTEXTS else 4)  # beside a question, `input` is its context
            read = partial(_answered, prompt, answer)
            formats.append(DatasetFormat(_NAMES.get(name, name), "supervised", rank, (prompt, answer), read))
    for key in CONVERSATIONS:
        read, holds = partial(_conversation, key), partial(_is_conversation, key)
        rank = 1 if key in CONVERSATIONS[:2] else 3
        formats.append(DatasetFormat(_NAMES.get(key, key), "supervised", rank, (key,), read, holds))
    return formats


REQUEST_KEYS = (*_ANY_PROMPT, "chosen", "text")
TEXT = DatasetFormat("text", "text", 8, ("text",), _text)
DATASET_FORMATS = (
    DatasetFormat("preference pairs", "preference", 0, ("chosen", "rejected"), _pair),
    *_supervised_formats(),
    DatasetFormat("the chosen side of preference pairs", "supervised", 6, ("chosen",), _chosen),
    DatasetFormat("transcripts", "supervised", 7, ("text",), _transcript, lambda row: transcript_messages(row["text"])),
    TEXT,
    *(
        DatasetFormat("prompts", "prompt", rank, (key,), partial(_prompt_alone, key))
        for rank, key in enumerate(PROMPTS, 9)
    ),
)
