"""Recognise a file's shape from its keys, and turn its records into TRL's conversational rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sprout_hf.data.messages import (
    MEDIA,
    TOOL_CALLS,
    as_messages,
    as_text,
    check_exchange,
    message,
    transcript_messages,
)
from sprout_hf.data.records import Message, Row, Unusable, normal_key
from sprout_hf.errors import SproutError

Kind = Literal["preference", "supervised", "text", "prompt"]  # what a shape gives; a "prompt" has no answer
Purpose = Literal["any", "supervised", "preference", "text", "prompts"]  # what the rows are read for

_ALIASES = {
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
}
_PROMPT_KEYS = ("prompt", "instruction", "messages", "conversations", "question", "input")
_COLUMNS = (*_PROMPT_KEYS, "system", "history", "completion", "output", "chosen", "rejected", "text")


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    rank: int  # where several fit, the lowest wins; a tie is for the user to settle
    keys: frozenset[str]
    read: Callable[[Row], Row]

    def convert(self, row: Row) -> Row:
        if any(row.get(key) not in (None, "", [], "[]") for key in ("tools", "functions")):
            raise Unusable(*TOOL_CALLS)
        if isinstance(row.get("input"), dict) and row["input"].get("tools"):
            raise Unusable(*TOOL_CALLS)
        if any(row.get(key) for key in ("image", "images", "audio", "audios", "video", "videos")):
            raise Unusable(*MEDIA)
        if missing := sorted(key for key in self.keys if row.get(key) is None):
            raise Unusable(f"it has no {missing[0]!r}")
        return self.read(row)


class Columns:
    """The user's `--columns ours=theirs,...`. With any given, only those columns are read."""

    def __init__(self, option: str | None, more_names: Sequence[str], more_aliases: Mapping[str, str]) -> None:
        self.mapping: dict[str, str] = {}
        self._aliases, names = {**_ALIASES, **more_aliases}, (*_COLUMNS, *more_names)
        for pair in option.split(",") if option else []:
            ours, _, theirs = map(normal_key, pair.partition("="))
            if not theirs or ours not in names:
                raise SproutError(f"--columns takes NAME=COLUMN with a name among {', '.join(names)}; got {pair!r}")
            self.mapping[ours] = theirs
        self.known = set(self.mapping.values()) or {*names, *self._aliases}

    def rename(self, row: Row) -> Row:
        if not self.mapping:
            return {self._aliases.get(key, key): value for key, value in row.items()}
        refused = {key: row[key] for key in ("tools", "functions", "image", "images") if key in row}
        return refused | {ours: row[theirs] for ours, theirs in self.mapping.items() if theirs in row}


def recognise(name: str, rows: Iterable[Row], columns: Columns, wanted: Iterable[Kind], more: Iterable[Shape]) -> Shape:
    """The shape of the file `name`, from its first `rows`, among those of the `wanted` kinds."""
    rows, shapes = list(rows), sorted([*_SHAPES, *more], key=lambda shape: shape.rank)
    found = list(dict.fromkeys(key for row in rows for key in row))
    keys = ", ".join(found[:20]) or "none"
    if absent := [column for column in columns.mapping.values() if column not in found]:
        raise SproutError(f"{name} has no column {absent[0]!r}; its keys are: {keys}")
    present = [{key for key, value in columns.rename(row).items() if value is not None} for row in rows]
    counts = Counter(shape for row in present for shape in shapes if shape.kind in wanted and shape.keys <= row)
    fitting = [shape for shape in shapes if 2 * counts[shape] > max(counts.values(), default=0)]
    if not fitting:
        example = "prompt=A,chosen=B,rejected=C" if set(wanted) == {"preference"} else "prompt=A,completion=B"
        raise SproutError(f"{name}: no usable shape has the keys {keys}; name the columns with --columns {example}")
    if fitting[0].kind != "preference" and (chosen := [shape for shape in fitting if "chosen" in shape.keys]):
        # In a preference file, messages may be the prompt alone.
        return next((shape for shape in fitting if "output" in shape.keys), chosen[0])
    best, *rivals = [shape for shape in fitting if shape.rank == fitting[0].rank]
    if rivals:
        example = ",".join(f"{key}={key}" for key in sorted(best.keys))
        raise SproutError(
            f"{name}: the keys {keys} fit both {best.name} and {rivals[0].name}; choose with --columns {example}"
        )
    return best


def read_prompt(row: Row) -> list[Message]:
    key = next((key for key in _PROMPT_KEYS if row.get(key) is not None), None)
    if key is None:
        return []
    if key == "instruction" or (key == "prompt" and isinstance(row[key], str) and isinstance(row.get("input"), str)):
        parts = (as_text(row[key], key), as_text(row.get("input"), "input"))
        turns = [message("user", "\n\n".join(part for part in parts if part.strip()))]
    else:
        turns = as_messages(row[key], key, None if key in ("messages", "conversations") else "user")
    return _with_context(row, turns)


def _with_context(row: Row, turns: list[Message]) -> list[Message]:
    """Put Alpaca's `history` and a `system` column in front."""
    history = row.get("history") or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise Unusable("history is not a list of [question, answer] pairs")
    roles = ("user", "assistant")
    turns = [message(roles[i], as_text(pair[i], "history")) for pair in history for i in (0, 1)] + turns
    if row.get("system") and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, message("system", as_text(row["system"], "system")))
    return turns


def _supervised(prompt: list[Message], completion: list[Message]) -> Row:
    # Earlier turns of a completion belong to the prompt.
    return {"prompt": check_exchange(prompt + completion[:-1], completion[-1:]), "completion": completion[-1:]}


def _answered(prompt_key: str, answer_key: str) -> Callable[[Row], Row]:
    def read(row: Row) -> Row:
        own = {key: row.get(key) for key in (prompt_key, "input", "system", "history")}
        return _supervised(read_prompt(own), as_messages(row[answer_key], answer_key, "assistant"))

    return read


def _conversation(key: str) -> Callable[[Row], Row]:
    return lambda row: _supervised([], _with_context(row, as_messages(row[key], key)))


def _preference(row: Row) -> Row:
    chosen, rejected = (as_messages(row[key], key, "assistant") for key in ("chosen", "rejected"))
    if not any(row.get(key) for key in _PROMPT_KEYS) and len(chosen) == len(rejected) == 1:
        chosen, rejected = (transcript_messages(side[0]["content"]) or side for side in (chosen, rejected))
    if len(chosen) > 1 or len(rejected) > 1:  # whole conversations, which carry their own prompt
        if chosen[:-1] != rejected[:-1]:
            raise Unusable("chosen and rejected differ before their last turn")
        prompt, chosen, rejected = _with_context(row, chosen[:-1]), chosen[-1:], rejected[-1:]
    else:
        prompt = read_prompt(row)
    return {"prompt": check_exchange(prompt, chosen, rejected), "chosen": chosen, "rejected": rejected}


def _pair(row: Row) -> Row:
    pair = _preference(row)
    if pair["chosen"] == pair["rejected"]:
        raise Unusable("chosen and rejected are the same")
    return pair


def _chosen(row: Row) -> Row:
    pair = _preference(row | {"rejected": row["chosen"]})
    return {"prompt": pair["prompt"], "completion": pair["chosen"]}


def _text(row: Row) -> Row:
    if not (text := as_text(row["text"], "text").strip()):
        raise Unusable("the text is empty")
    return {"text": text}


def _prompt_alone(row: Row) -> Row:
    return {"prompt": check_exchange(read_prompt(row))}


def _shape(name: str, kind: Kind, rank: int, keys: str, read: Callable[[Row], Row]) -> Shape:
    return Shape(name, kind, rank, frozenset(keys.split()), read)


_SHAPES = (
    _shape("preference pairs", "preference", 0, "chosen rejected", _pair),
    _shape("messages", "supervised", 1, "messages", _conversation("messages")),
    _shape("Alpaca", "supervised", 1, "instruction output", _answered("instruction", "output")),
    _shape("prompt/completion", "supervised", 1, "prompt completion", _answered("prompt", "completion")),
    _shape("ShareGPT", "supervised", 1, "conversations", _conversation("conversations")),
    _shape("prompt/output", "supervised", 2, "prompt output", _answered("prompt", "output")),
    _shape("the chosen side of preference pairs", "supervised", 3, "chosen", _chosen),
    _shape("text", "text", 4, "text", _text),
    _shape("prompts", "prompt", 5, "prompt", _prompt_alone),
    _shape("instructions", "prompt", 6, "instruction", _prompt_alone),
)
