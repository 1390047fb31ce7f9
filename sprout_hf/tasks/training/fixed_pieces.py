"""Find the fixed pieces of a task's answers: its labels, tags and tools, its keys, and the values of its closed lists.

All of those are in the task, which is saved with the model, so no piece reveals a value that was copied from a prompt.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from sprout_hf.tasks.definition.answers import ITEMS, FieldPath
from sprout_hf.tasks.definition.field_stats import FieldStats
from sprout_hf.tasks.definition.schemas import listed_in
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.training.json_text import Lexeme, lexemes
from sprout_hf.tokenization.chat import ChatFormat, any_of, calls_of
from sprout_hf.tokenization.rows import Row, answer_of, as_json
from sprout_hf.utils.sampling import seeded_sample

_SAMPLED_ANSWERS = 5000  # a piece that is missing from this sample gets no token
_FREE_VALUE = "\0"  # JSON never holds this character unescaped
_NEVER_IN_A_STRING = re.compile(r'["\n]')


@dataclass(frozen=True, order=True)
class Piece:
    text: str
    name: str = ""  # the label, tool, key or value that it stands for; punctuation has none


Layout = list[Piece | None]  # an answer's pieces, with None for each free value


@dataclass(frozen=True)
class _Answer:
    """A JSON answer, or a call's arguments with what the chat template writes around them."""

    text: str
    opening: Piece | None = None
    closing: str = ""


def fixed_pieces(task: Task, rows: Iterable[Row], chat: ChatFormat, answer_tokens: Collection[str] = ()) -> list[Piece]:
    """Return the pieces that occur in the answers of `rows`, for a model that may have `answer_tokens` already."""
    if task.kind == "labels":
        given = set(map(answer_of, rows))
        return [Piece(label, label) for label in task.labels if label in given]
    if task.kind == "tags":
        (tag_set,) = task.tags
        return [Piece(tag, tag) for tag in tag_set.names]
    rows = seeded_sample(rows, _SAMPLED_ANSWERS)
    if task.kind == "json":
        texts = [answer_of(row) or "" for row in rows]
        answers = [_Answer(text) for text in texts if as_json(text) is not None]
    else:
        answers = _calls(rows, chat)
    definitions = [task.schema, task.tools]
    keys = set(listed_in(definitions, "properties"))
    closed = _closed_fields(answers, set(listed_in(definitions, "enum")))
    closed |= {(own.key, ITEMS) if own.key else (ITEMS,) for own in task.tags if own.separator is None}
    layouts = [_layout(answer, keys, closed) for answer in answers]
    layouts = _with_punctuation_joined(_with_punctuation_joined(layouts))  # twice, to join on both sides of a piece
    pieces = {piece for layout in layouts for piece in layout if piece}
    if answer_tokens:
        pieces = _still_spelt(layouts, answer_tokens)

    # A piece such as ", " would also be cut out of the copied values. One with a quote or a line break cannot be.
    return sorted(piece for piece in pieces if _NEVER_IN_A_STRING.search(piece.text))


def _still_spelt(layouts: list[Layout], answer_tokens: Collection[str]) -> set[Piece]:
    """Return the keys and names that a model's `answer_tokens` leave over.

    Other rows may join the punctuation differently, and their pieces must not replace the tokens that it has learnt.
    """
    learnt, pieces = any_of(answer_tokens), set()
    for layout in layouts:
        fixed_text = "".join(piece.text if piece else _FREE_VALUE for piece in layout)
        for text in learnt.sub(_FREE_VALUE, fixed_text).split(_FREE_VALUE):
            if any(map(str.isalnum, text)):
                pieces.add(Piece(text, text))
    return pieces


def _calls(rows: Iterable[Row], chat: ChatFormat) -> list[_Answer]:
    """Return the rows' calls, or none if the chat template does not write them as JSON."""
    form = chat.call_format({})
    if not form:
        return []
    added = any_of(chat.tokenizer.get_added_vocab())  # a tag that has a token of its own keeps it
    opening, closing = added.split(form.opening)[-1], added.split(form.closing)[0]
    answers = []
    for call in (call for row in rows for call in calls_of(row["completion"][0])):
        tool = Piece(f"{opening}{call['name']}{form.middle}", call["name"])
        answers.append(_Answer(json.dumps(call["arguments"], ensure_ascii=False), tool, closing))
    return answers


def _closed_fields(answers: Sequence[_Answer], allowed: set[str]) -> set[FieldPath]:
    """Return the fields whose strings are among those `allowed`, and so common that a new row will need no other."""
    fields: dict[FieldPath, FieldStats] = defaultdict(FieldStats)
    for lexeme in (lexeme for answer in answers for lexeme in lexemes(answer.text) if not lexeme.is_key):
        fields[lexeme.path].add(lexeme.value, prompt="")
    return {path for path, field in fields.items() if field.strings.keys() <= allowed and field.is_closed_set}


def _layout(answer: _Answer, keys: set[str], closed: set[FieldPath]) -> Layout:
    """Cut an answer into pieces. A key's piece runs up to the start of its value, or includes a fixed one."""
    text, position = answer.text, 0
    layout: Layout = [answer.opening] if answer.opening else []
    for lexeme in lexemes(text):
        before = Piece(text[position : lexeme.start])
        if before.text.strip() == ":" and layout[-1]:
            key = layout.pop()
            before = _joined(key, before) if key else before
        if _is_fixed(lexeme, keys, closed):
            own = Piece(text[lexeme.start : lexeme.end], str(json.dumps(lexeme.value, ensure_ascii=False)))
            layout += [_joined(before, own)] if before.name else [before, own]
            position = lexeme.end
        elif isinstance(lexeme.value, str):
            layout += [_joined(before, Piece('"')), None]
            position = lexeme.end - 1
        else:  # a number's token may begin with its space
            layout += [Piece(before.text.rstrip(" "), before.name), None]
            position = lexeme.end
    return [*layout, Piece(text[position:] + answer.closing)]


def _is_fixed(lexeme: Lexeme, keys: set[str], closed: set[FieldPath]) -> bool:
    if lexeme.is_key:
        return lexeme.value in keys
    if isinstance(lexeme.value, str):
        return lexeme.path in closed
    return lexeme.value is None or isinstance(lexeme.value, bool)


def _with_punctuation_joined(layouts: list[Layout]) -> list[Layout]:
    """Join each piece to the one that always follows it, if either is only punctuation. That removes no choice."""
    followers: dict[Piece | None, set[Piece | None]] = defaultdict(set)
    for piece, following in (pair for layout in layouts for pair in pairwise([*layout, None])):
        followers[piece].add(following)

    def join(layout: Layout) -> Layout:
        joined: Layout = []
        for piece in layout:
            last = joined[-1] if joined else None
            if last and piece and followers.get(last) == {piece} and not (last.name and piece.name):
                joined[-1] = _joined(last, piece)
            else:
                joined.append(piece)
        return joined

    return list(map(join, layouts))


def _joined(first: Piece, second: Piece) -> Piece:
    return Piece(first.text + second.text, f"{first.name} {second.name}".strip())
