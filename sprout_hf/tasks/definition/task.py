"""A model's task: what it is asked, and what kind of answer it gives.

The user may state parts of it, with `--system`, `--tools` and `--schema`. A run learns the rest from its rows.
"""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import Spacing, in_schema_order, json_grammar
from sprout_hf.tokenization.rows import Row, message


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
    omitted_tools: list[list[Json]] = field(default_factory=list)  # the sets of tools that the prompt does not list
    chat_template_kwargs: Json = field(default_factory=dict)
    request: str | None = None  # an example, if the model writes stories

    @classmethod
    def from_json(cls, content: Json) -> Self:
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})

    @property
    def has_one_answer(self) -> bool:
        """Whether each prompt has one right answer, so that sampling could only do harm. A chat or a story has many."""
        return self.kind != "text" or (self.one_turn and not self.request)

    def identity(self) -> Json:
        """Return what decides a model's answers, besides its chat template, which is where tools are omitted."""
        return {name: value for name, value in vars(self).items() if name != "omitted_tools"}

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
        if self.schema is not None:
            options.append(json_grammar(self.schema, self.spacing))
        space = r" /\s{1,8}/? " if self.spacing == "free" else ""
        return f"{space}({' | '.join(options)}){space}"


def _as_regex(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
