"""The request that a server needs for a task: a prompt in the trained layout, and what constrains the answer."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sprout_hf.data.columns import Columns, columns_option
from sprout_hf.data.formats import CONTEXTS, PROMPTS, SYSTEMS, read_request
from sprout_hf.data.records import Fields, normalise_key
from sprout_hf.storage import Json, write_text
from sprout_hf.tasks.definition.tags import NO_TAGS, TagSet
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import Message, Row, as_json, message

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    """A part of the prompt that its user fills in."""

    name: str
    example: str = ""  # made up, so that no training row is given away


@dataclass(frozen=True)
class PromptLayout:
    """The `messages` of a prompt, in which `slot(i)` stands for the value of `inputs[i]`.

    A line is left out if its value is blank.
    """

    inputs: list[Input]
    messages: list[Message]
    action: str = "Answer"  # on the button of a page

    def example(self) -> list[Message]:
        """Return the prompt for the inputs' examples. The page's script fills a layout in the same way."""
        values = {slot(index): own.example for index, own in enumerate(self.inputs)}
        return [turn | {"content": _filled(turn["content"], values)} for turn in self.messages]


def slot(index: int) -> str:
    return f"\ue000{index}\ue001"  # private-use characters, which no column's name has


def _filled(text: str, values: Mapping[str, str]) -> str:
    lines = text.split("\n")
    for mark, value in values.items():
        lines = [line.replace(mark, value) for line in lines if value or mark not in line]
    return "\n".join(lines).strip()


def layout_of(task: Task, trained_rows: Sequence[Row]) -> PromptLayout:
    """Return how the task's columns make a prompt, by reading a row of slots as `sprout predict` would."""
    columns = {name: column for name, column in task.columns.items() if name in (*PROMPTS, *CONTEXTS, *SYSTEMS)}
    if columns.keys().isdisjoint(PROMPTS):
        return PromptLayout([Input("Message", "Your message here")], [message("user", slot(0))])
    names = [name for column in columns.values() for name in _names_in(column, trained_rows)]
    row = {normalise_key(name): slot(index) for index, name in enumerate(names)}
    request = read_request(Fields(Columns(columns_option(columns)).rename(row)[0], set()))
    return PromptLayout([Input(name, f"Your {name} here") for name in names], request["prompt"])


def _names_in(column: str, trained_rows: Sequence[Row]) -> list[str]:
    """Split at `+`, unless it is part of one column's name. Joined columns have their names in the trained prompts."""
    names = [name.strip() for name in column.split("+")]
    prompts = "\n".join(turn["content"] for row in trained_rows for turn in row["prompt"])
    are_joined = all(names) and (not prompts or any(f"{name}: " in prompts for name in names))
    return names if are_joined else [column]


def write_request(path: Path, request: Json) -> bool:
    """Write the request, unless the user wrote or edited the one at `path`. Return whether it was written."""
    if path.exists():
        text = path.read_text("utf-8", "replace")
        existing = as_json(text)
        if not isinstance(existing, dict) or text != _with_checksum(existing):
            logger.warning("Note: %s is left as it is, since it is not the one that was exported.", path)
            return False
    write_text(path, _with_checksum(request))
    return True


def _with_checksum(request: Json) -> str:
    """Return the request's text. Its `metadata`, which servers ignore, tells a later export that it is unedited."""
    body = {name: value for name, value in request.items() if name != "metadata"}
    metadata = {"written_by_sprout_hf": hashlib.sha256(json.dumps(body).encode()).hexdigest()[:12]}
    return json.dumps(body | {"metadata": metadata}, indent=2, ensure_ascii=False) + "\n"


def chat_request(task: Task, chat: ChatFormat, layout: PromptLayout, max_tokens: int) -> Json:
    """Return the body of a request to `/v1/chat/completions`."""
    request: Json = {"model": "my-model", "messages": layout.example(), "max_tokens": max_tokens}
    if task.has_one_answer:
        request["temperature"] = 0
    if task.tools:
        request["tools"] = task.tools
    # A server would apply the constraint to the reasoning as well.
    if not task.constrained or task.has_preamble:
        return request
    if task.kind in ("labels", "tags"):
        before, after = map(_literal, chat.around_answer({"chat_template_kwargs": task.chat_template_kwargs}))
        rules = _tag_rules(task.tags[0]) if task.kind == "tags" else [f"answer ::= {_any_of(task.labels)}"]
        root = " ".join(filter(None, [before, "answer", after]))
        request["grammar"] = "\n".join([f"root ::= {root}", *rules])
    elif task.kind == "json" and not task.labels:  # no schema allows both JSON and a label such as "none"
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": task.schema}}
    return request


def _tag_rules(tags: TagSet) -> list[str]:
    """Return GBNF for any of the tags, each once and in their order. `from-i` is one or more from the i-th on."""
    if tags.separator is None:
        answer, separator = '"[" from-0? "]"', ", "
        names = [json.dumps(name, ensure_ascii=False) for name in tags.names]
    else:
        answer, separator, names = f"from-0 | {_literal(NO_TAGS)}", tags.separator, tags.names
    rules = [f"answer ::= {answer}"]
    for index, name in enumerate(names[:-1]):
        later = f"from-{index + 1}"
        rules.append(f"from-{index} ::= {_literal(name)} ({_literal(separator)} {later})? | {later}")
    return [*rules, f"from-{len(names) - 1} ::= {_literal(names[-1])}"]


def _any_of(texts: Sequence[str]) -> str:
    return " | ".join(map(_literal, texts))


def _literal(text: str) -> str:
    """Write `text` in GBNF, llama.cpp's language for grammars. An empty text needs no literal."""
    return text and '"' + "".join(f"\\x{ord(c):02x}" if c in '"\\' or c < " " else c for c in text) + '"'
