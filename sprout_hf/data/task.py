"""A model's task: what it is asked, and what kind of answer it gives.

The user may state parts of it, with `--system`, `--tools` and `--schema`. A run learns the rest from its rows.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Literal, Self

from sprout_hf.assets import EXAMPLE_REQUEST
from sprout_hf.data.answers import AnswerKind, answer_of, as_json, strip_reasoning
from sprout_hf.data.chat import reasoning_of
from sprout_hf.data.field_stats import FieldStats
from sprout_hf.data.formats import is_trained, message
from sprout_hf.data.records import InMemory, Message, Row, UnusableRecord, as_structure, as_text, parse_json
from sprout_hf.data.schemas import SPACINGS, Spacing, acceptor, fits, in_schema_order, json_grammar, required_first
from sprout_hf.data.settings import TaskOptions
from sprout_hf.data.stories import asks_for_a_story
from sprout_hf.data.tools import (
    argument_schemas,
    arguments_grammar,
    as_tool,
    calls_of,
    with_calls_from_text,
    with_ordered_arguments,
)
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json

Rows = Callable[[], Iterator[Row]]  # reads the training rows, each time that it is called

_STRAY_SHARE = 0.02  # up to this share of the answers may be of another kind, and count as mistakes
_SHORT_ANSWER = 60  # characters
_NEW_SHARE, _FEW_ANSWERS = 0.2, 10  # if more answers than both occur only once, they are not a fixed set of labels


@dataclass(frozen=True)
class Task:
    """The content of `task.json`, which docs/formats.md describes."""

    kind: Literal["labels", "json", "tool_calls", "text"] = "text"
    labels: list[str] = field(default_factory=list)  # beside JSON, any other answers that recur, such as "none"
    schema: Json | None = None
    spacing: Spacing = "standard"
    constrained: bool = False  # whether the labels, the schema or the tools cover the trained answers
    has_preamble: bool = False  # answers may open with reasoning, or have words before or in place of a call
    one_turn: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    system: str | None = None
    tools: list[Json] = field(default_factory=list)
    chat_template_kwargs: Json = field(default_factory=dict)
    request: str | None = None  # an example, if the model writes stories

    @classmethod
    def from_json(cls, content: Json) -> Self:
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})

    @property
    def has_one_answer(self) -> bool:
        """Whether each prompt has one right answer, so that sampling could only do harm."""
        return self.kind != "text"

    def with_schema(self, schema: Json | None) -> Self:
        """Return the task with the `schema` that a user has stated, if there is one."""
        reasons = self.has_preamble and self.kind != "tool_calls"
        stated = replace(self, kind="json", schema=schema, labels=[], constrained=True, has_preamble=reasons)
        return self if schema is None else stated

    def with_defaults(self, row: Row) -> Row:
        """Give a row the task's system prompt, tools and template arguments, where it has none of its own."""
        system = [message("system", self.system)] if self.system and row["prompt"][0]["role"] != "system" else []
        given = {
            "tools": row.get("tools") or self.tools,
            "chat_template_kwargs": self.chat_template_kwargs | (row.get("chat_template_kwargs") or {}),
        }
        return row | {"prompt": system + row["prompt"]} | {name: value for name, value in given.items() if value}

    def as_answer(self, value: object) -> str:
        """Write `value` as JSON, in the schema's order of keys and with the trained spacing."""
        ordered = in_schema_order(value, self.schema, self.schema or {})
        return json.dumps(ordered, ensure_ascii=False, separators=(",", ":") if self.spacing == "compact" else None)

    def answer_grammar(self) -> str:
        """Return the rule for a label or for JSON, in llguidance's dialect of Lark."""
        # All labels are one regular expression, since llguidance's parser stops at 2,000 alternatives.
        options = [f"/({'|'.join(map(_as_regex, self.labels))})/"] if self.labels else []
        options += [json_grammar(self.schema, self.spacing)] if self.schema is not None else []
        space = r" /\s{1,8}/? " if self.spacing == "free" else ""
        return f"{space}({' | '.join(options)}){space}"


def _as_regex(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def learn_task(rows: Rows, stated: Task, inherited: Task, trains_on_answers: bool) -> Task | None:
    """Return the task of the training `rows`, or None if there are none.

    Args:
        rows: Conversations in TRL's format.
        stated: The user's `--columns` and `--schema`.
        inherited: The task of the model that training starts from.
        trains_on_answers: Whether the method teaches the model to write the answers, which GRPO does not.
    """
    shared, counts = dict[str, object](), Counter[str]()

    def rows_with_defaults() -> Iterator[Row]:
        return map(inherited.with_defaults, rows())

    def distinct_answers() -> Iterator[str]:
        """Also fill in `shared` and `counts`, so that a large file of free text is read only once."""
        seen = set()  # a row that repeats does not make its answer a label
        for row in rows_with_defaults():
            first, *_ = turns = row["prompt"]
            given = {"tools": row.get("tools"), "chat_template_kwargs": row.get("chat_template_kwargs")}
            for name, value in (given | {"system": first["role"] == "system" and first["content"]}).items():
                shared[name] = value if shared.get(name, value) == value else None
            counts["rows"] += 1
            counts["stories"] += asks_for_a_story(turns[-1]["content"])
            counts["dialogues"] += any(turn["role"] == "assistant" for turn in turns)
            counts["calls"] += any("tool_calls" in turn for turn in _trained_turns(row))
            if (answer := answer_of(row)) and (key := hash((str(turns), answer))) not in seen:
                seen.add(key)
                counts["answers"] += 1
                counts["known labels"] += answer in inherited.labels
                counts["long answers"] += len(answer) > _SHORT_ANSWER or "\n" in answer
                yield answer

    kind = AnswerKind.of(distinct_answers())
    if not counts:
        return None
    extends_labels = 2 * counts["known labels"] > counts["answers"] and not counts["long answers"]
    if 2 * counts["calls"] > counts["rows"]:
        task = _calling_task(rows_with_defaults)
    elif stated.schema is not None:
        task = Task("json", schema=stated.schema, constrained=True, has_preamble=_has_reasoning(rows))
    elif inherited.has_one_answer and (not counts["answers"] or _fits(inherited, rows)):
        task = inherited
    elif inherited.kind == "labels" and extends_labels:
        task = _labelling_task(rows, inherited) if trains_on_answers else inherited
    else:
        learners: dict[str, Callable[[Rows], Task]] = {"labels": _labelling_task, "json": _json_task}
        task = learners[kind.name](rows) if kind.name in learners else Task()
        task = replace(task, constrained=task.constrained and trains_on_answers)
    defaults: Json = {name: value or getattr(inherited, name) for name, value in shared.items()}
    return replace(
        task,
        **defaults,
        # A table of questions and answers is a one-turn task, but a chat model that is taught a style still chats.
        one_turn=not counts["dialogues"] and (task.has_one_answer or bool(stated.columns)),
        # One story request in 20 is enough, since the drills derived from stories may outnumber them.
        request=EXAMPLE_REQUEST if 20 * counts["stories"] >= counts["rows"] else None,
        columns=stated.columns or (inherited.columns if task.kind == inherited.kind else {}),
    )


def _trained_turns(row: Row) -> list[Message]:
    return list(filter(is_trained, [*row["prompt"], *(row.get("completion") or row.get("chosen") or ())]))


def _has_reasoning(rows: Rows) -> bool:
    return any("</think>" in turn["content"] or reasoning_of(turn) for row in rows() for turn in _trained_turns(row))


def _texts(rows: Rows) -> Iterator[tuple[str, str]]:
    """Yield each answer as it is trained, but without its reasoning, and the message that it answers."""
    for row in rows():
        for text in (turn["content"] for turn in _trained_turns(row)):
            yield strip_reasoning(text) if "</think>" in text else text, row["prompt"][-1]["content"]


def _fits(task: Task, rows: Rows) -> bool:
    if not task.constrained or task.kind == "tool_calls":
        return False
    accepts = acceptor(task.answer_grammar())
    return all(accepts(text) for text, _ in _texts(rows))


def _labelling_task(rows: Rows, earlier: Task | None = None) -> Task:
    """Return the task with the rows' labels, and those of the `earlier` task that they add to."""
    labels = {answer for answer in map(answer_of, rows()) if answer}.union(earlier.labels if earlier else ())
    values = FieldStats()
    for text, prompt in _texts(rows):
        values.add(text, prompt)
    texts = values.strings.keys()
    # Sums and names that were extracted repeat too, but a new row may well need another.
    is_open = not earlier.constrained if earlier else values.mostly_copied and not values.is_closed_set
    is_open |= values.seen_once > max(_FEW_ANSWERS, _NEW_SHARE * values.strings.total())
    constrained = not is_open and {text.strip() for text in texts} <= labels
    spacing: Spacing = "standard" if texts <= labels else "free"
    return Task("labels", sorted(labels), None, spacing, constrained, _has_reasoning(rows))


def _json_task(rows: Rows) -> Task:
    """Return the task with the strictest schema and spacing that allow every JSON answer exactly as it is trained."""
    values, others, total = FieldStats(), Counter[str](), 0
    for total, (text, prompt) in enumerate(_texts(rows), 1):  # noqa: B007
        if (value := as_json(text)) is None:
            others[text] += 1
        else:
            values.add(value, prompt)
    labels = sorted(text for text, count in others.items() if count > 1 and 0 < len(text) <= _SHORT_ANSWER)
    strays = others.total() - sum(others[label] for label in labels)
    task = Task("json", labels, values.schema(enums=True), has_preamble=_has_reasoning(rows))
    for schema in (task.schema, values.schema(enums=False), {}):
        for spacing in SPACINGS:
            accepts = acceptor((candidate := replace(task, schema=schema, spacing=spacing)).answer_grammar())
            if all(text in others or accepts(text) for text, _ in _texts(rows)):
                return replace(candidate, constrained=strays <= _STRAY_SHARE * total)
    return task


def _calling_task(rows: Rows) -> Task:
    acceptors = cache(lambda schema: acceptor(arguments_grammar(json.loads(schema))))
    fitting, has_preamble = Counter[bool](), False
    for row in rows():
        schemas = argument_schemas(row.get("tools") or [])
        for turn in _trained_turns(row):
            has_preamble |= bool(turn["content"].strip() or reasoning_of(turn))
            for call in calls_of(turn):
                schema, arguments = schemas.get(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)
                fitting[schema is not None and acceptors(json.dumps(schema))(arguments)] += 1
    return Task("tool_calls", constrained=fitting[False] <= _STRAY_SHARE * fitting.total(), has_preamble=has_preamble)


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
            acceptor(json_grammar(self.schema))  # refuse a broken schema before any row is read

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
        value = parse_json(answer)
        if not fits(as_structure(answer, "the answer"), schema):
            raise UnusableRecord("its answer does not fit --schema")
        return turn | {"content": thought + as_text(in_schema_order(value, schema, schema))}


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
