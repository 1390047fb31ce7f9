"""Ask a server for a task's labels or JSON in the strict form that providers enforce, and read the answer back."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from sprout_hf.data.records import as_text
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import fits, rewritten
from sprout_hf.tasks.definition.tags import as_trained
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.rows import as_json

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_DEFINITIONS = ("$defs", "definitions")
_NAMED_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/]+)")
# A strict schema may not have these keywords. They can be left out, since every answer is checked here too.
_LEFT_OUT = ("$schema", "default", "discriminator", "nullable", "uniqueItems")
_NOT_STRICT = ("allOf", "not", "if", "patternProperties", "prefixItems", "dependentRequired", "dependentSchemas")


class ResponseFormat:
    """How the answers of a task with labels, tags or JSON go to a server and come back."""

    def __init__(self, task: Task) -> None:
        self._task, self._labels = task, set(task.labels)
        self._schema = task.schema or {}
        self._key = ""  # OpenAI takes only an object, so any other answer goes inside one, under this key
        self.request: Json = {}  # what is added to a request
        if task.kind == "json" and task.labels:  # no schema allows both JSON and "none"
            return
        if task.kind == "labels":
            self._schema = {"type": "string", "enum": task.labels}
        if task.kind == "tags":
            self._schema = replace(task.tags[0], separator=None).schema()
        strict = _strict(self._schema)
        if strict and (strict.get("type") != "object" or "anyOf" in strict):
            self._key = "label" if task.kind == "labels" else "answer"
            strict = _inside_object(strict, self._key)
        stated = {"schema": strict, "strict": True} if strict else {"schema": self._schema}
        self.request = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", **stated}}}

    def as_example(self, answer: str) -> str:
        """Return an earlier answer of the conversation in the form that is asked for."""
        if self._task.kind == "labels":
            return as_text({self._key: answer}) if answer in self._labels else answer
        if self._task.kind == "tags":
            return as_text({self._key: self._task.tags[0].in_answer(answer)})
        with suppress(ValueError):
            return as_text({self._key: _parse(answer)}) if self._key else answer
        return answer

    def read(self, text: str) -> str | None:
        """Return the label in a reply, or its JSON as the task writes it. Return None if the reply does not fit."""
        if text in self._labels:
            return text
        fenced = _FENCED.search(text) if as_json(text) is None else None
        try:
            value = _parse(fenced[1] if fenced else text)
        except ValueError:
            return None
        if self._task.kind == "labels":
            label = as_text(value.get(self._key) if isinstance(value, dict) else value)
            return label if label in self._labels else None
        if self._key and isinstance(value, dict) and list(value) == [self._key]:
            value = value[self._key]
        if not fits(value, self._schema):
            value = _without_added_nulls(value, [self._schema], self._schema)
        return as_trained(self._task.as_answer(value), self._task.tags) if fits(value, self._schema) else None


def _parse(text: str) -> object:
    """Parse any JSON value. `as_json` takes only an object or an array, so the text is read as an array's item."""
    items = as_json(f"[{text}]")
    if not items or len(items) > 1:
        raise ValueError("this is not one JSON value")
    return items[0]


class _NoStrictForm(Exception):
    """A part of a schema, such as an object with any keys, cannot be written in the strict form."""


def _strict(schema: Json) -> Json | None:
    """Return `schema` with every object closed and every key required, or None if that would change its meaning."""
    try:
        return rewritten(schema, _strict_part)
    except _NoStrictForm:
        return None


def _strict_part(schema: Json) -> Json:
    strict = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items() if key not in _LEFT_OUT}
    values = [strict["const"]] if "const" in strict else strict.get("enum")
    if values and all(isinstance(value, str) for value in values):
        strict.setdefault("type", "string")
    if "properties" in strict:
        strict.setdefault("type", "object")
    if strict.keys() & _NOT_STRICT or not strict.keys() & {"type", "anyOf", "$ref"}:
        raise _NoStrictForm
    if "$ref" in strict:
        if not _NAMED_REFERENCE.fullmatch(strict["$ref"]):
            raise _NoStrictForm
        strict = {key: value for key, value in strict.items() if key in ("$ref", *_DEFINITIONS)}
    if "array" in strict.get("type", ()) and not isinstance(strict.get("items"), dict):
        raise _NoStrictForm
    if "object" in strict.get("type", ()):
        strict = _closed(strict)
    if schema.get("nullable") is True:
        definitions = {key: strict.pop(key) for key in _DEFINITIONS if key in strict}
        return _or_null(strict) | definitions
    return strict


def _closed(schema: Json) -> Json:
    """Require every key of an object. Where a key is optional, null stands for leaving it out."""
    properties, required = schema.get("properties") or {}, schema.get("required") or []
    has_other_keys = schema.get("additionalProperties", not properties) is not False or set(required) - set(properties)
    if has_other_keys or not all(isinstance(item, dict) for item in properties.values()):
        raise _NoStrictForm
    properties = {key: item if key in required else _or_null(item) for key, item in properties.items()}
    return schema | {"properties": properties, "required": list(properties), "additionalProperties": False}


def _or_null(schema: Json) -> Json:
    options = schema["anyOf"] if list(schema) == ["anyOf"] else [schema]
    return schema if _allows_null(_alternatives(schema, {})) else {"anyOf": [*options, {"type": "null"}]}


def _inside_object(schema: Json, key: str) -> Json:
    """Return the schema of an object with one `key`. Definitions stay at the root, where references look for them."""
    inner = dict(schema)
    definitions = {name: inner.pop(name) for name in _DEFINITIONS if name in inner}
    outer = {"type": "object", "properties": {key: inner}, "required": [key], "additionalProperties": False}
    return outer | definitions


def _without_added_nulls(value: object, schemas: list[Json], root: Json) -> object:
    """Remove the nulls that stand for a key that is left out. One of the `schemas` describes `value`."""
    options = [option for schema in schemas for option in _alternatives(schema, root)]
    if isinstance(value, list):
        items = [option["items"] for option in options if "items" in option]
        return [_without_added_nulls(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    objects = [option.get("properties", {}) for option in options]
    objects = [properties for properties in objects if value.keys() <= properties.keys()]
    kept = {}
    for key, item in value.items():
        described = [option for properties in objects for option in _alternatives(properties[key], root)]
        if item is not None or not described or _allows_null(described):
            kept[key] = _without_added_nulls(item, described, root)
    return kept


def _alternatives(schema: object, root: Json) -> list[Json]:
    """Follow references and unions, and return the plain schemas of which a value must fit one."""
    if not isinstance(schema, dict):
        return []
    found = [{"type": "null"}] if schema.get("nullable") is True else []
    reference = _NAMED_REFERENCE.fullmatch(schema.get("$ref", ""))
    if reference:
        return found + _alternatives(root.get(reference[1], {}).get(reference[2]), root)
    union = schema.get("anyOf") or schema.get("oneOf")
    if union:
        return found + [plain for option in union for plain in _alternatives(option, root)]
    return [*found, schema]


def _allows_null(alternatives: list[Json]) -> bool:
    return any("null" in option.get("type", "null") and None in option.get("enum", [None]) for option in alternatives)


def with_schema_in_prompt(request: Json) -> Json:
    """Return a request whose system message states the schema, for a server that takes no `response_format`."""
    schema = json.dumps(request["response_format"]["json_schema"]["schema"], ensure_ascii=False)
    instruction = f"Answer only with JSON that fits this JSON Schema: {schema}"
    messages = request["messages"]
    if messages[0]["role"] == "system":
        instruction, messages = f"{messages[0]['content']}\n\n{instruction}", messages[1:]
    others = {name: value for name, value in request.items() if name != "response_format"}
    return others | {"messages": [{"role": "system", "content": instruction}, *messages]}
