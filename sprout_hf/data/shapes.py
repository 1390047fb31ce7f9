"""The shapes that files have, and how a record of each becomes one of TRL's conversational rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sprout_hf.data.messages import MEDIA, REASONING, as_content, as_messages, check_exchange, is_trained, message
from sprout_hf.data.records import Message, Row, Unusable
from sprout_hf.data.transcripts import transcript_messages, waiting_prompt
from sprout_hf.data.values import Fields, as_structure, as_text, is_blank

Kind = Literal["preference", "supervised", "text", "prompt"]  # what a shape gives; a "prompt" has no answer
Purpose = Literal["any", "supervised", "preference", "unpaired", "text", "prompts"]  # what the rows are read for

CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "inputs")
ANSWERS = ("completion", "output", "response", "answer", "solution", "target", "targets", "assistant", "reply")
CONTEXTS = ("input", "context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TEMPLATE_COLUMNS = ("tools", "documents", "chat_template_kwargs")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_ANY_PROMPT = (*PROMPTS[:2], *CONVERSATIONS, *PROMPTS[2:])


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    rank: int  # where several fit, the lowest wins; a tie is for the user to settle
    keys: tuple[str, ...]
    read: Callable[[Fields], Row]
    holds: Callable[[Row], object] = bool  # what else must be true of a row that has the keys

    def convert(self, fields: Fields) -> Row:
        if not all(is_blank(fields.left.get(key, "")) for key in MEDIA_COLUMNS):
            raise Unusable(*MEDIA)
        if missing := [key for key in self.keys if key not in fields.left]:
            raise Unusable(f"it has no {missing[0]!r}")
        row = self.read(fields)
        return row | _for_the_template(fields) if "prompt" in row and fields.left else row


def _for_the_template(fields: Fields) -> Row:
    row = {name: as_structure(fields.take(name), name) for name in TEMPLATE_COLUMNS}
    if not row["tools"] and isinstance(functions := as_structure(fields.take("functions"), "functions"), list):
        row["tools"] = [{"type": "function", "function": function} for function in functions]
    if isinstance(row["documents"], list):
        row["documents"] = [{"text": own} if isinstance(own, str) else own for own in row["documents"]]
    for name in ("tools", "documents"):
        if row[name] and not (isinstance(row[name], list) and all(isinstance(own, dict) for own in row[name])):
            raise Unusable(f"{name} is not a list of objects")
    if row["chat_template_kwargs"] and not isinstance(row["chat_template_kwargs"], dict):
        raise Unusable("chat_template_kwargs is not an object")
    return {name: value for name, value in row.items() if value}


def read_prompt(fields: Fields, key: str | None = None) -> list[Message]:
    """The prompt under `key`, or under the first name that a prompt may have, with all that belongs to it."""
    if (key := key or fields.first(*_ANY_PROMPT)) is None:
        return []
    value = fields.take(key)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's pairs keep their tools in there
        fields.left |= {name: own for name, own in value.items() if name != "messages" and own is not None}
    if key in CONVERSATIONS:
        turns = transcript_messages(value) or as_messages(value, key, fields.unused)
    else:
        turns = waiting_prompt(value) or as_messages(value, key, fields.unused, "user")
    if len(turns) == 1 and turns[0]["role"] == "user" and key not in CONVERSATIONS:
        parts = [turns[0]["content"], *(as_content(fields.take(name)) for name in CONTEXTS)]
        turns[0]["content"] = "\n\n".join(part for part in parts if part.strip())
    return _after_history(fields, turns)


def _after_history(fields: Fields, turns: list[Message]) -> list[Message]:
    """Put Alpaca's `history` and a system column in front."""
    if "history" in fields.left and (history := as_structure(fields.take("history"), "history")):
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [message(("user", "assistant")[i], as_text(pair[i])) for pair in history for i in (0, 1)]
        turns = as_messages(history, "history", fields.unused) + turns
    if (key := fields.first(*SYSTEMS)) is None:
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


def _supervised(turns: list[Message]) -> Row:
    """The completion is the last answer that may be trained, with the tool calls that lead to it."""
    end = len(turns)
    if turns[-1].get("weight") == 0:
        end = max((index + 1 for index, turn in enumerate(turns) if is_trained(turn)), default=0)
        if not end:
            raise Unusable("every answer is marked as not to be trained", "untrained")
    start = end - 1
    while (
        start > 1 and "tool" in (turns[start - 1]["role"], turns[start]["role"]) and turns[start - 1]["role"] != "user"
    ):
        start -= 1
    completion = turns[start:end]
    if completion[-1].get("weight") == 1:
        del completion[-1]["weight"]
    return {"prompt": check_exchange(turns[:start], completion), "completion": completion}


def _answered(prompt_key: str, answer_key: str, fields: Fields) -> Row:
    transcript = waiting_prompt(fields.left[prompt_key]) is not None
    prompt, answer = read_prompt(fields, prompt_key), _read_answer(fields, answer_key, transcript)
    if len(answer) > len(prompt) and answer[: len(prompt)] == prompt:  # the whole conversation again
        prompt = []
    if len(answer[-1]) == 2 and (key := fields.first(*REASONING)) and (reasoning := as_text(fields.take(key))).strip():
        answer[-1][key] = reasoning
    return _supervised(prompt + answer)


def _conversation(key: str, fields: Fields) -> Row:
    turns = read_prompt(fields, key)
    if turns[-1]["role"] != "assistant" and (answer := fields.first(*ANSWERS)):
        turns += _read_answer(fields, answer, False)
    return _supervised(turns)


def _transcript(fields: Fields) -> Row:
    if (turns := transcript_messages(fields.take("text"))) is None:
        raise Unusable("the text is no transcript")
    return _supervised(_after_history(fields, turns))


def _sides(fields: Fields, *keys: str) -> tuple[list[Message], list[list[Message]]]:
    """The prompt, and the answer under each key."""
    prompt_key = fields.first(*_ANY_PROMPT)
    given = fields.left.get(prompt_key or "", "")
    sides = []
    for key in keys:
        whole = (is_blank(given) or transcript_messages(given)) and transcript_messages(fields.left[key])
        sides.append(whole or _read_answer(fields, key, bool(waiting_prompt(given))))
        fields.take(key)
    if any(side[:-1] != sides[0][:-1] for side in sides):
        raise Unusable("chosen and rejected differ before their last turn")
    shared = sides[0][:-1]
    if shared and shared[0]["role"] != "assistant":  # whole conversations, which carry their own prompt
        if isinstance(given, str) and any(given.strip() == turn["content"].strip() for turn in shared):
            fields.take(prompt_key or "")
        prompt = _after_history(fields, shared)
    else:
        prompt = read_prompt(fields) + shared
    if any(side[-1].get("weight") == 0 for side in sides):
        raise Unusable("an answer is marked as not to be trained", "untrained")
    answers = [[{key: own for key, own in side[-1].items() if key != "weight"}] for side in sides]
    return check_exchange(prompt, *answers), answers


def _pair(fields: Fields) -> Row:
    prompt, (chosen, rejected) = _sides(fields, "chosen", "rejected")
    if chosen == rejected:
        raise Unusable("chosen and rejected are the same")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _chosen(fields: Fields) -> Row:
    prompt, (chosen,) = _sides(fields, "chosen")
    return {"prompt": prompt, "completion": chosen}


def _text(fields: Fields) -> Row:
    if not (text := as_content(fields.take("text"))).strip():
        raise Unusable("the text is empty")
    return {"text": text}


def _prompt_alone(key: str, fields: Fields) -> Row:
    return {"prompt": check_exchange(read_prompt(fields, key))}


def read_request(fields: Fields) -> Row:
    """The prompt of a record of any shape, whether or not it has an answer."""
    if not all(is_blank(fields.left.get(key, "")) for key in MEDIA_COLUMNS):
        raise Unusable(*MEDIA)
    if "chosen" in fields.left:
        turns = _sides(fields, "chosen")[0]
    elif not (turns := read_prompt(fields) or read_prompt(fields, fields.first("text"))):
        raise Unusable("it has no prompt")
    if turns[-1]["role"] == "assistant":
        turns = _supervised(turns)["prompt"]
    return {"prompt": check_exchange(turns), **_for_the_template(fields)}


def has_text_prompt(record: Row, prompt: list[Message]) -> bool:
    """Whether `prompt` was written as one string, and not as messages."""
    written = record.get(Fields(record, set()).first(*_ANY_PROMPT) or "")
    return isinstance(written, str) and written.strip() in prompt[-1]["content"]


def _is_conversation(key: str, row: Row) -> bool:
    """A `dialogue` column may also be text to summarise."""
    value = row[key]
    return not isinstance(value, str) or value.lstrip().startswith("[") or transcript_messages(value) is not None


_NAMES = {"conversations": "ShareGPT", "contents": "Gemini", "instruction/output": "Alpaca"}
_PAIR_RANKS = {"instruction/output": 1, "prompt/completion": 1, "prompt/output": 2}


def _exchanges() -> list[Shape]:
    shapes = []
    for prompt in PROMPTS:
        for answer in ANSWERS:
            name = f"{prompt}/{answer}"
            rank = _PAIR_RANKS.get(name, 5 if prompt in CONTEXTS else 4)  # beside a question, `input` is its context
            read = partial(_answered, prompt, answer)
            shapes.append(Shape(_NAMES.get(name, name), "supervised", rank, (prompt, answer), read))
    for key in CONVERSATIONS:
        read, holds = partial(_conversation, key), partial(_is_conversation, key)
        shapes.append(
            Shape(_NAMES.get(key, key), "supervised", 1 if key in CONVERSATIONS[:2] else 3, (key,), read, holds)
        )
    return shapes


REQUEST_KEYS = (*_ANY_PROMPT, "chosen", "text")
TEXT = Shape("text", "text", 8, ("text",), _text)
SHAPES = (
    Shape("preference pairs", "preference", 0, ("chosen", "rejected"), _pair),
    *_exchanges(),
    Shape("the chosen side of preference pairs", "supervised", 6, ("chosen",), _chosen),
    Shape("transcripts", "supervised", 7, ("text",), _transcript, lambda row: transcript_messages(row["text"])),
    TEXT,
    *(Shape("prompts", "prompt", rank, (key,), partial(_prompt_alone, key)) for rank, key in enumerate(PROMPTS, 9)),
)
