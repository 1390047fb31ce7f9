"""Learn a JSON Schema from answers."""

from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from sprout_hf.storage import Json

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MOST_DISTINCT = 1000  # counting stops here, since so many values or keys are no fixed set
_MOST_KEY_ORDERS = 30
_USES_OF_A_CHOICE = 5  # a field is an enum only if its values occur this often on average
_RARE = 0.01


class FieldStats:
    """What has been seen at one place of the answers, such as a key or the items of an array."""

    def __init__(self) -> None:
        self.types: set[str] = set()
        self.strings, self.key_orders = Counter[str](), Counter[tuple[str, ...]]()
        self.copied = 0  # how many of the strings were numbers, or stood in their prompt
        self.fields: dict[str, FieldStats] = defaultdict(FieldStats)
        self.items: FieldStats | None = None

    def add(self, value: object, prompt: str) -> None:
        self.types.add(_TYPES.get(type(value), "object"))
        if isinstance(value, str) and len(self.strings) <= _MOST_DISTINCT:
            self.strings[value] += 1
            self.copied += value.casefold() in prompt.casefold() or value.strip("-").replace(".", "").isdigit()
        elif isinstance(value, list):
            self.items = self.items or FieldStats()
            for item in value:
                self.items.add(item, prompt)
        elif isinstance(value, dict) and len(self.fields) <= _MOST_DISTINCT:
            self.key_orders[tuple(value)] += 1
            for key, item in value.items():
                self.fields[key].add(item, prompt)

    @property
    def mostly_copied(self) -> bool:
        return 2 * self.copied > self.strings.total()

    @property
    def seen_once(self) -> int:
        return sum(count == 1 for count in self.strings.values())

    @property
    def is_closed_set(self) -> bool:
        """Whether a new row is unlikely to bring a new string. As in Good-Turing, those seen once tell how likely."""
        return self.seen_once <= _RARE * self.strings.total()

    def schema(self, enums: bool) -> Json:
        """Return a schema that allows what was seen. A place that only ever held null allows anything."""
        names = sorted(self.types - {"integer"} if "number" in self.types else self.types)
        options = [option for name in names for option in self._schemas_of(name, enums)]
        if not self.types - {"null"}:
            return {}
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _schemas_of(self, name: str, enums: bool) -> list[Json]:
        if name == "object":
            return self._object_schemas(enums)
        if name == "array" and self.items:
            return [{"type": name, "items": self.items.schema(enums)}]
        repeat = 1 < len(self.strings) <= min(self.strings.total() / _USES_OF_A_CHOICE, _MOST_DISTINCT)
        is_enum = enums and name == "string" and repeat and self.is_closed_set and not self.mostly_copied
        return [{"type": name, "enum": sorted(self.strings)} if is_enum else {"type": name}]

    def _object_schemas(self, enums: bool) -> list[Json]:
        """A grammar fixes the order of keys, so objects whose orders disagree get a schema for each order."""
        uses = Counter(key for order in self.key_orders.elements() for key in order)
        keys_are_data = 2 * sum(count == 1 for count in uses.values()) > len(uses) or len(uses) > _MOST_DISTINCT
        sorter = TopologicalSorter[str](dict.fromkeys(uses, ()))
        for earlier, later in (pair for order in self.key_orders for pair in pairwise(order)):
            sorter.add(later, earlier)
        try:
            merged = list(sorter.static_order())
            layouts = [(merged, [key for key in merged if uses[key] == self.key_orders.total()])]
        except CycleError:
            layouts = [(list(order), list(order)) for order in self.key_orders]
        if keys_are_data or len(layouts) > _MOST_KEY_ORDERS:
            return [{"type": "object"}]
        fields = {key: values.schema(enums) for key, values in self.fields.items()}
        closed = {"type": "object", "additionalProperties": False}
        return [closed | {"properties": {key: fields[key] for key in keys}, "required": must} for keys, must in layouts]
