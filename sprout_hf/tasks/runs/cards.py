"""What a model's task adds to its card: what it is asked, how to serve it, and its held-out score."""

import re
import textwrap
from pathlib import Path

from sprout_hf.hub.cards import RunCard, python_string
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.schemas import keys_of, listed_in
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.scoring.verdicts import describe_held_out
from sprout_hf.utils.display import code

_BRACKETS = "The brackets hold a 95% interval."
_SHOWN_CHARS = 60


class TaskCard(RunCard):
    """A run's card, with the sections on the task in its record."""

    def __init__(self, record: Json, repo: str | None = None, base: str | None = None) -> None:
        super().__init__(record, repo, base)
        self.has_task = bool(record.get("task"))
        self.task = Task.from_json(record.get("task") or {})

    def introduction(self) -> list[str]:
        paragraphs = super().introduction()
        if self.has_task:
            paragraphs += ["## Task", _describe_task(self.task)]
        return paragraphs

    def use(self) -> list[str]:
        return [*super().use(), *_serving(self.task)]

    def results(self) -> list[str]:
        if "held_out" not in self.record["results"]:
            return super().results()
        score = describe_held_out(self.record["results"]["held_out"], code)
        return [f"It has {score}. {_BRACKETS}", *super().results()]

    def example_request(self) -> str:
        return _example_request(self.task) if self.has_task else super().example_request()

    def decodes_greedily(self) -> bool:
        return self.task.has_one_answer

    def is_unedited(self, text: str) -> bool:
        """Also accept a card without the section on serving, which earlier releases did not write."""
        expected = self.without_reworded_parts(self.text())
        without_serving = re.sub(r"(?s)\n## Serving\n.*?(?=\n## Results\n)", "", expected)
        return self.without_reworded_parts(text) in (expected, without_serving)

    def without_reworded_parts(self, text: str) -> str:
        return re.sub(rf"It has .* held-out .*\. {_BRACKETS}", "", super().without_reworded_parts(text))

    def other_quoted_texts(self, folder: Path | None) -> dict[str, list[str]]:
        task = load_task(folder) if folder else self.task  # an export has a task, but no record
        return {
            "your column names": list(task.columns.values()),
            "your labels": task.labels,
            "your tags": [name for tag_set in task.tags for name in tag_set.names],
            "the keys of your JSON schema": listed_in(task.schema, "properties"),
            "the values that it allows": listed_in(task.schema, "enum"),
            "your chat template's arguments": list(task.chat_template_kwargs),
            "your whole system prompt": [textwrap.shorten(task.system, _SHOWN_CHARS)] if task.system else [],
            "the definitions of your tools": list(argument_schemas(task.tools)),
            "the values that they allow": listed_in(task.tools, "enum"),
        }


def _describe_task(task: Task) -> str:
    """Describe the task. `TaskCard.other_quoted_texts` must list every kind of text that this quotes."""
    columns = task.columns
    keys = ", ".join(map(code, keys_of(task.schema or {})))
    tools = ", ".join(map(code, argument_schemas(task.tools)))
    prompt = f"a {code(columns['prompt'])}" if "prompt" in columns else "a message"
    labels = ", ".join(map(code, task.labels))
    answer = {
        "labels": f"one of {len(task.labels)} labels: {labels}" if labels else "a label",
        "tags": f"any of these tags: {', '.join(code(name) for own in task.tags for name in own.names)}",
        "json": f"JSON that has the keys {keys}" if keys else "JSON",
        "tool_calls": "a call of a tool",
        "text": "text",
    }[task.kind]
    column = f"its {code(columns['completion'])}, which is " if "completion" in columns else ""
    sentences = [f"Given {prompt}, it answers with {column}{answer}."]
    if task.request:
        sentences = [f"It writes stories to order, for a request such as {code(task.request)}."]
    if task.max_prompt_tokens:
        sentences.append(f"`sprout` shortens a prompt to {task.max_prompt_tokens:,} tokens, and other programs do not.")
    if task.tools:
        sentences.append(f"Unless you pass others, its chat template lists the tools {tools}.")
    if task.system:
        sentences.append(f"Unless you pass another, its chat template has the system prompt {code(task.system)}.")
    return " ".join(sentences)


def _example_request(task: Task) -> str:
    names = [re.sub(r"[\W_]+", " ", name).strip() for name in task.columns.get("prompt", "message").split("+")]
    if len(names) == 1:
        return task.request or f"Your {names[0]} here"
    return "\n".join(f"{name.strip()}: ..." for name in task.columns["prompt"].split("+"))


def _serving(task: Task) -> list[str]:
    """Return the card's part on how llama.cpp and Ollama keep an answer to the task."""
    if not task.constrained or task.has_preamble or (task.kind == "tool_calls" and not task.tools):
        return []
    argument, remark = {
        "labels": (
            'extra_body={"grammar": "root ::= " + " | ".join(\n'
            '        json.dumps(label, ensure_ascii=False) for label in task["labels"]\n    )}',
            "Ollama takes no list of labels, and answers freely.",
        ),
        "tags": (
            'extra_body={"grammar": \'root ::= "(none)" | tag (%s tag)*\\ntag ::= %s\' % (\n'
            '        json.dumps(task["tags"][0]["separator"]),\n'
            '        " | ".join(json.dumps(tag, ensure_ascii=False) for tag in task["tags"][0]["names"]),\n    )}',
            "Ollama takes no list of tags, and answers freely. `(none)` stands for no tags.",
        ),
        "json": (
            'response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": task["schema"]}}',
            "Both servers take the schema.",
        ),
        "tool_calls": ('tools=task["tools"]', "With `tools`, both servers return `tool_calls` in place of text."),
    }[task.kind]
    snippet = f"""import json
from openai import OpenAI

task = json.load(open("task.json", encoding="utf-8"))
client = OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="none")  # Ollama's port is 11434
reply = client.chat.completions.create(
    model="my-model",  # in Ollama, the name that you gave it
    messages=[{{"role": "user", "content": {python_string(_example_request(task))}}}],
    temperature=0,
    {argument},
)
print(reply.choices[0].message.tool_calls or reply.choices[0].message.content)"""
    introduction = (
        "`sprout export MODEL model.gguf` writes a file for `llama-server --jinja -m model.gguf`, and a Modelfile for "
        "Ollama. Send either one only the user's message. The code below also constrains the answer. Run it in the "
        f"model's folder, since it reads `task.json`. {remark}"
    )
    return ["## Serving", introduction, f"```python\n{snippet}\n```"]
