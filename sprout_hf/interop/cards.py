"""Write the model card of a run from its record, and read from that record what task the run was trained for."""

import re
from pathlib import Path

from huggingface_hub import ModelCardData

from sprout_hf.assets import EXAMPLE_REQUEST, stored_nano_version
from sprout_hf.display import code, table
from sprout_hf.storage import Json, read_json

RUN_FILE = "run.json"
RESULTS_HEADER = "measured in this run"
_SHOWN_LABELS = 5
_METHODS = {
    "pretrain": "pretraining",
    "sft": "supervised fine-tuning",
    "dpo": "DPO",
    "orpo": "ORPO",
    "kto": "KTO",
    "grpo": "GRPO",
}


def task_of(model: str | Path) -> Json:
    """Return the task that the run in this folder recorded, or {} if it is no run or recorded none."""
    path = Path(model, RUN_FILE).expanduser()
    return (read_json(path).get("task") or {}) if path.is_file() else {}


def has_one_answer(task: Json) -> bool:
    """Return whether each prompt has one right answer, a label or JSON, so that sampling could only do harm."""
    return task.get("answers", {}).get("name") in ("labels", "json")


def model_card(record: Json, repo: str | None = None, base: str | None = None) -> str:
    """Return the card. Its snippet loads the model from `repo`, or else runs inside the model's folder."""
    base = base or record["base_model"]
    results, data = record["results"], record["data"]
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
            *(["## Task", _describe_task(record["task"])] if record.get("task") else []),
            "## Use",
            *([] if repo else ["In this folder:"]),
            f"```python\n{_snippet(record, repo or '.', base)}\n```",
            "## Results",
            table([[RESULTS_HEADER, "value"], *measured]),
            "## Data",
            code(data["name"]),
            *([table([["split", "records read", "rows kept"], *counts])] if counts else []),
            "## Settings",
            table([["setting", "value"], *settings]),
            "## Limits",
            "Only the figures above were measured. The model has had no safety evaluation, repeats the habits and "
            "errors of its data, and makes things up.",
            "## Licence",
            f"{code(record['license'])}. The terms of the base model and of the data also apply.",
        ]
    ) + "\n"  # fmt: skip


def is_unedited(card: str, record: Json) -> bool:
    """Return whether `card` is the one that this run wrote. Settings are ignored, since an upgrade may add some."""
    actual, expected = (re.sub(r"## Settings\n\n(\|.*\n)+", "", text) for text in (card, model_card(record)))
    return actual == expected


def describe_disclosure(record: Json) -> str:
    """Describe what a run's files reveal of the user's data, for a user who is about to publish them."""
    task, revealed = record.get("task") or {}, ["its weights, which can repeat what they were trained on"]
    if record.get("method") == "pretrain":
        revealed.append("a vocabulary of your data's words")
    answers = task.get("answers", {})
    quoted = {
        "the name of your data": [record["data"]["name"]] if record else [],
        "your column names": list(task.get("columns", {}).values()),
        "your labels": answers.get("labels"),
        "your JSON keys": answers.get("keys"),
        "your rewards' names": record.get("settings", {}).get("reward"),
    }
    for what, texts in quoted.items():
        if texts:
            more = f" and {len(texts) - _SHOWN_LABELS:,} more" if len(texts) > _SHOWN_LABELS else ""
            revealed.append(f"{what} ({', '.join(map(repr, texts[:_SHOWN_LABELS]))}{more})")
    return "; ".join(revealed)


def _describe_task(task: Json) -> str:
    """Describe the task, quoting only labels, keys and column names. `describe_disclosure` must list all of these."""
    answers, columns = task["answers"], task["columns"]
    if task["request"]:
        return f"It writes stories to order, for a request such as {code(task['request'])}."
    prompt = f"a {code(columns['prompt'])}" if "prompt" in columns else "a message"
    answer = {
        "labels": f"one of {len(answers['labels'])} labels: {', '.join(map(code, answers['labels']))}",
        "json": "JSON" + f" that has the keys {', '.join(map(code, answers['keys']))}" * bool(answers["keys"]),
        "text": "text",
    }[answers["name"]]
    column = f"its {code(columns['completion'])}, which is " if "completion" in columns else ""
    return f"Given {prompt}, it answers with {column}{answer}."


def _is_hub_id(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"[\w.-]+/[\w.-]+", name))


def _snippet(record: Json, source: str, base: str | None) -> str:
    sprout, task = record["model_type"] == "sprout", record.get("task") or {}
    sampling = "do_sample=False" if has_one_answer(task) else "do_sample=True, temperature=0.8"
    lines = ["import sprout_hf  # or, without the package, pass trust_remote_code=True below"] if sprout else []
    if record["adapter"] and (version := stored_nano_version(base)):
        lines = ["import sprout_hf", "from peft import PeftModel"]
        loading = [
            f"base = AutoModelForCausalLM.from_pretrained(sprout_hf.nano_path({version}))",
            f"model = PeftModel.from_pretrained(base, {source!r})",
        ]
    else:
        loading = [f"model = AutoModelForCausalLM.from_pretrained({source!r})"]
    if stops := record.get("stop_tokens"):
        loading.append(f"model.generation_config.eos_token_id = {stops}  # the base's own would not end a turn")
    if record["method"] == "pretrain":
        inputs = ['inputs = tokenizer("<|endoftext|>Once upon a time", return_tensors="pt")']
    else:
        request = EXAMPLE_REQUEST if sprout else "Say hello."
        if task:
            request = task["request"] or re.sub(r"[\W_]+", " ", f"Your {task['columns'].get('prompt', 'message')} here")
        request = request.replace("\n", "\\n")
        inputs = [
            f'messages = [{{"role": "user", "content": "{request}"}}]',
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
