"""Check a value against a JSON Schema, put its keys in the schema's order, and turn the schema into a grammar."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Literal, TypeVar, cast

from jsonschema import Draft202012Validator, validators
from jsonschema.protocols import Validator
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from sprout_hf.data.records import as_structure
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.storage import Json

Value = TypeVar("Value")
Spacing = Literal["standard", "compact", "free"]

SPACINGS: dict[Spacing, Json] = {
    "standard": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "compact": {"item_separator": ",", "key_separator": ":", "whitespace_flexible": False},
    "free": {"whitespace_pattern": r"[ \n\r\t]{1,40}"},
}
# With these options, llguidance enforces the keywords that it knows, instead of refusing a schema that has others.
_GRAMMAR_OPTIONS = {"lenient": True, "coerce_one_of": True, "json_allow_general_unicode_escapes": True}
# JSON Schema's formats demand a time zone, which Pydantic and most data leave out.
_TIME = r"\d\d:\d\d(:\d\d(\.\d+)?)?([Zz]|[+-]\d\d:?\d\d)?"
_FORMAT_PATTERNS = {"time": f"^{_TIME}$", "date-time": rf"^\d{{4}}-\d\d-\d\d[Tt ]{_TIME}$"}
# The keywords that hold schemas by name, and those that hold one schema or a list of them.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def keys_of(schema: Json) -> list[str]:
    """Return the keys of the objects that `schema` describes."""
    return list(dict.fromkeys(key for option in schema.get("anyOf", [schema]) for key in option.get("properties", ())))


def listed_in(schema: object, keyword: str) -> list[str]:
    """Return the names or the values that `schema` lists under `keyword`, at any depth."""
    names: list[str] = []
    if isinstance(schema, dict):
        names += map(str, schema.get(keyword) or ())
        schema = list(schema.values())
    if isinstance(schema, list):
        for item in schema:
            names += listed_in(item, keyword)
    return list(dict.fromkeys(names))


def rewritten(schema: Value, change: Callable[[Json], Json]) -> Value:
    """Return `schema` after applying `change` to it and to every schema inside it."""
    if isinstance(schema, list):
        return cast(Value, [rewritten(item, change) for item in schema])
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: rewritten(item, change) for name, item in value.items()}
        elif keyword in _NESTED_SCHEMAS:
            result[keyword] = rewritten(value, change)
    return cast(Value, change(result))


def required_first(schema: Json) -> Json:
    """Return `schema` with its required properties before the others, which is the order of llama.cpp's grammars."""

    def reorder(part: Json) -> Json:
        required, properties = part.get("required"), part.get("properties")
        if not isinstance(required, list) or not isinstance(properties, dict):
            return part
        return part | {"properties": dict(sorted(properties.items(), key=lambda item: item[0] not in required))}

    return rewritten(schema, reorder)


def without_keyword(schema: Json, keyword: str) -> Json:
    return rewritten(schema, lambda part: {name: value for name, value in part.items() if name != keyword})


def _with_null_type(schema: Json) -> Json:
    """Write OpenAPI's `nullable: true`, which JSON Schema does not have, as a type."""
    if schema.get("nullable") is not True:
        return schema
    schema = {keyword: value for keyword, value in schema.items() if keyword != "nullable"}
    if not isinstance(schema.get("type"), str):
        return {"anyOf": [schema, {"type": "null"}]}
    if "enum" in schema:
        schema["enum"] = [*schema["enum"], None]
    return schema | {"type": [schema["type"], "null"]}


@lru_cache(maxsize=256)
def _validator(schema_text: str) -> Validator:
    schema = rewritten(json.loads(schema_text), _with_null_type)
    # With a registry of its own, a validator never downloads the address in a `$ref`.
    return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def fits(value: object, schema: Json) -> bool:
    """Return whether `value`, as `json.loads` returns it, is valid under `schema`."""
    with as_sprout_error("cannot check an answer against its schema"):
        return _validator(json.dumps(schema)).is_valid(value)


def _fits_part(value: object, part: object, root: Json) -> bool:
    """Return whether `value` is valid under a `part` of the schema `root`. Nothing fits a part that is broken."""
    with suppress(SproutError), as_sprout_error("cannot check an answer against its schema"):
        return _validator(json.dumps(root)).evolve(schema=rewritten(part, _with_null_type)).is_valid(value)
    return False


def without_stray_nulls(value: object, schema: object, root: Json) -> object:
    """Remove the keys whose value is null although `schema` does not allow that, at every depth."""
    if not isinstance(value, dict | list):
        return value
    chosen = _describing(value, schema, root)
    if isinstance(value, list):
        return [without_stray_nulls(item, chosen.get("items"), root) for item in value]
    properties, kept = chosen.get("properties") or {}, {}
    for key, item in value.items():
        if item is not None or _fits_part(None, properties.get(key, False), root):
            kept[key] = without_stray_nulls(item, properties.get(key), root)
    return kept


def in_schema_order(value: object, schema: object, root: Json) -> object:
    """Sort the keys of `value` as `schema` lists them, at every depth. `root` is the schema that a `$ref` names."""
    if not isinstance(value, dict | list):
        return value
    chosen = _describing(value, schema, root)
    if isinstance(value, list):
        first = chosen.get("prefixItems") or []
        schemas = [*first, *[chosen.get("items")] * len(value)]
        return [in_schema_order(item, own, root) for item, own in zip(value, schemas, strict=False)]
    properties = chosen.get("properties") or {}
    order = dict.fromkeys([*(key for key in properties if key in value), *value])
    others = chosen.get("additionalProperties")
    return {key: in_schema_order(value[key], properties.get(key, others), root) for key in order}


def _describing(value: dict | list, schema: object, root: Json) -> Json:
    """Follow references and alternatives to the part of `schema` that describes `value`."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        return _describing(value, _pointed_to(schema["$ref"], root), root)
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if not options or "properties" in schema:
        return schema
    plain = as_structure(value, "the answer")  # the reader keeps numbers as text
    valid = [option for option in options if _fits_part(plain, option, root)]
    described = [_describing(value, option, root) for option in valid or options]
    # An object may fit several alternatives, so prefer one that names all of its keys.
    keys = {key for key, item in value.items() if item is not None or valid} if isinstance(value, dict) else set()
    return min(described, key=lambda option: len(keys - set(option.get("properties", ()))))


def _pointed_to(reference: str, root: Json) -> object:
    """Return the part of `root` that a reference such as `#/$defs/Pet` names, or None."""
    part: object = root
    for step in reference.split("/")[1:]:
        if isinstance(part, list):
            part = dict(enumerate(part))
        items = part if isinstance(part, dict) else {}
        part = {str(name): item for name, item in items.items()}.get(step)
    return part


def _for_llguidance(schema: Json) -> Json:
    """Rewrite the keywords that would make llguidance refuse a schema, or a value that fits it."""
    schema = dict(schema)
    if str(schema.get("format")) in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[schema.pop("format")])
    if "pattern" in schema and not _is_supported(schema["pattern"]):
        del schema["pattern"]
    return _with_null_type(schema)


def _is_supported(pattern: object) -> bool:
    """Return whether llguidance can compile a regular expression. It has no look-ahead, which Pydantic writes."""
    return not _matcher(f"%json {json.dumps({'type': 'string', 'pattern': pattern})}").is_error()


def json_grammar(schema: Json, spacing: Spacing = "standard") -> str:
    """Return the rule for `schema` in llguidance's dialect of Lark."""
    options = {"x-guidance": SPACINGS[spacing] | _GRAMMAR_OPTIONS}
    return f"%json {json.dumps(rewritten(schema, _for_llguidance) | options)}"


def unenforced(schema: Json) -> list[str]:
    """Return a remark on each part of `schema` that its grammar does not enforce."""
    matcher = _matcher(json_grammar(schema))
    remarks = matcher.get_error().splitlines()[:1] if matcher.is_error() else list(matcher.get_grammar_warnings())

    def check_pattern(part: Json) -> Json:
        if "pattern" in part and not _is_supported(part["pattern"]):
            remarks.append(f"Unsupported pattern: {part['pattern']}")
        return part

    rewritten(schema, check_pattern)
    return list(dict.fromkeys(remarks))


def _matcher(rule: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0)


def acceptor(rule: str) -> Callable[[str], bool]:
    """Return a function that says whether the grammar `rule` allows a text."""
    matcher = _matcher(rule)
    matcher.compute_bitmask()  # a grammar that is over one of llguidance's limits fails only once it is used
    if matcher.is_error():
        raise SproutError(f"no grammar can be made of this schema: {first_line(ValueError(matcher.get_error()))}")

    def accepts(text: str) -> bool:
        fresh = matcher.deep_copy()
        return fresh.consume_tokens(list(text.encode(errors="replace"))) and fresh.is_accepting()

    return accepts
