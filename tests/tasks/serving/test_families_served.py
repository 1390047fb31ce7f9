"""What other programs need in order to give a family's model its trained prompt."""

import json
from pathlib import Path

import pytest
from families import save_family
from helpers import KINDS, assistant, sprout, user, write_jsonl
from servers import llama_server, needs_llama_cpp, post
from templates import read_template
from transformers import AutoConfig, AutoTokenizer

from sprout_hf import SproutSFTTrainer
from sprout_hf.tasks.definition.files import save_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import with_defaults

# Like SmolLM3's, this template names the day and the reasoning mode at the start of the prompt.
THINKING = """<|im_start|>system
Today is {{ strftime_now("%d %B %Y") }}. {{ "/no_think" if enable_thinking is false else "/think" }}<|im_end|>
{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def prompt_of(folder, **more):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False, **more)


@pytest.mark.parametrize(
    ("thought", "flags", "mode"),
    [("", {}, "/no_think"), ("", {"disable_thinking": "false"}, "/think"), ("<think>Hm.</think>", {}, "/think")],
)
def test_thinking_is_off_in_training_and_afterwards_unless_an_answer_reasons(thought, flags, mode, monkeypatch):
    Path(save_family("smollm3"), "chat_template.jinja").write_text(THINKING)
    rows = [[user(f"The {name} {n}"), assistant(kind)] for n in range(8) for name, kind in KINDS.items()]
    rows[5][1]["content"] = thought + rows[5][1]["content"]
    write_jsonl("rows.jsonl", [{"messages": row} for row in rows])
    trained = []
    original = SproutSFTTrainer.train
    monkeypatch.setattr(
        SproutSFTTrainer, "train", lambda self, **more: trained.extend(self.train_dataset) or original(self, **more)
    )
    sprout("sft", model_name_or_path="model", dataset_name="rows.jsonl", output_dir="run", max_steps=1,
           validation_fraction=0, **flags)  # fmt: skip
    header = prompt_of("run").partition("<|im_end|>")[0]
    tokenizer = AutoTokenizer.from_pretrained("run")
    assert header.endswith(f". {mode}") and "strftime_now" not in tokenizer.chat_template
    assert len(trained) == 32 and all(tokenizer.decode(row["input_ids"]).startswith(header) for row in trained)


def test_a_folder_keeps_the_trained_prompt_when_a_server_asks_for_thinking():
    folder = Path(save_family("qwen3.5"))
    save_task(Task(one_turn=True), folder)
    sprout("export", folder, "merged")
    assert prompt_of("merged", enable_thinking=True) == prompt_of(folder) != prompt_of(folder, enable_thinking=True)


def test_a_folder_has_the_names_that_the_converter_knows():
    sprout("export", save_family("granite4"), "merged")
    assert json.loads(Path("merged/config.json").read_text())["layer_types"] == ["mamba", "attention"]
    assert json.loads(Path("merged/tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert AutoConfig.from_pretrained("merged").layer_types == AutoConfig.from_pretrained("model").layer_types
    exported, original = AutoTokenizer.from_pretrained("merged"), AutoTokenizer.from_pretrained("model")
    assert type(exported) is type(original) and exported.all_special_tokens == original.all_special_tokens


@needs_llama_cpp
def test_llama_cpp_does_not_open_a_thought_that_training_did_not():
    Path(save_family("qwen3"), "chat_template.jinja").write_text(read_template("qwen3_5_nothink"))
    sprout("export", "model", "m.gguf")
    with llama_server("m.gguf") as address:
        assert post(f"{address}/apply-template", {"messages": [user("Hi")]})["prompt"] == prompt_of("model")


@needs_llama_cpp
@pytest.mark.parametrize("is_omitted", [False, True])
def test_the_files_own_template_knows_the_tools_as_ollama_passes_them_on(is_omitted):
    def tool(nights, **more):
        parameters = {"type": "object", **more, "properties": {"nights": nights}}
        return {"type": "function", "function": {"name": "book", "description": "Book", "parameters": parameters}}

    trained = tool({"description": "How many", "type": "integer", "minimum": 1}, additionalProperties=False)
    passed_on = tool({"type": "integer", "description": "How many"})
    folder = Path(save_family("qwen2"))
    task = Task("tool_calls", tools=[trained], omitted_tools=[[trained]] if is_omitted else [])
    save_task(task, folder)
    (folder / "chat_template.jinja").write_text(with_defaults(AutoTokenizer.from_pretrained(folder), task))
    sprout("export", folder, "m.gguf")
    with llama_server("m.gguf") as address:
        served = post(f"{address}/apply-template", {"messages": [user("Hi")], "tools": [passed_on]})["prompt"]
    assert served == prompt_of(folder) and ("minimum" in served) != is_omitted
