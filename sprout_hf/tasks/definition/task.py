"""A model's task: what it is asked, and what kind of answer it gives.

The user may state parts of it, with `--system`, `--tools` and `--schema`. A run learns the rest from its rows.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Literal, Self

from sprout_hf.data.records import normalise_key
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import Spacing, in_schema_order
from sprout_hf.tasks.definition.tags import TagSet, json_grammar_with_tags
from sprout_hf.tokenization.rows import Row, message


@dataclass(frozen=True)
class Task:
    """The content of `task.json`, which docs/formats.md describes."""

    kind: Literal["labels", "tags", "json", "tool_calls", "text"] = "text"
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
    tags: list[TagSet] = field(default_factory=list)  # the whole answer, or any number of JSON's fields
    rewrites: bool = False  # the answers are their inputs with changes
    max_prompt_tokens: int | None = None

    @classmethod
    def from_json(cls, content: Json) -> Self:
        values = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        values["tags"] = [TagSet(**own) for own in content.get("tags", ())]
        return cls(**values)

    @property
    def has_one_answer(self) -> bool:
        """Whether each prompt has one right answer, so that sampling could only do harm. A chat or a story has many."""
        return self.kind != "text" or (self.one_turn and not self.request)

    @property
    def has_fixed_form(self) -> bool:
        """Whether `answer_grammar` describes the answers. Calls have a grammar of their own."""
        return self.kind in ("labels", "tags", "json")

    def identity(self) -> Json:
        """Return what decides a model's answers, besides its chat template, which is where tools are omitted."""
        unused = {"omitted_tools", "rewrites"} | {
            name for name in ("tags", "max_prompt_tokens") if not vars(self)[name]
        }
        return {name: value for name, value in asdict(self).items() if name not in unused}

    def has_other_answers(self, columns: Mapping[str, str]) -> bool:
        """Return whether these `columns` take the answer from none of the task's own, and so are another job."""
        old, new = (set(map(normalise_key, own.get("completion", "").split("+"))) for own in (self.columns, columns))
        return "" not in old | new and old.isdisjoint(new)

    def with_schema(self, schema: Json | None) -> Self:
        """Return the task with the `schema` that a user has stated, if there is one."""
        reasons = self.has_preamble and self.kind != "tool_calls"
        stated = replace(self, kind="json", schema=schema, labels=[], constrained=True, has_preamble=reasons)
        stated = replace(stated, tags=[own for own in self.tags if not own.is_text])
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
        """Return the body of a rule for a label, tags or JSON in llguidance's Lark, and any terminals that it needs."""
        tags = {f"TAGS{index}": tag_set for index, tag_set in enumerate(self.tags) if tag_set.names}
        # All labels are one regular expression, since llguidance's parser stops at 2,000 alternatives.
        options = [f"/({'|'.join(map(_as_regex, self.labels))})/"] if self.labels else []
        if self.schema is not None:
            options.append(json_grammar_with_tags(self.schema, tags, self.spacing))
        options += [name for name, tag_set in tags.items() if tag_set.is_text]
        space = r" /\s{1,8}/? " if self.spacing == "free" else ""
        terminals = (line for name, tag_set in tags.items() for line in tag_set.terminals(name))
        return "\n".join([f"{space}({' | '.join(options)}){space}", *terminals])


def _as_regex(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
