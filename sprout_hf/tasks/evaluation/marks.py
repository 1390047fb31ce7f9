"""Mark what is wrong in an answer: its fields, its tags, or the words in which a rewrite differs from the expected."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from sprout_hf.data.records import as_text
from sprout_hf.tasks.definition.answers import ITEMS, AnswerKind, FieldPath, as_calls
from sprout_hf.tasks.definition.tags import NO_TAGS
from sprout_hf.tasks.scoring.edits import tokens_of
from sprout_hf.tasks.scoring.fields import canonical, comparable
from sprout_hf.tasks.scoring.structures import comparable_json

# A piece of an answer, after its mark: "extra" if it should not be there, "missing" if it should, and otherwise "".
Piece = tuple[str, str]


def marked(prediction: str, answer: str, kind: AnswerKind) -> list[Piece]:
    """Return the prediction with the parts of the `answer` that it lacks, or nothing if the two cannot be aligned."""
    if kind.name == "tags":
        given, expected = (kind.tags[0].in_answer(text) for text in (prediction, answer))
        return list(_joined([[piece] for piece in _set_pieces(given, expected)])) or [("", NO_TAGS)]
    if kind.are_edits:
        return list(_text_pieces(prediction, answer))
    if kind.name == "json":
        values = [comparable_json(text, kind) for text in (prediction, answer)]
    elif kind.name == "tool_calls":
        calls = [[{call["name"]: call["arguments"]} for call in as_calls(text)] for text in (prediction, answer)]
        values = [[comparable(call, kind) for call in own] or None for own in calls]
    else:
        return []
    return [] if None in values else list(_json_pieces(values[0], values[1], kind, ()))


def _text_pieces(prediction: str, answer: str) -> Iterator[Piece]:
    given, expected = tokens_of(prediction), tokens_of(answer)
    for change, start, end, first, last in SequenceMatcher(None, given, expected, autojunk=False).get_opcodes():
        if end > start:
            yield "" if change == "equal" else "extra", "".join(given[start:end])
        if change != "equal" and last > first:
            yield "missing", "".join(expected[first:last])


def _set_pieces(given: list[str], expected: list[str]) -> list[Piece]:
    own = [("" if item in expected else "extra", item) for item in given]
    return own + [("missing", item) for item in expected if item not in given]


def _json_pieces(given: object, expected: object, kind: AnswerKind, path: FieldPath) -> Iterator[Piece]:
    if canonical(given) == canonical(expected):
        yield "", _as_json(given)
    elif isinstance(given, dict) and isinstance(expected, dict):
        members = [list(_member_pieces(key, given, expected, kind, path)) for key in given | expected]
        yield from [("", "{"), *_joined(members), ("", "}")]
    elif isinstance(given, list) and isinstance(expected, list):
        if len(given) == len(expected) and path not in kind.sets:
            items = [list(_json_pieces(*pair, kind, (*path, ITEMS))) for pair in zip(given, expected, strict=True)]
        else:
            items = [[piece] for piece in _set_pieces(list(map(_as_json, given)), list(map(_as_json, expected)))]
        yield from [("", "["), *_joined(items), ("", "]")]
    else:
        yield from [("extra", _as_json(given)), ("", " "), ("missing", _as_json(expected))]


def _member_pieces(key: str, given: dict, expected: dict, kind: AnswerKind, path: FieldPath) -> Iterator[Piece]:
    name = f"{_as_json(key)}: "
    if key not in expected:
        yield "extra", name + _as_json(given[key])
    elif key not in given:
        yield "missing", name + _as_json(expected[key])
    else:
        yield from [("", name), *_json_pieces(given[key], expected[key], kind, (*path, key))]


def _joined(parts: list[list[Piece]]) -> Iterator[Piece]:
    for index, pieces in enumerate(parts):
        yield from [("", ", "), *pieces] if index else pieces


def _as_json(value: object) -> str:
    return as_text([value])[1:-1]
