"""Compare two JSON values field by field, and tell from the reference answers how their fields are to be counted."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment

from sprout_hf.data.cells import cell_text
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import ITEMS, AnswerKind, FieldPath, Place
from sprout_hf.tasks.definition.finding_tags import NAME_OF_A_SEQUENCE, NAME_OF_A_SET
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS

_LOPSIDED_SHARE = 2 / 3
_USES_OF_A_TAG = 3
_EMPTY = "(empty)"
_TYPE_OF_AN_ENTITY = {"type", "label", "tag", "kind", "category", "entity", "entity_type"}


def canonical(value: object) -> str:
    """Return one text for all values that are equal as JSON, where 1 equals 1.0 but neither equals true."""

    def number(text: str) -> float:
        parsed = float(text)
        return int(parsed) if parsed.is_integer() else parsed

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def comparable(value: object, kind: AnswerKind, path: FieldPath = ()) -> object:
    """Return `value` with its sets sorted, so that equal answers have one canonical text."""
    if isinstance(value, dict):
        return {key: comparable(item, kind, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        items = [comparable(item, kind, (*path, ITEMS)) for item in value]
        return sorted(items, key=canonical) if _is_set(value, kind, path) else items
    # A CSV file has "4" where a DataFrame of the same table has 4.
    return cell_text(value) if kind.from_columns and len(path) == 1 and value is not None else value


def without_usual(value: object, kind: AnswerKind, place: Place = ()) -> object:
    """Return `value` with null wherever it has the usual value, and with a mark where it is empty in its stead."""
    if place in kind.usual_values:
        if canonical(value) == kind.usual_values[place]:
            return None
        if value in (None, "", []):
            return _EMPTY
    if isinstance(value, dict):
        return {key: without_usual(item, kind, (*place, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_usual(item, kind, (*place, index)) for index, item in enumerate(value)]
    return value


def count_fields(value: object, kind: AnswerKind, path: FieldPath = ()) -> int:
    """Count the values at any depth that are neither null nor empty text."""
    if isinstance(value, dict):
        return sum(count_fields(item, kind, (*path, key)) for key, item in value.items())
    if isinstance(value, list) and _is_set(value, kind, path):
        return len(value)  # an entity is one field, or its type alone would earn half
    if isinstance(value, list) and not _is_vector(value, kind, path):
        return sum(count_fields(item, kind, (*path, ITEMS)) for item in value)
    return int(value is not None and value != "")


def count_right(predicted: object, expected: object, kind: AnswerKind, path: FieldPath = ()) -> int:
    """Count the fields that both have with one value. In a list that is no set, an item must also be in order."""
    if isinstance(predicted, dict) and isinstance(expected, dict):
        return sum(count_right(predicted.get(key), value, kind, (*path, key)) for key, value in expected.items())
    if not (isinstance(predicted, list) and isinstance(expected, list)):
        return count_fields(expected, kind, path) if canonical(predicted) == canonical(expected) else 0
    most = min(count_fields(side, kind, path) for side in (predicted, expected))
    if not most or _is_vector(expected, kind, path):
        return most if canonical(predicted) == canonical(expected) else 0
    if _is_set(expected, kind, path):
        return min(most, (Counter(map(canonical, predicted)) & Counter(map(canonical, expected))).total())
    if any(_lies_in(place, path) for place in kind.usual_values):  # each item has its position, like a word's tag
        return sum(count_right(*pair, kind, (*path, ITEMS)) for pair in zip(predicted, expected, strict=False))

    right = np.array([[count_right(one, other, kind, (*path, ITEMS)) for other in expected] for one in predicted])
    distance = abs(np.subtract.outer(range(len(predicted)), range(len(expected))))
    # Of the pairings that fit equally well, take the one that moves the items least.
    pairing = linear_sum_assignment(right - distance**2 / (1 + (distance**2).sum()), maximize=True)
    pairs = [(i, j) for i, j in zip(*pairing, strict=True) if right[i, j]]
    in_order = [(i, j) for i, j in pairs if all((i < k) == (j < m) for k, m in pairs)]
    return min(most, int(sum(right[pair] for pair in in_order)))


def _lies_in(place: Place, path: FieldPath) -> bool:
    steps = tuple(ITEMS if isinstance(step, int) else step for step in place)
    return len(steps) > len(path) and steps[: len(path)] == path


def _is_set(items: list, kind: AnswerKind, path: FieldPath) -> bool:
    is_named_so = bool(path and NAME_OF_A_SET.search(path[-1])) and all(isinstance(own, str | dict) for own in items)
    return path in kind.sets or is_named_so


def _is_vector(items: list, kind: AnswerKind, path: FieldPath) -> bool:
    """A list of numbers, such as a one-hot row or a position, means something only as a whole."""
    return bool(items) and path not in kind.sets and all(isinstance(item, int | float) for item in items)


def places_in(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, object]]:
    """Yield `value` and everything inside it, each with its path."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from places_in(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from places_in(item, (*path, ITEMS))


def lopsided_value(values: Sequence[str], rows: int) -> str | None:
    """Return the value that over two thirds of the `rows` have, if there are enough rows to tell."""
    if rows < FEWEST_ROWS or not values:
        return None
    ((value, count),) = Counter(values).most_common(1)
    return value if count > _LOPSIDED_SHARE * rows else None


def find_usual_values(answers: Sequence[object], kind: AnswerKind) -> dict[Place, str]:
    """Return the canonical value of each field that most answers give alike, such as `"spam": false`."""
    answers = [comparable(answer, kind) for answer in answers]
    if len(set(map(canonical, answers))) < 2:
        return {}
    values = defaultdict(list)

    def collect(value: object, place: Place, path: FieldPath) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                collect(item, (*place, key), (*path, key))
        elif isinstance(value, list) and not _is_set(value, kind, path) and not _is_vector(value, kind, path):
            for index, item in enumerate(value):
                collect(item, (*place, index), (*path, ITEMS))
        elif value not in (None, "", []):
            values[place].append(canonical(value))

    for answer in answers:
        collect(answer, (), ())
    usual = {place: lopsided_value(own, len(answers)) for place, own in values.items()}
    return {place: value for place, value in usual.items() if value}


def find_sets(answers: Sequence[object], prompts: Sequence[str]) -> set[FieldPath]:
    """Return the paths of the lists whose order carries nothing: tags, and entities. In doubt, order counts."""
    lists: dict[FieldPath, list[tuple[list, str]]] = defaultdict(list)
    for answer, prompt in zip(answers, prompts, strict=True):
        for path, value in places_in(answer):
            if isinstance(value, list):
                lists[path].append((value, prompt))
    return {path for path, own in lists.items() if _are_tags([items for items, _ in own], path) or _are_entities(own)}


def _are_tags(lists: Sequence[list], path: FieldPath) -> bool:
    """Tags recur, a row has any number of them once each, and no two come in both orders, as a route's stops would."""
    name = path[-1] if path else ""
    tag_types = (str, int) if NAME_OF_A_SET.search(name) else str
    if NAME_OF_A_SEQUENCE.search(name) or not all(isinstance(item, tag_types) for items in lists for item in items):
        return False
    uses = Counter(item for items in lists for item in items)
    in_order = {pair for items in lists for pair in combinations(items, 2)}
    return (
        uses.total() >= _USES_OF_A_TAG * len(uses)
        and len({len(items) for items in lists}) > 1
        and not any((second, first) in in_order for first, second in in_order)
    )


def _are_entities(lists: Sequence[tuple[list, str]]) -> bool:
    """An entity is an object with a type, and with text from the prompt."""

    def is_entity(item: object, prompt: str) -> bool:
        if not isinstance(item, dict) or not _TYPE_OF_AN_ENTITY.intersection(item):
            return False
        return any(isinstance(value, str) and value and value in prompt for value in item.values())

    verdicts = [is_entity(item, prompt) for items, prompt in lists for item in items]
    return 2 * sum(verdicts) > len(verdicts)


def stated_sets(schema: object, path: FieldPath = ()) -> set[FieldPath]:
    """Return the paths of the arrays that a schema marks as having unique items, as Pydantic does a `set`."""
    if not isinstance(schema, dict):
        return set()
    paths = {path} if schema.get("uniqueItems") else set()
    parts: Json = schema.get("properties", {}) | {ITEMS: schema.get("items")}
    for key, part in parts.items():
        paths |= stated_sets(part, (*path, key))
    for option in schema.get("anyOf", ()):
        paths |= stated_sets(option, path)
    return paths
