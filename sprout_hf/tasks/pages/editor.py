"""The widgets in which an answer is corrected: lists of labels or tags, and boxes for fields or for text."""

import html
import json
from collections.abc import Sequence
from dataclasses import replace

import gradio as gr

from sprout_hf.data.records import as_text
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import as_calls, could_be_a_label
from sprout_hf.tasks.definition.schemas import keys_of
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.rows import as_json

QUIET: dict = {"api_visibility": "private", "show_progress": "hidden"}  # the options of every event


def escape(text: str) -> str:
    """Escape `text` for HTML, and for the two template languages that Gradio runs its HTML through."""
    return html.escape(text).translate({ord(char): f"&#{ord(char)};" for char in "{}$`\\"})


def notice(text: str) -> str:
    """Return the HTML of a message, which the page's style keeps in view."""
    return f'<p class="notice" role="status">{escape(text)}</p>' if text else ""


class Editor:
    """Widgets for the answers of any of these `tasks`. `show` says which of them are visible."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        hidden: dict = {"interactive": True, "visible": False, "elem_classes": "editor"}
        self.label = gr.Dropdown(label="The right label", allow_custom_value=True, **hidden)
        count = max(len(task.tags) for task in tasks)
        self.tags = [gr.Dropdown(multiselect=True, allow_custom_value=True, **hidden) for _ in range(count)]
        with gr.Row():
            count = max(len(keys_of(task.schema or {})) for task in tasks)
            self.fields = [gr.Textbox(min_width=180, **hidden) for _ in range(count)]
        self.text = gr.Textbox(label="The right answer", lines=3, **hidden)
        self.widgets = [self.label, *self.tags, *self.fields, self.text]

    def show(self, task: Task, answer: str | None) -> dict:
        """Return the updates that fill the widgets with `answer`, or hide them all if there is none."""
        updates = {widget: gr.update(visible=False) for widget in self.widgets}
        if answer is None:
            return updates
        if _has_label_list(task):
            return updates | {self.label: gr.update(choices=task.labels, value=answer, visible=True)}
        fields = _fields_of(task, answer)
        if fields is None:
            return updates | {self.text: gr.update(value=answer, visible=True)}
        for widget, tag_set in zip(self.tags, task.tags, strict=False):
            label, tags = tag_set.key or "The right tags", tag_set.in_answer(answer)
            updates[widget] = gr.update(label=label, choices=sorted({*tag_set.names, *tags}), value=tags, visible=True)
        for box, key in zip(self.fields, keys_of(task.schema or {}), strict=False):
            if all(tag_set.key != key for tag_set in task.tags):
                updates[box] = gr.update(label=key, value=as_text(fields.get(key)), visible=True)
        return updates

    def read(self, task: Task, shown: str, values: dict) -> str:
        """Return the answer in the widgets' `values`, which began as `shown`."""
        if _has_label_list(task):
            return _read_text(
                task, shown, _known_or_new(_filled_in(values[self.label]), [*task.labels, shown], "label")
            )
        fields = _fields_of(task, shown)
        if fields is None:
            return _read_text(task, shown, values[self.text])
        tags = {
            own.key: _read_tags(own, shown, values[widget]) for widget, own in zip(self.tags, task.tags, strict=False)
        }
        if None in tags:
            return as_text(tags[None])
        schema, corrected = task.schema or {}, {}
        for box, key in zip(self.fields, keys_of(schema), strict=False):
            text = values[box] or ""
            if key in tags:  # a field that had no tags and still has none keeps its null or empty value
                corrected[key] = tags[key] if tags[key] or fields.get(key) else fields.get(key, tags[key])
            elif key in fields and text == as_text(fields[key]):
                corrected[key] = fields[key]
            elif text.strip() or key in schema.get("required", fields):
                corrected[key] = _field_value(key, text.strip(), schema)
        return task.as_answer(corrected)


def with_added_labels(task: Task, answers: Sequence[str]) -> Task:
    """Return the task with the labels and tags that these corrected `answers` have added to its own."""
    if _has_label_list(task):
        return replace(task, labels=sorted({*task.labels, *filter(could_be_a_label, answers)}))
    tag_sets = []
    for tag_set in task.tags:
        added = (tag for answer in answers for tag in tag_set.in_answer(answer) if could_be_a_label(tag))
        tag_sets.append(replace(tag_set, names=tag_set.in_order([*tag_set.names, *added])))
    return replace(task, tags=tag_sets)


def _filled_in(typed: str | None) -> str:
    answer = (typed or "").strip()
    if not answer:
        raise SproutError("the answer is empty")
    return answer


def _known_or_new(typed: str, known: Sequence[str], noun: str) -> str:
    """Return the label or tag that was meant. A new one must begin with a plus, so that no typing error becomes one."""
    name = typed if typed in known else typed.removeprefix("+").strip()
    same = [own for own in known if own.casefold() == name.casefold()]
    if same:
        return name if name in same else same[0]
    if not typed.startswith("+") or not name:
        raise SproutError(f"{typed!r} is no {noun}; to add it, type +{typed}")
    return name


def _read_tags(tag_set: TagSet, shown: str, typed: Sequence[str] | None) -> str | list[str]:
    known = [*tag_set.names, *tag_set.in_answer(shown)]
    return tag_set.as_value(tag_set.in_order(_known_or_new(tag.strip(), known, "tag") for tag in typed or ()))


def _read_text(task: Task, shown: str, typed: str | None) -> str:
    """Return a whole answer, which must parse if it stands for JSON or for tool calls."""
    answer = _filled_in(typed)
    is_calls = bool(as_calls(shown)) and answer.startswith("[")
    must_parse = answer not in task.labels if task.kind == "json" else is_calls
    if must_parse and as_json(answer) is None:
        raise SproutError("the answer is not valid JSON")
    return answer


def _has_label_list(task: Task) -> bool:
    """A run stores its labels only for a grammar. Without them, a label is typed like any other text."""
    return task.kind == "labels" and bool(task.labels)


def _fields_of(task: Task, answer: str) -> Json | None:
    """Return the fields of `answer`, if it is an object and the task has a box for each. Tags alone have none."""
    if task.tags and task.tags[0].key is None:
        return {}
    keys, value = keys_of(task.schema or {}), as_json(answer)
    return value if isinstance(value, dict) and keys and value.keys() <= set(keys) else None


def _field_value(key: str, text: str, schema: Json) -> object:
    """Read a box as text if the schema allows that, and else as JSON. An empty one is null, unless it must be text."""
    fields = [option.get("properties", {}).get(key, {}) for option in schema.get("anyOf", [schema])]
    named = [option.get("type", []) for field in fields for option in field.get("anyOf", [field])]
    types = {name for names in named for name in ([names] if isinstance(names, str) else names)}
    if not text:
        return "" if "string" in types and "null" not in types else None
    with as_sprout_error(f"{key} must be JSON, such as 3, true or [1, 2]"):
        return text if "string" in types or not (types or text.startswith(("{", "["))) else json.loads(text)
