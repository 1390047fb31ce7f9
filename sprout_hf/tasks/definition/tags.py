"""A set of tags in an answer: how to read it, how it is written for the model and for a file, and its grammar."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sprout_hf.data.records import as_flag, as_text, parse_json
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import Spacing, json_grammar
from sprout_hf.tokenization.rows import as_json

NO_TAGS = "(none)"  # a model cannot be taught an empty answer, so it writes this for a blank cell
SEPARATORS = ";|,"

_REGEX_SYNTAX = re.compile(r"[\\.^$|?*+()\[\]{}]")


@dataclass(frozen=True)
class TagSet:
    """The tags that are a task's whole answer, or one field of its JSON."""

    names: list[str]  # in the order in which an answer lists them
    key: str | None = None  # the field, or None for the whole answer
    separator: str | None = None  # None if they are a JSON list
    columns: list[str] = field(default_factory=list)  # those of a table that has a 0/1 column for each tag
    flag_values: list[object] = field(default_factory=list)  # how those columns write 0 and 1

    @property
    def is_text(self) -> bool:
        """Whether the whole answer is text such as `billing;refund`, and not JSON."""
        return self.key is None and self.separator is not None

    def in_answer(self, answer: str) -> list[str]:
        """Return the tags of an answer, which may be written as in a file or as the model writes it."""
        value = as_json(answer)
        if not isinstance(value, dict):
            return [] if self.key else self.in_order(self._split(answer if value is None else value))
        marked = [column for column in self.columns if as_flag(value.get(column))]
        return self.in_order([*marked, *self._split(value.get(self.key))])

    def in_order(self, tags: Iterable[str]) -> list[str]:
        """Return each tag once, in its known spelling. Unknown tags come last."""
        places = self._places
        spelt = {self.names[places[tag.casefold()]] if tag.casefold() in places else tag for tag in tags}
        return sorted(spelt, key=lambda tag: (places.get(tag.casefold(), len(places)), tag))

    def as_value(self, tags: Sequence[str]) -> str | list[str]:
        if self.separator is None:
            return list(tags)
        return self.separator.join(tags) or (NO_TAGS if self.is_text else "")

    def _split(self, value: object) -> list[str]:
        if isinstance(value, list):
            return [tag for item in value if (tag := as_text(item).strip())]
        text = as_text(value).strip()
        if text == NO_TAGS:
            return []
        if text.casefold() in self._places:
            return [text]
        # Another file may join the same tags in another way.
        splits = [split_at(text, sign) for sign in ((self.separator or ";").strip(" ") or " ", *SEPARATORS)]
        return max(splits, key=lambda tags: sum(tag.casefold() in self._places for tag in tags))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name.casefold(): place for place, name in enumerate(self.names)}

    def schema(self) -> Json:
        """Return the JSON Schema of the value. Unlike the grammar, it cannot say that a tag comes at most once."""
        if self.separator is None:
            return {"type": "array", "items": {"type": "string", "enum": sorted(self.names)}}
        separator, *names = (_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in (self.separator, *self.names))
        tag = f"({'|'.join(names)})"
        return {"type": "string", "pattern": f"^({tag}({separator}{tag})*)?$"}

    def terminals(self, name: str) -> list[str]:
        """Define the terminal `name` in llguidance's dialect of Lark: any of the tags in their order, or none."""
        if self.separator is None:
            separator, tags = ", ", [json.dumps(tag, ensure_ascii=False) for tag in self.names]
            whole = f'"[" {name}_0? "]"'
        elif self.is_text:
            separator, tags = self.separator, self.names
            whole = f"{name}_0 | {_literal(NO_TAGS)}"
        else:
            separator, *tags = (json.dumps(text, ensure_ascii=False)[1:-1] for text in (self.separator, *self.names))
            whole = rf'"\"" {name}_0? "\""'
        # NAME_i is one or more of the tags from the i-th on.
        lines = [f"{name}: {whole}", f"{name}_{len(tags) - 1}: {_literal(tags[-1])}"]
        for index, tag in enumerate(tags[:-1]):
            later = f"{name}_{index + 1}"
            lines.append(f"{name}_{index}: {_literal(tag)} ({_literal(separator)} {later})? | {later}")
        return lines


def split_at(text: str, separators: str) -> list[str]:
    return [part.strip() for part in re.split(f"[{re.escape(separators)}]", text) if part.strip()]


def as_trained(answer: str, tag_sets: Sequence[TagSet], as_lists: bool = False) -> str:
    """Write an answer's tags as the model does, or with `as_lists`, as JSON lists. Any other answer stays as it is."""
    is_object = isinstance(as_json(answer), dict)
    if not tag_sets or is_object != bool(tag_sets[0].key or tag_sets[0].columns):
        return answer
    values: dict[str | None, object] = {}
    for tag_set in tag_sets:
        tags = tag_set.in_answer(answer)
        values[tag_set.key] = tags if as_lists else tag_set.as_value(tags)
    if None in values:
        return as_text(values[None])
    key_of_column = {column: tag_set.key for tag_set in tag_sets for column in tag_set.columns}
    fields = {}
    for name, value in _fields_of(answer).items():
        key = key_of_column.get(name, name)
        keeps_null = value is None and name not in key_of_column and not as_lists
        fields[key] = None if keeps_null else values.get(key, value)
    return as_text(fields)


def as_in_file(answer: str, tag_sets: Sequence[TagSet]) -> str:
    """Write a model's answer as the training file would have: with its 0/1 columns, and blank for no tags."""
    for tag_set in tag_sets:
        if tag_set.is_text and answer == NO_TAGS:
            return ""
        if not tag_set.columns or not isinstance(as_json(answer), dict if tag_set.key else list):
            continue
        tags = tag_set.in_answer(answer)
        marked = {column: tag_set.flag_values[column in tags] for column in tag_set.columns}
        others = {key: value for key, value in _fields_of(answer).items() if key != tag_set.key}
        answer = as_text(marked | others)
    return answer


def _fields_of(answer: str) -> Json:
    """Return the fields of an object, with its numbers as they were written."""
    value = parse_json(answer)
    return value if isinstance(value, dict) else {}


def schema_with_tags(schema: Json, tag_sets: Sequence[TagSet], key: str | None = None) -> Json:
    """Return a learnt `schema` with the tags' own in their places. `key` is the field that it describes, if any."""
    tag_set = next((own for own in tag_sets if own.key == key), None)
    if tag_set:
        allows_null = {"type": "null"} in schema.get("anyOf", ()) or not schema
        return {"anyOf": [{"type": "null"}, tag_set.schema()]} if allows_null and key else tag_set.schema()
    if key is None and "anyOf" in schema:
        return schema | {"anyOf": [schema_with_tags(option, tag_sets) for option in schema["anyOf"]]}
    if key is None and "properties" in schema:
        fields = {name: schema_with_tags(own, tag_sets, name) for name, own in schema["properties"].items()}
        return schema | {"properties": fields}
    return schema


def json_grammar_with_tags(schema: Json, terminals: Mapping[str, TagSet], spacing: Spacing) -> str:
    """Return the rule for `schema`, with the name of a terminal for each set of tags.

    llguidance would let a list repeat an item, so an object that has tags is spelt out.
    """
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    names = {json.dumps(tag_set.schema()): name for name, tag_set in terminals.items()}

    def rule(part: Json) -> str:
        text = json.dumps(part)
        if text in names:
            return names[text]
        has_tags = any(own in text for own in names)
        if has_tags and "anyOf" in part:
            return f"({' | '.join(map(rule, part['anyOf']))})"
        if has_tags and part.get("required"):
            members = {key: f"{_literal(f'{_literal(key)}: ')} {rule(own)}" for key, own in part["properties"].items()}
            return _object_rule(members, part["required"])
        return json_grammar(part | definitions, spacing)

    return rule(schema)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _object_rule(members: dict[str, str], required: Sequence[str]) -> str:
    """Join the rules of an object's members. Each has its comma on the side of the first one that is required."""
    rules, has_begun = [], False
    for key, member in members.items():
        if has_begun:
            rules.append(f'", " {member}' if key in required else f'(", " {member})?')
        else:
            has_begun = key in required
            rules.append(member if has_begun else f'({member} ", ")?')
    return f'"{{" {" ".join(rules)} "}}"'
