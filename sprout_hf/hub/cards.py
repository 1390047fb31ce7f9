"""Write the model card of a run from its record, and say what a model's files reveal of its data."""

import json
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from sprout_hf.assets import EXAMPLE_REQUEST, stored_nano_version
from sprout_hf.storage import Json
from sprout_hf.utils.display import code, listed, markdown_table, printable

RESULTS_HEADER = "measured in this run"
_SHOWN_VALUES = 100
_SPELT_OUT = {"pretrain": "pretraining", "sft": "supervised fine-tuning"}  # any other method goes by its acronym


class RunCard:
    """The model card of a run. A subclass that knows more about the model adds to its sections.

    Args:
        record: The content of `run.json`, which is empty for a model that no run made.
        repo: The repository from which the card's code loads the model. Without one, it runs in the model's folder.
        base: The base model to name in place of the recorded one.
    """

    def __init__(self, record: Json, repo: str | None = None, base: str | None = None) -> None:
        self.record, self.repo = record, repo
        self.base: str | None = base or record.get("base_model")

    def text(self) -> str:
        paragraphs = [
            f"---\n{self._metadata().to_yaml()}\n---",
            *self.introduction(),
            *self.use(),
            "## Results",
            *self.results(),
            "## Data",
            *self._data(),
            "## Settings",
            self._settings(),
            "## Limits",
            "Only the figures above were measured. The model has had no safety evaluation, repeats the habits and "
            "errors of its data, and makes things up.",
            "## Licence",
            f"{code(self.record['license'])}. The terms of the base model and of the data also apply.",
        ]
        return "\n\n".join(paragraphs) + "\n"

    def is_unedited(self, text: str) -> bool:
        """Return whether `text` is the card that this run wrote, but for the parts that releases word differently."""
        return self.without_reworded_parts(text) == self.without_reworded_parts(self.text())

    def without_reworded_parts(self, text: str) -> str:
        return re.sub(r"## Settings\n\n(\|.*\n)+|do_sample=(False|True, temperature=0.8)", "", text)

    def disclosure(self, folder: Path | None = None) -> str:
        """Describe what the model's files reveal of the user's data, for a user who is about to publish them.

        `folder` holds the model, if it has been saved yet.
        """
        revealed = ["its weights, which can repeat what they were trained on"]
        if self.record.get("method") == "pretrain":
            revealed.append("a vocabulary of your data's words")
        quoted = {
            "the name of your data": [self.record["data"]["name"]] if self.record else [],
            **self.other_quoted_texts(folder),
            "your rewards' names": self.record.get("settings", {}).get("reward"),
        }
        for what, texts in quoted.items():
            if texts:
                revealed.append(f"{what} ({listed(list(map(repr, texts)), _SHOWN_VALUES)})")
        return "; ".join(revealed)

    def other_quoted_texts(self, folder: Path | None) -> dict[str, list[str]]:
        """Return the user's texts that a subclass's sections and files hold, by what the user would call them."""
        return {}

    def introduction(self) -> list[str]:
        record = self.record
        kind = "A LoRA adapter" if record["adapter"] else "A causal language model"
        origin = f"from {code(self.base)}" if self.base else "from scratch"
        method = _SPELT_OUT.get(record["method"], record["method"].upper())
        return [
            f"# {code(self.repo) if self.repo else kind}",
            f"{kind} with {record['trainable_parameters']:,} trained parameters, made {origin} by "
            f"{method} with sprout-hf {record['versions']['sprout-hf']}.",
        ]

    def use(self) -> list[str]:
        paragraphs = ["## Use"]
        if not self.repo:
            paragraphs.append("In this folder:")
        paragraphs.append(f"```python\n{self._snippet()}\n```")
        return paragraphs

    def results(self) -> list[str]:
        results = self.record["results"]
        measured = [["steps", f"{results['steps']:,}"], ["training loss, last epoch", f"{results['loss']:.4f}"]]
        if "reward" in results:
            measured.append(["training reward, last epoch", f"{results['reward']:.4f}"])
        for key, last in results.get("last_validation", {}).items():
            if key.startswith("eval_") and isinstance(last, float | int) and key in results["first_validation"]:
                name = key.removeprefix("eval_")
                label = name if re.fullmatch(r"[a-z_/]+", key) else code(name)
                measured.append([f"validation {label}", f"{results['first_validation'][key]:.4f} → {last:.4f}"])
        measured.append(["time", f"{results['seconds']:,.0f} s on {self.record['device']}"])
        measured.append(["speed", f"{results['tokens_per_second']:,.0f} tokens/s"])
        return [markdown_table([[RESULTS_HEADER, "value"], *measured])]

    def example_request(self) -> str:
        """Return the message that the card's code sends to the model."""
        return EXAMPLE_REQUEST if self.record["model_type"] == "sprout" else "Say hello."

    def decodes_greedily(self) -> bool:
        return False

    def _metadata(self) -> ModelCardData:
        record, data_name = self.record, self.record["data"]["name"]
        return ModelCardData(
            library_name="peft" if record["adapter"] else "transformers",
            pipeline_tag="text-generation",
            license=record["license"],
            base_model=self.base if _is_hub_id(self.base) else None,
            datasets=[data_name] if _is_hub_id(data_name) else None,
            tags=["sprout-hf", "trl", record["method"]],
        )

    def _data(self) -> list[str]:
        data = self.record["data"]
        counts = [
            [split, f"{data[split]['source']:,}", f"{data[split]['kept']:,}"]
            for split in ("train", "validation")
            if split in data
        ]
        paragraphs = [code(data["name"])]
        if counts:
            paragraphs.append(markdown_table([["split", "records read", "rows kept"], *counts]))
        return paragraphs

    def _settings(self) -> str:
        rows = [[key, code(value)] for key, value in self.record["settings"].items() if value is not None]
        return markdown_table([["setting", "value"], *rows])

    def _snippet(self) -> str:
        record, source = self.record, self.repo or "."
        nano_version = stored_nano_version(self.base) if record["adapter"] else None
        lines = []
        if nano_version:
            lines += ["import sprout_hf", "from peft import PeftModel"]
        elif record["model_type"] == "sprout":
            lines.append("import sprout_hf  # or, without the package, pass trust_remote_code=True below")
        lines.append("from transformers import AutoModelForCausalLM, AutoTokenizer\n")

        lines.append(f"tokenizer = AutoTokenizer.from_pretrained({source!r})")
        if nano_version:
            lines.append(f"base = AutoModelForCausalLM.from_pretrained(sprout_hf.nano_path({nano_version}))")
            lines.append(f"model = PeftModel.from_pretrained(base, {source!r})")
        else:
            lines.append(f"model = AutoModelForCausalLM.from_pretrained({source!r})")
        if record["adapter"] and self.decodes_greedily() and record.get("base_has_repetition_penalty"):
            lines.append("model.generation_config.repetition_penalty = 1.0  # the base's own would change the answer")
        stops = record.get("stop_tokens")
        if stops:
            lines.append(f"model.generation_config.eos_token_id = {stops}  # the base's own would not end a turn")

        if record["method"] == "pretrain":
            lines.append('inputs = tokenizer("<|endoftext|>Once upon a time", return_tensors="pt")')
        else:
            lines += [
                f'messages = [{{"role": "user", "content": {python_string(self.example_request())}}}]',
                'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
            ]
        sampling = "do_sample=False" if self.decodes_greedily() else "do_sample=True, temperature=0.8"
        lines += [
            f"output = model.generate(**inputs, max_new_tokens=400, {sampling})",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
        return "\n".join(lines)


def python_string(text: str) -> str:
    """Write `text` as a Python string that cannot end a Markdown code block."""
    return printable(json.dumps(text, ensure_ascii=False)).replace("`", "\\x60")


def _is_hub_id(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"[\w.-]+/[\w.-]+", name))
