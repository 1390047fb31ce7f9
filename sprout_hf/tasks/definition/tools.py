"""Tools and their calls: one form for their definitions, calls read from text, and the grammar of their arguments."""

import re
from contextlib import suppress

from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import (
    acceptor,
    in_schema_order,
    json_grammar,
    required_first,
    rewritten,
    without_stray_nulls,
)
from sprout_hf.tokenization.chat import find_calls
from sprout_hf.tokenization.rows import Message

_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_JSON_TYPES = {name: name for name in (*_PYTHON_TYPES.values(), "object")} | _PYTHON_TYPES | {"dict": "object"}
_MERGED_KEYWORDS = {"type", "enum", "items", "title", "description", "default"}


def as_tool(tool: Json) -> Json:
    """Return a definition in OpenAI's form, which is how servers hand tools to a chat template.

    Anthropic's has an `input_schema`, and xLAM's has no schema, but a Python type for each parameter.
    """
    if "name" not in tool:
        function = tool.get("function")
        return tool | {"function": _without_padding(function)} if isinstance(function, dict) else tool
    tool = _without_padding(tool)
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    parameters = function.get("parameters")
    is_flat = isinstance(parameters, dict) and all(isinstance(item, dict) for item in parameters.values())
    if is_flat and "properties" not in function["parameters"]:
        properties = {name: _with_json_type(item) for name, item in function["parameters"].items()}
        function["parameters"] = {"type": "object", "properties": properties}
    return {"type": "function", "function": function}


def _without_padding(function: Json) -> Json:
    """Remove the nulls with which `Dataset.to_json` gives each tool the keys and the parameters of all the others."""

    def without_nulls(schema: Json) -> Json:
        kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
        if isinstance(kept.get("properties"), dict):
            kept["properties"] = {name: own for name, own in kept["properties"].items() if own is not None}
        return kept

    return {key: rewritten(value, without_nulls) for key, value in function.items() if value is not None}


def _with_json_type(parameter: Json) -> Json:
    kind = _JSON_TYPES.get(re.split(r"\W", str(parameter.get("type")))[0].lower())
    return ({"type": kind} if kind else {}) | {key: value for key, value in parameter.items() if key != "type"}


def argument_schemas(tools: list[Json]) -> dict[str, Json]:
    """Return the schema of each tool's arguments, with them in the order in which they are trained."""
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    schemas = {function.get("name"): function.get("parameters") or {} for function in functions}
    closed = {"type": "object", "additionalProperties": False}
    return {name: closed | required_first(schema) for name, schema in schemas.items() if isinstance(schema, dict)}


def merged_tools(earlier: list[Json], later: list[Json]) -> list[Json]:
    """Return the tools of both lists. One that is in both gets the later definition, widened to allow earlier calls."""
    if not earlier or earlier == later:
        return later
    by_name = {tool.get("function", {}).get("name"): tool for tool in earlier}
    for tool in later:
        function = tool.get("function", {})
        old = by_name.get(function.get("name"), {}).get("function", {}).get("parameters")
        if isinstance(old, dict) and isinstance(function.get("parameters"), dict):
            tool = tool | {"function": function | {"parameters": _widened(function["parameters"], old)}}
        by_name[function.get("name")] = tool
    return list(by_name.values())


def _widened(schema: Json, earlier: Json) -> Json:
    """Return `schema` with the types, properties and fixed values that only `earlier` has."""
    if schema == earlier:
        return schema
    is_alike = schema.get("type") == earlier.get("type") and schema.keys() | earlier.keys() <= _MERGED_KEYWORDS
    if not is_alike and "properties" not in earlier:
        return {"anyOf": [schema, earlier]}
    schema = dict(schema)
    if "enum" in schema and "enum" in earlier:
        schema["enum"] = [*(value for value in earlier["enum"] if value not in schema["enum"]), *schema["enum"]]
    else:
        schema.pop("enum", None)
    if "items" in schema:
        schema["items"] = _widened(schema["items"], earlier.get("items", {}))
    # Required arguments are written first, so only without any do the earlier ones keep their trained order.
    if set(schema.get("required", ())) != set(earlier.get("required", ())):
        schema["required"] = []
    for keyword in earlier.keys() & {"properties", "$defs"}:
        old, new = required_first(earlier)[keyword], schema.get(keyword, {})
        shared = [key for key in old if isinstance(old[key], dict) and isinstance(new.get(key), dict)]
        schema[keyword] = old | new | {key: _widened(new[key], old[key]) for key in shared}
    return schema


def arguments_grammar(schema: Json) -> str:
    """Return the rule for a tool's arguments. Where its `schema` is not valid, any object will do."""
    with suppress(SproutError):
        rule = json_grammar(schema)
        acceptor(rule)
        return rule
    return json_grammar({"type": "object"})


def with_ordered_arguments(turn: Message, schemas: dict[str, Json]) -> Message:
    """Sort each call's arguments by their schema, since a server's grammar would skip those that are out of order.

    A null that the schema does not allow is left out, since Arrow pads each call with the arguments of all the others.
    """
    calls = []
    for call in turn.get("tool_calls", ()):
        schema = schemas.get(call["function"]["name"], {})
        arguments = in_schema_order(without_stray_nulls(call["function"]["arguments"], schema, schema), schema, schema)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls} if calls else turn


def with_calls_from_text(turn: Message, schemas: dict[str, Json]) -> Message:
    """Turn an answer that is nothing but calls of these tools as JSON, as a table holds them, into real calls."""
    calls, rest = find_calls(turn["content"]) if turn["role"] == "assistant" else ([], "")
    if not calls or re.sub(r"</?tool_call>|[\[\],\s]", "", rest) or any(call["name"] not in schemas for call in calls):
        return turn
    return turn | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def as_ollama_keeps(tool: Json) -> Json:
    """Return a tool after its way through Ollama, which keeps only these keys, in this order."""

    def kept(value: Json, *keys: str) -> Json:
        return {key: value[key] for key in keys if value.get(key) not in (None, "", [])}

    function = tool.get("function", {})
    schema = function.get("parameters") or {}
    properties = {
        name: kept(item, "anyOf", "type", "items", "description", "enum", "properties", "required")
        for name, item in schema.get("properties", {}).items()
    }
    parameters = kept(schema, "type", "$defs", "items", "required") | {"properties": properties}
    return {"type": "function", "function": kept(function, "name", "description") | {"parameters": parameters}}
