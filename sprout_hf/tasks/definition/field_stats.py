"""Learn a JSON Schema from answers, or widen an earlier one so that it allows them too."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.words import find_words

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MOST_DISTINCT = 1000  # counting stops here, since so many values or keys are no fixed set
_MOST_KEY_ORDERS = 30
_USES_OF_A_CHOICE = 5  # a field is an enum only if its values occur this often on average
_RARE = 0.01
_NEW_SHARE, _FEW_VALUES = 0.2, 10  # if more values than both occur only once, they are no fixed set
_CONTACT = re.compile(r"[^\s@]@[^\s@]+\.\w|(\d[ ().-]{0,2}){8}\d")  # an address, or nine digits
_LIKE_A_NAME = re.compile(r"[^a-z_]")
_FEW_NAMES = 3


def has_contact_details(texts: Iterable[str]) -> bool:
    """Return whether a text has an e-mail address or a phone number, which must not be saved with a model."""
    return any(map(_CONTACT.search, texts))


class FieldStats:
    """What has been seen at one place of the answers, such as a key or the items of an array."""

    def __init__(self) -> None:
        self.types: set[str] = set()
        self.strings, self.key_orders = Counter[str](), Counter[tuple[str, ...]]()
        self.copied = 0  # how many of the strings were numbers, or appeared in their prompt
        self.quoted = Counter[str]()  # how often each string or key appeared in its prompt as whole words
        self.fields: dict[str, FieldStats] = defaultdict(FieldStats)
        self.items: FieldStats | None = None

    def add(self, value: object, prompt: str) -> None:
        self.types.add(_TYPES.get(type(value), "object"))
        if isinstance(value, str) and len(self.strings) <= _MOST_DISTINCT:
            self.strings[value] += 1
            self._note_if_quoted(value, prompt)
            self.copied += value.casefold() in prompt.casefold() or value.strip("-").replace(".", "").isdigit()
        elif isinstance(value, list):
            self.items = self.items or FieldStats()
            for item in value:
                self.items.add(item, prompt)
        elif isinstance(value, dict) and len(self.fields) <= _MOST_DISTINCT:
            self.key_orders[tuple(value)] += 1
            for key, item in value.items():
                self.fields[key].add(item, prompt)
                self._note_if_quoted(key, prompt)

    def _note_if_quoted(self, text: str, prompt: str) -> None:
        if _LIKE_A_NAME.search(text) and find_words(text, prompt):
            self.quoted[text] += 1

    def has_copied_names(self, uses: Counter[str], known: Collection[str]) -> bool:
        """Return whether most of the new strings or keys are names or codes that always come from their prompt."""
        new = [text for text in uses if text not in known]
        copied = sum(self.quoted[text] >= uses[text] for text in new)
        return copied >= _FEW_NAMES and 2 * copied > len(new)

    @property
    def mostly_copied(self) -> bool:
        return 2 * self.copied > self.strings.total()

    @property
    def is_closed_set(self) -> bool:
        """Whether a new row is unlikely to bring a new string. As in Good-Turing, those seen once tell how likely."""
        return self._count_seen_once() <= _RARE * self.strings.total()

    def has_many_new(self, known: Collection[str]) -> bool:
        """Return whether so many strings occur once, and are not `known`, that no list of them can be complete."""
        return self._count_seen_once(known) > max(_FEW_VALUES, _NEW_SHARE * self.strings.total())

    def _count_seen_once(self, known: Collection[str] = ()) -> int:
        return sum(count == 1 and text not in known for text, count in self.strings.items())

    def private_fields(self, path: str = "") -> list[str]:
        """Return the path of each field whose values would be a fixed list, were they not contact details."""
        paths = [path] if self._is_fixed_list and has_contact_details(self.strings) else []
        for key, values in self.fields.items():
            paths += values.private_fields(f"{path}.{key}" if path else key)
        return paths + (self.items.private_fields(path) if self.items else [])

    @property
    def _is_fixed_list(self) -> bool:
        repeat = 1 < len(self.strings) <= min(self.strings.total() / _USES_OF_A_CHOICE, _MOST_DISTINCT)
        return repeat and self.is_closed_set and not self.mostly_copied

    def schema(self, enums: bool, earlier: Iterable[object] = ()) -> Json:
        """Return a schema that allows what was seen, and all that any of the `earlier` schemas allows.

        A place that only ever held null allows anything.
        """
        known: list[Json] = []
        for schema in earlier:
            if not schema or not isinstance(schema, dict):
                return {}
            known += schema.get("anyOf", [schema])
        if not all(isinstance(option, dict) for option in known):
            return {}
        if not known and not self.types - {"null"}:
            return {}
        names = sorted(self.types - {"integer"} if "number" in self.types else self.types)
        options = []
        for name in names:
            options += self._schemas_of(name, enums, [option for option in known if option.get("type") == name])
        options += [option for option in known if option.get("type") not in names]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _schemas_of(self, name: str, enums: bool, earlier: list[Json]) -> list[Json]:
        if name == "object":
            return self._object_schemas(enums, earlier)
        if name == "array" and self.items:
            items = [None if "prefixItems" in option else option.get("items") for option in earlier]
            return [{"type": name, "items": self.items.schema(enums, items)}]
        if name != "string" or not enums or has_contact_details(self.strings):
            return [{"type": name}]
        known = {value for option in earlier for value in option.get("enum", ()) if isinstance(value, str)}
        if self.has_copied_names(self.strings, known):
            is_enum = False
        elif earlier:
            is_enum = all("enum" in option for option in earlier) and not self.has_many_new(known)
        else:
            is_enum = self._is_fixed_list
        return [{"type": name, "enum": sorted(known.union(self.strings))} if is_enum else {"type": name}]

    def _object_schemas(self, enums: bool, earlier: list[Json]) -> list[Json]:
        """A grammar fixes the order of keys, so objects whose orders disagree get a schema for each order."""
        layouts = [(list(order), list(order)) for order in self.key_orders]  # each has keys, and the required ones
        known: dict[str, list[object]] = defaultdict(list)
        for option in earlier:
            layouts.append((list(option.get("properties", ())), option.get("required", [])))
            for key, schema in option.get("properties", {}).items():
                known[key].append(schema)
        uses = Counter(key for order in self.key_orders.elements() for key in order)
        keys = list(dict.fromkeys([*uses, *known]))
        seen_once = sum(count == 1 and key not in known for key, count in uses.items())
        keys_are_data = 2 * seen_once > len(keys) or len(keys) > _MOST_DISTINCT or has_contact_details(keys)
        optional = Counter({key: count for key, count in uses.items() if count < self.key_orders.total()})
        keys_are_data = keys_are_data or self.has_copied_names(optional, known)

        sorter = TopologicalSorter[str](dict.fromkeys(keys, ()))
        for first, second in (pair for order, _ in layouts for pair in pairwise(order)):
            sorter.add(second, first)
        try:
            merged = list(sorter.static_order())
            layouts = [(merged, [key for key in merged if all(key in required for _, required in layouts)])]
        except CycleError:
            pass
        if keys_are_data or len(layouts) > _MOST_KEY_ORDERS:
            return [{"type": "object"}]

        fields = {key: self.fields[key].schema(enums, known.get(key, ())) for key in keys}
        closed = {"type": "object", "additionalProperties": False}
        schemas = [
            closed | {"properties": {key: fields[key] for key in own}, "required": must} for own, must in layouts
        ]
        return schemas + [option for option in earlier if option.get("additionalProperties") is not False]
