"""What a user states once for all rows, such as `--system`, `--tools` and `--schema`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sprout_hf.data.records import as_structure, as_text, parse_json
from sprout_hf.data.settings import ReadOptions
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import acceptor, fits, in_schema_order, json_grammar, required_first
from sprout_hf.tasks.definition.tags import TagSet, as_trained
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import (
    argument_schemas,
    as_tool,
    merged_tools,
    with_calls_from_text,
    with_ordered_arguments,
)
from sprout_hf.tokenization.rows import Message, Row, UnusableRecord, message
from sprout_hf.utils.in_memory import InMemory, NameOrData
from sprout_hf.utils.options import option

REWRITES_ARE_NOT_CUT = (
    "--max_prompt_tokens cannot be used for rewrites, whose answers would lose what was cut; split long texts instead"
)


@dataclass(kw_only=True)
class TaskOptions:
    """What a user states once, for all rows."""

    system: str | None = option(None, "A system message for every row, in place of any other.")
    tools: NameOrData | None = option(None, "A JSON file of the tools for every row, in place of any others.")
    schema: NameOrData | None = option(None, "A file with the JSON Schema of the answers. By default a run learns it.")
    max_prompt_tokens: int | None = option(
        None, "Shorten a longer prompt, by cutting the middle out of its longest cell. A run saves this with its task."
    )


@dataclass(kw_only=True)
class TagOptions:
    tags: str | None = option(
        None, "Whether the answers are sets of tags: true, false, or their columns or keys. By default it is detected."
    )


@dataclass
class TaskDataOptions(ReadOptions, TagOptions, TaskOptions):
    """The options for reading data, with what the user states for all rows."""

    def recorded(self) -> dict[str, object]:
        return super().recorded() | {"tags": self.tags, "max_prompt_tokens": self.max_prompt_tokens}

    def resume(self, recorded: Mapping[str, object]) -> Self:
        # A paused run keeps its kind of answer, so one that has recorded nothing about tags has none.
        for name, unrecorded in {"tags": "false", "max_prompt_tokens": None}.items():
            if recorded and getattr(self, name) is None:
                setattr(self, name, recorded.get(name, unrecorded))
        return super().resume(recorded)


class StatedTask:
    """The `TaskOptions` with their files read, ready to be applied to rows."""

    def __init__(self, options: TaskOptions) -> None:
        self.system = options.system
        self.tools = _read_tools(options.tools) if options.tools else []
        self.model_tools: list[Json] = []  # those that a model's template gives to a row without any
        self.tags: list[TagSet] = []  # `find_tags` gives them, since they depend on the data
        self.template_kwargs: Json = {}  # those that a run chooses for every row
        self.max_prompt_tokens = options.max_prompt_tokens
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 1:
            raise SproutError("--max_prompt_tokens must be at least 1")
        self.schema: Json | None = None
        if options.schema:
            with as_sprout_error(f"cannot read {options.schema}"):
                self.schema = required_first({**_read_json(options.schema)})
            acceptor(json_grammar(self.schema))  # refuse a broken schema before any row is read

    def override(self, task: Task) -> Task:
        """Return a model's `task`, with what was stated in place of its own."""
        if task.system and self.system is not None and not self.system.strip():
            raise SproutError("--system is empty, and the model's own system prompt can only be replaced by another")
        if self.tools and task.has_fixed_form:
            raise SproutError(f"--tools has no use, since this model was trained to answer with {task.kind}")
        if self.max_prompt_tokens and task.rewrites:
            raise SproutError(REWRITES_ARE_NOT_CUT)
        task = replace(task, max_prompt_tokens=self.max_prompt_tokens or task.max_prompt_tokens)
        return replace(task, system=self.system or task.system, tools=self.tools or task.tools).with_schema(self.schema)

    def continue_with(self, model_tools: list[Json]) -> None:
        """Take the tools of the model that training starts from. Those of `--tools` are added to them."""
        self.model_tools = model_tools
        if self.tools:
            self.tools = merged_tools(model_tools, self.tools)

    def with_system(self, turns: list[Message]) -> list[Message]:
        if not self.system or not self.system.strip():
            return turns
        return [message("system", self.system), *(turns[1:] if turns[0]["role"] == "system" else turns)]

    def apply(self, row: Row, unused: set[str], drops_misfits: bool = True) -> Row:
        """Give a row the system message and the tools, and write its answers in the order of their tags and schemas.

        With `drops_misfits`, a row whose answer does not fit `--schema` is unusable.
        """
        first, row = row["prompt"][0], row | {"prompt": self.with_system(row["prompt"])}
        if first["role"] == "system" and first != row["prompt"][0]:
            unused.add("a system message that --system replaces")
        tools = list(map(as_tool, row.get("tools") or ())) or self.tools
        if self.tools and tools != self.tools:
            unused.add("tools that --tools replaces")
        if tools:
            row = row | {"tools": self.tools or tools}
        if self.template_kwargs:
            row = row | {"chat_template_kwargs": self.template_kwargs | (row.get("chat_template_kwargs") or {})}
        schemas = argument_schemas(row.get("tools") or self.model_tools)
        if schemas:
            for key in row.keys() & {"prompt", "completion", "chosen", "rejected"}:
                turns = [with_ordered_arguments(with_calls_from_text(turn, schemas), schemas) for turn in row[key]]
                row = row | {key: turns}
        for key in row.keys() & {"completion", "chosen"} if self.tags and row.get("label", True) else ():
            row = row | {key: [self._with_ordered_tags(turn) for turn in row[key]]}
        if self.schema is not None and row.get("label", True):
            for key in row.keys() & {"completion", "chosen"}:
                try:
                    row = row | {key: [*row[key][:-1], self._in_schema_order(row[key][-1], self.schema)]}
                except UnusableRecord:
                    if drops_misfits:
                        raise
        return row

    def to_prompt(self, row: Row) -> Row:
        """Return only a row's prompt and tools, with what was stated."""
        return self.apply({"prompt": row["prompt"], "tools": row.get("tools")}, set()) if "prompt" in row else row

    def _with_ordered_tags(self, turn: Message) -> Message:
        thought, end, answer = turn["content"].rpartition("</think>")
        if turn["role"] != "assistant" or not answer.strip():
            return turn
        return turn | {"content": thought + end + as_trained(answer.strip(), self.tags)}

    def _in_schema_order(self, turn: Message, schema: Json) -> Message:
        answer = turn["content"].rpartition("</think>")[2].lstrip()
        thought = turn["content"].removesuffix(answer).lstrip()
        try:
            value = parse_json(answer)
        except UnusableRecord as problem:
            raise UnusableRecord(f"its answer has {problem.cause}", "schema") from problem
        if not fits(as_structure(answer, "the answer"), schema):
            raise UnusableRecord("its answer does not fit --schema", "schema")
        return turn | {"content": thought + as_text(in_schema_order(value, schema, schema))}


def _read_json(name: NameOrData) -> Json:
    if isinstance(name, InMemory):
        return json.loads(json.dumps(name.value))
    return json.loads(Path(name).expanduser().read_bytes())


def _read_tools(name: NameOrData) -> list[Json]:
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
