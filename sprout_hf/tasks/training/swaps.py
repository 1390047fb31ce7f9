"""Swap the values that answers copy from their prompts between rows, so that a model learns to copy and not to recall.

A value changes in the prompt and in the answer together. Two rows lend each other values only if they agree in all
that is not copied, such as a tool, an entity's type or a dish's cuisine, so a swap never makes the rest untrue.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.tasks.definition.answers import FieldPath, Place
from sprout_hf.tasks.definition.words import find_words
from sprout_hf.tasks.training.json_text import Lexeme, lexemes
from sprout_hf.tokenization.chat import calls_of, reasoning_of
from sprout_hf.tokenization.rows import Row, as_json, strings_in

Span = tuple[int, int]

_SWAPPED_SHARE = 0.5
_COPIED_SHARE = 0.9  # a field is copied if this share of its strings are in their prompts
_OPEN_SHARE = 0.7  # a field can hold anything if this share of its values differ
_RANDOM_SHARE = 0.3  # of the swaps in such a field, those that get a random first word
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]{2,}\b")
_WORD_TOKEN = re.compile(r"[Ġ▁]([A-Za-z][a-z]{3,})")  # byte-level BPE and SentencePiece each mark a space


@dataclass(frozen=True)
class _Slot:
    """A value that can be swapped, with its place in the user's message and in the answer."""

    pool: tuple[Hashable, ...]  # its field, and the values beside it that are not copied; a pool shares its values
    in_prompt: Span
    in_answer: Span


class ValueSwaps:
    """Swaps values among the training `rows`. It never gives a prompt whose `prompt_hash` is `forbidden`.

    `Oslo` is tokenized differently after a space and after a quote, which causes copying errors. So some values get a
    random first word from the tokenizer's `vocabulary`, unless they are among the `enums` of a schema.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        forbidden: Container[int] = (),
        vocabulary: Iterable[str] = (),
        enums: Container[str] = (),
    ) -> None:
        self.rows, self.forbidden = list(rows), forbidden
        self.words = sorted(match[1] for match in map(_WORD_TOKEN.fullmatch, vocabulary) if match)
        copied = _copied_fields(self.rows)
        slots = [_slots(row, copied) for row in self.rows]
        # Each pool holds its values as the prompt has them, and as the answer writes them.
        self.pools: dict[tuple[Hashable, ...], list[tuple[str, str]]] = defaultdict(list)
        for row, own in zip(self.rows, slots, strict=True):
            for slot in own:
                texts = _message(row)[slice(*slot.in_prompt)], _answer_text(row)[slice(*slot.in_answer)]
                self.pools[slot.pool].append(texts)
        has_a_choice = {pool for pool, values in self.pools.items() if len(set(values)) > 1}
        self.slots = [[slot for slot in own if slot.pool in has_a_choice] for own in slots]
        # A random word would say nothing about a value beside it that is not copied, such as an entity's type.
        self.open_pools = set()
        for pool, values in self.pools.items():
            mostly_differ = len(set(values)) > _OPEN_SHARE * len(values)
            if len(pool) == 1 and mostly_differ and not any(value in enums for value, _ in values):
                self.open_pools.add(pool)

    @property
    def swappable(self) -> list[int]:
        """The indices of the rows that have a value to swap."""
        return [index for index, slots in enumerate(self.slots) if slots]

    def swapped(self, index: int, rng: np.random.Generator) -> Row:
        """Return the row at `index`, with each of its values replaced by another row's, or else kept, by chance."""
        row = self.rows[index]
        in_prompt, in_answer = {}, {}
        for slot in self.slots[index]:
            if rng.random() < _SWAPPED_SHARE:
                in_prompt[slot.in_prompt], in_answer[slot.in_answer] = self._draw(slot.pool, rng)
        message = _replaced(_message(row), in_prompt)
        swapped = _with_answer_text(row, _replaced(_answer_text(row), in_answer))
        swapped["prompt"] = [*row["prompt"][:-1], row["prompt"][-1] | {"content": message}]
        is_clear = all(len(find_words(value, message)) == 1 for value in in_prompt.values())
        return swapped if is_clear and prompt_hash(swapped) not in self.forbidden else row

    def _draw(self, pool: tuple[Hashable, ...], rng: np.random.Generator) -> tuple[str, str]:
        """Return a value of the `pool`, as the prompt has it and as the answer writes it."""
        value, written = self.pools[pool][rng.integers(len(self.pools[pool]))]
        first = _FIRST_WORD.match(value)
        if not (first and self.words and pool in self.open_pools and rng.random() < _RANDOM_SHARE):
            return value, written
        word = self.words[rng.integers(len(self.words))]
        value = (word.capitalize() if value[0].isupper() else word.lower()) + value[first.end() :]
        return value, json.dumps(value, ensure_ascii=False)


def _message(row: Row) -> str:
    return row["prompt"][-1]["content"]


def _answer_text(row: Row) -> str:
    """Return a row's answer as JSON, in which a call is `{TOOL: ARGUMENTS}`. Any other answer gives an empty list."""
    turn, *more = row["completion"]
    calls = [{call["name"]: call["arguments"]} for call in calls_of(turn)]
    if more or reasoning_of(turn) or (calls and turn["content"].strip()):  # those words may repeat a value
        return "[]"
    if calls:
        return json.dumps(calls, ensure_ascii=False)
    return "[]" if as_json(turn["content"]) is None else turn["content"]


def _with_answer_text(row: Row, text: str) -> Row:
    (turn,) = row["completion"]
    if not turn.get("tool_calls"):
        return row | {"completion": [turn | {"content": text}]}
    calls = []
    for call, written in zip(turn["tool_calls"], json.loads(text), strict=True):
        function = call["function"]
        calls.append(call | {"function": function | {"arguments": written[function["name"]]}})
    return row | {"completion": [turn | {"tool_calls": calls}]}


def _values(row: Row) -> list[Lexeme]:
    return [lexeme for lexeme in lexemes(_answer_text(row)) if not lexeme.is_key and lexeme.value is not None]


def _copied_fields(rows: list[Row]) -> set[FieldPath]:
    seen, copied = Counter[FieldPath](), Counter[FieldPath]()
    for row in rows:
        for value in _values(row):
            seen[value.path] += 1
            copied[value.path] += isinstance(value.value, str) and bool(find_words(value.value, _message(row)))
    return {path for path in seen if copied[path] >= _COPIED_SHARE * seen[path]}


def _slots(row: Row, copied_fields: set[FieldPath]) -> list[_Slot]:
    """Return the copied values that stand once in the message, as whole words, and that no other value touches."""
    message, values = _message(row), _values(row)
    spans = {value: find_words(value.value, message) if isinstance(value.value, str) else [] for value in values}
    copied = [value for value in values if value.path in copied_fields and spans[value]]
    uncopied = [value for value in values if value not in copied]
    elsewhere = "\n".join(strings_in([[turn["content"] for turn in row["prompt"][:-1]], row.get("documents")]))
    slots = []
    for value in copied:
        (start, end), *repeats = spans[value]
        if repeats or message[start:end] != value.value or find_words(message[start:end], elsewhere):
            continue
        others = [span for other in values if other is not value for span in spans[other]]
        if any(start < other_end and other_start < end for other_start, other_end in others):
            continue
        context = [other for other in uncopied if not _in_another_item(other.place, value.place)]
        # What stands outside a list may describe one of its places, as a parallel list of types does.
        item = _item_of(value.place)
        field = value.path if all(other.place[: len(item)] == item for other in context) else value.place
        pool = (field, *((other.path, other.value) for other in context))
        slots.append(_Slot(pool, (start, end), (value.start, value.end)))
    return slots


def _item_of(place: Place) -> Place:
    """Return the place of the innermost item of a list that holds `place`, or else that of the whole answer."""
    ends = [index + 1 for index, step in enumerate(place) if isinstance(step, int)]
    return place[: max(ends, default=0)]


def _in_another_item(place: Place, own: Place) -> bool:
    """Return whether the two places lie in different items of one list, as two entities or two calls do."""
    first_difference = next((step for step, own_step in zip(place, own, strict=False) if step != own_step), None)
    return isinstance(first_difference, int)


def _replaced(text: str, replacements: dict[Span, str]) -> str:
    for (start, end), replacement in sorted(replacements.items(), reverse=True):
        text = text[:start] + replacement + text[end:]
    return text
