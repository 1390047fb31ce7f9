"""The baseline for JSON and tool calls: a CRF finds the values that are copied, and classifiers choose the others."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from sprout_hf.data.records import as_text
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import FieldPath
from sprout_hf.tasks.definition.words import TOKEN, find_words
from sprout_hf.tasks.scoring.classifier import Classifier
from sprout_hf.tasks.scoring.tagger import Span, Text, find_spans

_MOST_FIELDS, _MOST_CHOICES = 100, 200  # only the commonest are learnt, so that fitting takes seconds
_ABSENT = ""  # the label of a field that an answer leaves out; any other label is a value as JSON


class Slot(NamedTuple):
    """The place in an answer to which a copied value goes."""

    path: FieldPath
    in_list: bool = False
    key: str | None = None  # in a list of objects, the key that takes the value
    rest: str = "{}"  # and the object's other fields, such as the type of an entity


def predict_objects(
    texts: Sequence[str], answers: Sequence[Json], asked: Sequence[str], classifier: Classifier, tags: Container[str]
) -> tuple[list[Json], bool]:
    """Return an answer for each `asked` text, and whether any value was copied.

    The top-level keys of the training `answers`, such as the names of tools, are chosen first, and then filled in.
    The fields that are named in `tags` are never copied.
    """
    labels = [json.dumps(list(answer)) for answer in answers]
    chosen = classifier.predict(dict(enumerate(labels)))
    fields: dict[FieldPath, dict[int, object]] = defaultdict(dict)  # the value that each training row has there
    for row, answer in enumerate(answers):
        for path, value in _leaves(answer):
            fields[path][row] = value
    paths = sorted(fields, key=lambda path: -len(fields[path]))[:_MOST_FIELDS]

    copied: list[list[tuple[str, Slot]]] = [[] for _ in texts]
    predicted: list[dict[FieldPath, object]] = [{} for _ in asked]
    for path in paths:
        rows = [row for row, answer in enumerate(answers) if path[0] in answer]
        values = {} if path[-1] in tags else _copied_values(path, fields[path], texts)
        for row, own in values.items():
            copied[row] += own
        choices = (
            _empty_values(fields[path], rows, len(asked)) if values else _classified(fields[path], rows, classifier)
        )
        for own_fields, choice in zip(predicted, choices, strict=True):
            if choice != _ABSENT:
                own_fields[path] = json.loads(choice)

    training = [
        (Text(TOKEN.findall(text), label), _located(own, text))
        for text, label, own in zip(texts, labels, copied, strict=True)
    ]
    found = find_spans(training, [Text(TOKEN.findall(text), label) for text, label in zip(asked, chosen, strict=True)])
    numeric = {slot for own in copied for value, slot in own if _is_number(fields[slot.path], slot)}
    for text, spans, own_fields in zip(asked, found, predicted, strict=True):
        tokens = list(TOKEN.finditer(text))
        for start, end, slot in spans:
            value = text[tokens[start].start() : tokens[end - 1].end()]
            _put(own_fields, slot, _as_number(value) if slot in numeric else value)
    return [_nested(own, json.loads(label)) for own, label in zip(predicted, chosen, strict=True)], any(copied)


def _leaves(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, object]]:
    """Yield each value that is no object, with its path. A list is one value."""
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, key))


def _copied_values(
    path: FieldPath, values: dict[int, object], texts: Sequence[str]
) -> dict[int, list[tuple[str, Slot]]]:
    """Return each row's values at `path` with their slots, if most of them appear in their texts."""
    parts: list[tuple[int, object, str | None, object]] = []  # a row, an item, and a key of that item with its value
    for row, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            pairs = item.items() if isinstance(item, dict) else [(None, item)]
            parts += [(row, item, key, part) for key, part in pairs if part not in (None, "")]
    uses = Counter(key for _, _, key, _ in parts)
    finds = Counter(key for row, _, key, part in parts if find_words(as_text(part), texts[row]))
    copied_keys = {key for key in uses if 3 * finds[key] > 2 * uses[key]}

    copied = defaultdict(list)
    for row, item, key, part in parts:
        if key in copied_keys:
            rest = (
                {name: own for name, own in item.items() if name not in copied_keys} if isinstance(item, dict) else {}
            )
            copied[row].append((as_text(part), Slot(path, isinstance(values[row], list), key, json.dumps(rest))))
    return copied


def _empty_values(values: dict[int, object], rows: list[int], count: int) -> list[str]:
    """Return `count` times what the answers usually have where there is nothing to copy: null, [] or no key."""
    labels = [json.dumps(values[row]) if row in values else _ABSENT for row in rows]
    empty = Counter(label for label in labels if label in (_ABSENT, "null", "[]", '""'))
    return [max(empty, key=empty.__getitem__, default=_ABSENT)] * count


def _classified(values: dict[int, object], rows: list[int], classifier: Classifier) -> list[str]:
    """Choose a field's value for each asked text. A list of tags gets a classifier for each, against the rest."""
    lists = {row: value for row, value in values.items() if isinstance(value, list)}
    items = [item for value in lists.values() for item in value]
    if items and all(isinstance(item, str) for item in items):
        return list(map(json.dumps, classifier.predict_tags({row: lists.get(row, []) for row in rows})))
    labels = {row: json.dumps(values[row]) if row in values else _ABSENT for row in rows}
    choices = dict(Counter(labels.values()).most_common(_MOST_CHOICES))
    return classifier.predict({row: label for row, label in labels.items() if label in choices})


def _located(values: list[tuple[str, Slot]], text: str) -> list[Span[Slot]]:
    """Find each value among the tokens of `text`. The longest go first, since they may contain the others."""
    tokens = list(TOKEN.finditer(text))
    starts = {token.start(): index for index, token in enumerate(tokens)}
    ends = {token.end(): index + 1 for index, token in enumerate(tokens)}
    spans: list[Span[Slot]] = []
    for value, slot in sorted(values, key=lambda pair: -len(pair[0])):
        places = [(starts[i], ends[j]) for i, j in find_words(value.strip(), text) if i in starts and j in ends]
        free = [(start, end) for start, end in places if all(end <= own.start or own.end <= start for own in spans)]
        if free:
            spans.append(Span(*free[0], slot))
    return spans


def _is_number(values: dict[int, object], slot: Slot) -> bool:
    """Return whether the first value that was seen in a slot is a number."""
    for value in values.values():
        for item in value if isinstance(value, list) else [value]:
            part = item.get(slot.key) if isinstance(item, dict) else item
            if part is not None:
                return not isinstance(part, str)
    return False


def _as_number(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _put(fields: dict[FieldPath, object], slot: Slot, value: object) -> None:
    """Add a copied value to an answer's `fields`. Outside a list, the first one that was found stays."""
    items = fields.get(slot.path)
    if not slot.in_list:
        fields[slot.path] = items or value
        return
    fields[slot.path] = items = items if isinstance(items, list) else []
    if slot.key is None:
        items.append(value)
    elif items and isinstance(items[-1], dict) and slot.key not in items[-1]:
        items[-1][slot.key] = value
    else:
        items.append({slot.key: value} | json.loads(slot.rest))


def _nested(fields: dict[FieldPath, object], keys: list[str]) -> Json:
    """Build an answer that has these top-level `keys` from its fields."""
    answer: Json = {key: {} for key in keys}
    for path, value in sorted(fields.items(), key=lambda field: len(field[0])):
        if path[0] in answer:
            place = answer
            for key in path[:-1]:
                if not isinstance(place.get(key), dict):
                    place[key] = {}
                place = place[key]
            place[path[-1]] = value
    return answer
