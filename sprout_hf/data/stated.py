"""Apply what the user states once, with `--system`, `--tools` and `--schema`, to each row."""

import json
from dataclasses import replace
from pathlib import Path

from sprout_hf.data.formats import message
from sprout_hf.data.records import InMemory, Message, Row, UnusableRecord, as_text, parse_json
from sprout_hf.data.schemas import acceptor, in_schema_order, json_grammar, required_first
from sprout_hf.data.settings import TaskOptions
from sprout_hf.data.task import Task
from sprout_hf.data.tools import argument_schemas, as_tool, with_calls_from_text, with_ordered_arguments
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json


class StatedTask:
    """The `TaskOptions` with their files read, ready to be applied to rows."""

    def __init__(self, options: TaskOptions) -> None:
        self.system = options.system
        self.tools = _read_tools(options.tools) if options.tools else []
        self.model_tools: list[Json] = []  # those that a model's template gives to a row without any
        self.schema: Json | None = None
        if options.schema:
            with as_sprout_error(f"cannot read {options.schema}"):
                self.schema = required_first({**_read_json(options.schema)})
            self._accepts = acceptor(json_grammar(self.schema))

    def override(self, task: Task) -> Task:
        """Return a model's `task`, with what was stated in place of its own."""
        if task.system and self.system is not None and not self.system.strip():
            raise SproutError("--system is empty, and the model's own system prompt can only be replaced by another")
        if self.tools and task.kind in ("labels", "json"):
            raise SproutError(f"--tools has no use, since this model was trained to answer with {task.kind}")
        return replace(task, system=self.system or task.system, tools=self.tools or task.tools).with_schema(self.schema)

    def apply(self, row: Row, unused: set[str]) -> Row:
        """Give a row the system message and the tools, and write its answers in the order of their schemas."""
        if self.system and self.system.strip():
            system, turns = message("system", self.system), row["prompt"]
            has_system = turns[0]["role"] == "system"
            unused.update(["a system message that --system replaces"] if has_system and turns[0] != system else [])
            row = row | {"prompt": [system, *turns[has_system:]]}
        if tools := list(map(as_tool, row.get("tools") or ())) or self.tools:
            unused.update(["tools that --tools replaces"] if self.tools and tools != self.tools else [])
            row = row | {"tools": self.tools or tools}
        schemas = argument_schemas(row.get("tools") or self.model_tools)
        for key in row.keys() & {"prompt", "completion", "chosen", "rejected"} if schemas else ():
            turns = [with_ordered_arguments(with_calls_from_text(turn, schemas), schemas) for turn in row[key]]
            row = row | {key: turns}
        if self.schema is not None and row.get("label", True):
            for key in row.keys() & {"completion", "chosen"}:
                row = row | {key: [*row[key][:-1], self._in_schema_order(row[key][-1], self.schema)]}
        return row

    def to_prompt(self, row: Row) -> Row:
        """Return only a row's prompt and tools, with what was stated."""
        return self.apply({"prompt": row["prompt"], "tools": row.get("tools")}, set()) if "prompt" in row else row

    def _in_schema_order(self, turn: Message, schema: Json) -> Message:
        answer = turn["content"].rpartition("</think>")[2].lstrip()
        thought = turn["content"].removesuffix(answer).lstrip()
        if not self._accepts(answer := as_text(in_schema_order(parse_json(answer), schema, schema))):
            raise UnusableRecord("its answer does not fit --schema")
        return turn | {"content": thought + answer}


def _read_json(name: str) -> Json:
    return json.loads(json.dumps(name.value) if isinstance(name, InMemory) else Path(name).expanduser().read_bytes())


def _read_tools(name: str) -> list[Json]:
    """Read a list of tools, which may also stand under the key `tools`, as in a request."""
    with as_sprout_error(f"cannot read {name}"):
        tools: Json | list = _read_json(name)
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise SproutError(f"{name} does not hold a list of tools; write them as a JSON list, as for OpenAI's API")
    tools = list(map(as_tool, tools))
    if len(argument_schemas(tools).keys() - {None}) < len(tools):
        raise SproutError(f"each tool in {name} needs a name of its own, and parameters that are an object")
    return tools
