"""Write the model card of a run from its record, and say what a model's files reveal of its data."""

import json
import re
import textwrap

from huggingface_hub import ModelCardData

from sprout_hf.assets import EXAMPLE_REQUEST, stored_nano_version
from sprout_hf.data.schemas import keys_of
from sprout_hf.data.task import Task
from sprout_hf.data.tools import argument_schemas
from sprout_hf.display import code, listed, markdown_table, printable
from sprout_hf.scoring.verdicts import describe_held_out
from sprout_hf.storage import Json

RESULTS_HEADER = "measured in this run"
_BRACKETS = "The brackets hold a 95% interval."
_SHOWN_VALUES, _SHOWN_CHARS = 100, 60
_METHODS = {
    "pretrain": "pretraining",
    "sft": "supervised fine-tuning",
    "dpo": "DPO",
    "orpo": "ORPO",
    "kto": "KTO",
    "grpo": "GRPO",
}


def model_card(record: Json, repo: str | None = None, base: str | None = None) -> str:
    """Return the card. Its snippet loads the model from `repo`, or else runs inside the model's folder."""
    base = base or record["base_model"]
    results, data, task = record["results"], record["data"], Task.from_json(record.get("task") or {})
    metadata = ModelCardData(
        library_name="peft" if record["adapter"] else "transformers",
        pipeline_tag="text-generation",
        license=record["license"],
        base_model=base if _is_hub_id(base) else None,
        datasets=[data["name"]] if _is_hub_id(data["name"]) else None,
        tags=["sprout-hf", "trl", record["method"]],
    )
    measured = [["steps", f"{results['steps']:,}"], ["training loss, last epoch", f"{results['loss']:.4f}"]]
    if "reward" in results:
        measured.append(["training reward, last epoch", f"{results['reward']:.4f}"])
    for key, last in results.get("last_validation", {}).items():
        if key.startswith("eval_") and isinstance(last, float | int) and key in results["first_validation"]:
            name = key.removeprefix("eval_")
            label = name if re.fullmatch(r"[a-z_/]+", key) else code(name)
            measured.append([f"validation {label}", f"{results['first_validation'][key]:.4f} → {last:.4f}"])
    measured.append(["time", f"{results['seconds']:,.0f} s on {record['device']}"])
    measured.append(["speed", f"{results['tokens_per_second']:,.0f} tokens/s"])
    counts = [
        [split, f"{data[split]['source']:,}", f"{data[split]['kept']:,}"]
        for split in ("train", "validation")
        if split in data
    ]
    settings = [[key, code(value)] for key, value in record["settings"].items() if value is not None]
    origin = f"from {code(base)}" if base else "from scratch"
    kind = "A LoRA adapter" if record["adapter"] else "A causal language model"
    return "\n\n".join(
        [
            f"---\n{metadata.to_yaml()}\n---",
            f"# {code(repo) if repo else kind}",
            f"{kind} with {record['trainable_parameters']:,} trained parameters, made {origin} by "
            f"{_METHODS[record['method']]} with sprout-hf {record['versions']['sprout-hf']}.",
            *(["## Task", _describe_task(task)] if record.get("task") else []),
            "## Use",
            *([] if repo else ["In this folder:"]),
            f"```python\n{_snippet(record, task, repo or '.', base)}\n```",
            *_serving(task),
            "## Results",
            *([f"It has {describe_held_out(results['held_out'], code)}. {_BRACKETS}"] if "held_out" in results else []),
            markdown_table([[RESULTS_HEADER, "value"], *measured]),
            "## Data",
            code(data["name"]),
            *([markdown_table([["split", "records read", "rows kept"], *counts])] if counts else []),
            "## Settings",
            markdown_table([["setting", "value"], *settings]),
            "## Limits",
            "Only the figures above were measured. The model has had no safety evaluation, repeats the habits and "
            "errors of its data, and makes things up.",
            "## Licence",
            f"{code(record['license'])}. The terms of the base model and of the data also apply.",
        ]
    ) + "\n"  # fmt: skip


def is_unedited(card: str, record: Json) -> bool:
    """Return whether `card` is the one that this run wrote, but for the parts that releases word differently."""
    reworded = rf"## Settings\n\n(\|.*\n)+|It has .* held-out .*\. {_BRACKETS}|do_sample=(False|True, temperature=0.8)"
    actual, expected = (re.sub(reworded, "", text) for text in (card, model_card(record)))
    return actual in (expected, re.sub(r"(?s)\n## Serving\n.*?(?=\n## Results\n)", "", expected))


def describe_disclosure(record: Json, task: Task) -> str:
    """Describe what a model's files reveal of the user's data, for a user who is about to publish them."""
    revealed = ["its weights, which can repeat what they were trained on"]
    if record.get("method") == "pretrain":
        revealed.append("a vocabulary of your data's words")
    quoted = {
        "the name of your data": [record["data"]["name"]] if record else [],
        "your column names": list(task.columns.values()),
        "your labels": task.labels,
        "the keys of your JSON schema": _listed_in(task.schema, "properties"),
        "the values that it allows": _listed_in(task.schema, "enum"),
        "your chat template's arguments": list(task.chat_template_kwargs),
        "your whole system prompt": [textwrap.shorten(task.system, _SHOWN_CHARS)] if task.system else [],
        "the definitions of your tools": list(argument_schemas(task.tools)),
        "the values that they allow": _listed_in(task.tools, "enum"),
        "your rewards' names": record.get("settings", {}).get("reward"),
    }
    for what, texts in quoted.items():
        if texts:
            revealed.append(f"{what} ({listed(list(map(repr, texts)), _SHOWN_VALUES)})")
    return "; ".join(revealed)


def _listed_in(schema: object, keyword: str) -> list[str]:
    """Return the names or the values that `schema` lists under `keyword`, at any depth."""
    names = list(map(str, schema.get(keyword) or ())) if isinstance(schema, dict) else []
    for item in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        names += _listed_in(item, keyword)
    return list(dict.fromkeys(names))


def _describe_task(task: Task) -> str:
    """Describe the task. `describe_disclosure` must list every kind of text that this quotes."""
    columns, keys, tools = task.columns, keys_of(task.schema or {}), ", ".join(map(code, argument_schemas(task.tools)))
    prompt = f"a {code(columns['prompt'])}" if "prompt" in columns else "a message"
    labels = ", ".join(map(code, task.labels))
    answer = {
        "labels": f"one of {len(task.labels)} labels: {labels}" if labels else "a label",
        "json": "JSON" + f" that has the keys {', '.join(map(code, keys))}" * bool(keys),
        "tool_calls": "a call of a tool",
        "text": "text",
    }[task.kind]
    column = f"its {code(columns['completion'])}, which is " if "completion" in columns else ""
    sentences = [f"Given {prompt}, it answers with {column}{answer}."]
    if task.request:
        sentences = [f"It writes stories to order, for a request such as {code(task.request)}."]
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
    messages=[{{"role": "user", "content": {_string(_example_request(task))}}}],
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


def _string(text: str) -> str:
    """Write `text` as a Python string that cannot end a Markdown code block."""
    return printable(json.dumps(text, ensure_ascii=False)).replace("`", "\\x60")


def _is_hub_id(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"[\w.-]+/[\w.-]+", name))


def _snippet(record: Json, task: Task, source: str, base: str | None) -> str:
    sprout = record["model_type"] == "sprout"
    sampling = "do_sample=False" if task.has_one_answer else "do_sample=True, temperature=0.8"
    lines = ["import sprout_hf  # or, without the package, pass trust_remote_code=True below"] if sprout else []
    if record["adapter"] and (version := stored_nano_version(base)):
        lines = ["import sprout_hf", "from peft import PeftModel"]
        loading = [
            f"base = AutoModelForCausalLM.from_pretrained(sprout_hf.nano_path({version}))",
            f"model = PeftModel.from_pretrained(base, {source!r})",
        ]
    else:
        loading = [f"model = AutoModelForCausalLM.from_pretrained({source!r})"]
    if record["adapter"] and task.has_one_answer and record.get("base_has_repetition_penalty"):
        loading.append("model.generation_config.repetition_penalty = 1.0  # the base's own would change the answer")
    if stops := record.get("stop_tokens"):
        loading.append(f"model.generation_config.eos_token_id = {stops}  # the base's own would not end a turn")
    if record["method"] == "pretrain":
        inputs = ['inputs = tokenizer("<|endoftext|>Once upon a time", return_tensors="pt")']
    else:
        request = EXAMPLE_REQUEST if sprout else "Say hello."
        request = _example_request(task) if record.get("task") else request
        inputs = [
            f'messages = [{{"role": "user", "content": {_string(request)}}}]',
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        ]
    return "\n".join(
        [
            *lines,
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
            f"tokenizer = AutoTokenizer.from_pretrained({source!r})",
            *loading,
            *inputs,
            f"output = model.generate(**inputs, max_new_tokens=400, {sampling})",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
    )
