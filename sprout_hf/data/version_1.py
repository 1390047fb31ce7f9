"""Data as the first release read it, faults and all, so that a run which it paused goes on over the same rows."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from sprout_hf.data.chat import ChatFormat, Exchange
from sprout_hf.data.encoding import Encoder, Tokens
from sprout_hf.data.messages import message
from sprout_hf.data.records import Message, Note, Row, Unusable
from sprout_hf.data.transcripts import transcript_messages
from sprout_hf.data.values import parse_json

VALIDATION_FRACTION = 0.01

_FILE = re.compile(r"(?!(readme|licen[cs]e|notice)\.).*\.(jsonl?|ndjson|[ct]sv|parquet|txt)(\.gz)?", re.I)
_ANSWERS = ("completion", "output", "chosen", "rejected", "preferred_output", "non_preferred_output")
_TURNS = ("prompt", "question", "input", "messages", "conversations", "chosen_messages", "rejected_messages", *_ANSWERS)
_COLUMNS = (*_TURNS, "instruction", "system", "history", "text", "image", "images", "audio", "video")
_ROLES = ("system", "developer", "user", "human", "assistant", "gpt", "chatgpt", "bot", "model")


def reads_file(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def as_seen(record: Row, mapping: Mapping[str, str], task_columns: Collection[str]) -> Row | Unusable:
    """The record without all that the release ignored."""
    if any(record.get(key) not in (None, "", [], "[]") for key in ("tools", "functions")):
        return Unusable("it has tool definitions", "tool_calls")
    names = {theirs: ours for ours, theirs in mapping.items()} or {key: key for key in _COLUMNS}
    if not mapping and record.get("story") is not None:
        names |= {key: key for key in (*task_columns, "random_sentence")}
    if not {"instruction", "prompt", "chosen", "preferred_output"} & {names.get(key) for key in record}:
        names = {theirs: ours for theirs, ours in names.items() if ours not in ("question", "input", "output")}
    try:
        return {key: _cell(names[key], value) for key, value in record.items() if key in names}
    except Unusable as problem:
        return problem


def _cell(name: str, value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        return str(value)
    if name not in _TURNS:
        return value
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', value):
        value = parse_json(value) if re.search(rf'"(role|from)"\s*:\s*"({"|".join(_ROLES)})"', value, re.I) else value
    if isinstance(value, str):
        stays_text = re.match(r"\s*\[\s*\{\s*'", value) or (name not in _ANSWERS and transcript_messages(value))
        return [message("assistant" if name in _ANSWERS else "user", value)] if stays_text else value
    turns = value.get("messages", [value]) if isinstance(value, dict) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None if isinstance(value, list) else value
    turns = [{key.lower(): own for key, own in turn.items()} for turn in turns]
    if all(turn.get("role") or turn.get("from") for turn in turns):
        return list(map(_turn, turns))
    if all({"text", "value"} & turn.keys() for turn in turns):
        return "".join(str(turn.get("text") or turn.get("value") or "") for turn in turns)
    raise Unusable(f"{name} is not text")


def _turn(turn: Row) -> Row:
    if str(turn.get("role") or turn.get("from")).strip().lower() not in _ROLES or turn.get("tool_calls"):
        raise Unusable("it has tool calls or an unknown role")
    return {key: turn[key] for key in ("role", "from", "content", "value") if key in turn}


def tidied(row: Row) -> Row:
    """The release stripped texts and answers."""

    def stripped(turn: Message) -> Message:
        return turn | {"content": turn["content"].strip()} if turn["role"] == "assistant" else turn

    return {key: own.strip() if isinstance(own, str) else list(map(stripped, own)) for key, own in row.items()}


class _WholeEndings(ChatFormat):
    def exchange(self, messages: list[Message], row: Row) -> Exchange:
        prompt, whole = self.prompt(messages[:-1], row), self.render(messages, row).rstrip()
        if not whole.startswith(prompt):
            raise Unusable("the chat template's prompt is not the start of its whole conversation")
        special = tuple(own.content for own in self.tokenizer.added_tokens_decoder.values() if own.special)
        return Exchange(prompt, whole[len(prompt) :] + ("" if whole.endswith(special) else self.tokenizer.eos_token))


class Version1Encoder(Encoder):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)  # type: ignore[arg-type]
        self.bos, self.chat = None, _WholeEndings(self.tokenizer, self.chat.date)

    def row(self, row: Row, notes: list[Note] | None = None) -> tuple[Tokens, ...]:
        if len(sequences := super().row(row)) > 1 and "completion" in row:
            raise Unusable("the chat template rewrites earlier turns")
        return sequences

    def pieces(self, before: list[int], ids: list[int]) -> list[str]:
        return self.tokenizer.backend_tokenizer.decode_batch([[token] for token in ids])
