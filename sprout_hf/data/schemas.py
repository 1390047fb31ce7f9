"""Learn a JSON Schema from answers, put a value's keys in a schema's order, and turn a schema into a grammar."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Literal, TypeVar, cast

from llguidance import LLMatcher, LLTokenizer

from sprout_hf.errors import SproutError, first_line
from sprout_hf.storage import Json

Value = TypeVar("Value")
Spacing = Literal["standard", "compact", "free"]

SPACINGS: dict[Spacing, Json] = {
    "standard": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "compact": {"item_separator": ",", "key_separator": ":", "whitespace_flexible": False},
    "free": {"whitespace_pattern": r"[ \n\r\t]{1,40}"},
}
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


def keys_of(schema: Json) -> list[str]:
    """Return the keys of the objects that `schema` describes."""
    return list(dict.fromkeys(key for option in schema.get("anyOf", [schema]) for key in option.get("properties", ())))


def required_first(schema: Value) -> Value:
    """Return `schema` with its required properties before the others, which is the order of llama.cpp's grammars."""
    if not isinstance(schema, dict):
        return cast(Value, list(map(required_first, schema))) if isinstance(schema, list) else schema
    ordered = {key: required_first(item) for key, item in schema.items()}
    if isinstance(required := ordered.get("required"), list) and isinstance(ordered.get("properties"), dict):
        ordered["properties"] = dict(sorted(ordered["properties"].items(), key=lambda item: item[0] not in required))
    return cast(Value, ordered)


def in_schema_order(value: object, schema: object, root: Json) -> object:
    """Sort the keys of `value` as `schema` lists them, at every depth. `root` is the schema that a `$ref` names."""
    if not isinstance(schema, dict) or not isinstance(value, dict | list):
        return value
    alternatives = [_resolved(option, root) for option in schema.get("anyOf") or schema.get("oneOf") or [schema]]
    keys = value.keys() if isinstance(value, dict) else set()
    fitting = (option for option in alternatives if keys <= option.get("properties", {}).keys())
    chosen = next((option for option in fitting if keys or "items" in option), alternatives[0])
    if not isinstance(value, dict):
        return [in_schema_order(item, chosen.get("items"), root) for item in cast(list, value)]
    properties = chosen.get("properties") or {}
    order = dict.fromkeys([*(key for key in properties if key in value), *value])
    return {key: in_schema_order(value[key], properties.get(key), root) for key in order}


def _resolved(schema: object, root: Json) -> Json:
    if isinstance(schema, dict) and "$ref" in schema:
        schema = (root.get("$defs") or root.get("definitions") or {}).get(str(schema["$ref"]).rpartition("/")[2])
    return schema if isinstance(schema, dict) else {}


def json_grammar(schema: Json, spacing: Spacing = "standard") -> str:
    """Return the rule for `schema` in llguidance's dialect of Lark."""
    return (
        f"%json {json.dumps(schema | {'x-guidance': SPACINGS[spacing] | {'json_allow_general_unicode_escapes': True}})}"
    )


def acceptor(rule: str) -> Callable[[str], bool]:
    """Return a function that says whether the grammar `rule` allows a text."""
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0)
    if matcher.is_error():
        raise SproutError(f"no grammar can be made of this schema: {first_line(ValueError(matcher.get_error()))}")

    def accepts(text: str) -> bool:
        fresh = matcher.deep_copy()
        return fresh.consume_tokens(list(text.encode(errors="replace"))) and fresh.is_accepting()

    return accepts
