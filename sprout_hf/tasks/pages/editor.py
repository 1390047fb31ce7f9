"""The widgets in which an answer is corrected: a list of labels, a box for each field of JSON, or one for text."""

import html
import json
from collections.abc import Iterable

import gradio as gr

from sprout_hf.data.records import as_text
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import as_calls
from sprout_hf.tasks.definition.schemas import keys_of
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

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.label = gr.Dropdown(label="The right label", allow_custom_value=True, interactive=True, visible=False)
        with gr.Row():
            count = max(len(keys_of(task.schema or {})) for task in tasks)
            self.fields = [gr.Textbox(min_width=180, interactive=True, visible=False) for _ in range(count)]
        self.text = gr.Textbox(label="The right answer", lines=3, interactive=True, visible=False)
        self.widgets = [self.label, *self.fields, self.text]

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
        boxes = zip(self.fields, keys_of(task.schema or {}), strict=False)
        return updates | {box: gr.update(label=key, value=as_text(fields.get(key)), visible=True) for box, key in boxes}

    def read(self, task: Task, shown: str, values: dict) -> str:
        """Return the answer in the widgets' `values`, which began as `shown`."""
        if _has_label_list(task):
            return _read_label(task, shown, values[self.label])
        fields = _fields_of(task, shown)
        if fields is None:
            return _read_text(task, shown, values[self.text])
        schema, corrected = task.schema or {}, {}
        for box, key in zip(self.fields, keys_of(schema), strict=False):
            text = values[box] or ""
            if key in fields and text == as_text(fields[key]):
                corrected[key] = fields[key]
            elif text.strip() or key in schema.get("required", fields):
                corrected[key] = _field_value(key, text.strip(), schema)
        return task.as_answer(corrected)


def _filled_in(typed: str | None) -> str:
    answer = (typed or "").strip()
    if not answer:
        raise SproutError("the answer is empty")
    return answer


def _read_label(task: Task, shown: str, typed: str | None) -> str:
    """Return the chosen label. A new one must begin with a plus, so that a typing error does not become a label."""
    answer = _filled_in(typed)
    if answer in (*task.labels, shown):
        return _read_text(task, shown, answer)
    new_label = answer.removeprefix("+").strip()
    if not answer.startswith("+") or not new_label:
        raise SproutError(f"{answer!r} is no label; to add it, type +{answer}")
    return new_label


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
    """Return the fields of `answer`, if it is an object and the task has a box for each."""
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
