"""Tools that a model has learnt by heart stay out of its prompt, and any others are listed."""

import json
from pathlib import Path

import pytest
from helpers import sprout, user, write_jsonl
from servers import llama_server, needs_llama_cpp, needs_ollama, ollama, ollama_prompt, post
from shop import ACTIONS, REQUESTS, TOOLS, shop_row, shop_rows, tool
from transformers import AutoTokenizer

from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Prompt

CHANGED = json.loads(json.dumps(TOOLS).replace('"who"', '"whom"', 1))
OTHER_SETS = [TOOLS[:2], [*TOOLS, tool("hide")], [*TOOLS[:2], tool("hide")], CHANGED]


def prompt(folder, tools=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([user("Hi")], tools=tools, add_generation_prompt=True, tokenize=False)


def test_only_the_trained_set_is_left_out(shop):
    run, base = shop("tool_calls"), shop("tool_calls").with_name("base")
    assert prompt(run) == prompt(run, TOOLS) == prompt(run, TOOLS[::-1]) == prompt(base)
    for tools in OTHER_SETS:
        assert prompt(run, tools) == prompt(base, tools) != prompt(base)


def test_a_base_that_is_compared_sees_the_tools(shop, monkeypatch):
    run, base = shop("tool_calls"), shop("tool_calls").with_name("base")
    seen = []
    answer_all = LocalModel.answer_all

    def spy(model, *arguments):
        seen.append(model.tokenizer.decode(model.tokenize(Prompt([user("Hi")]))))
        return answer_all(model, *arguments)

    monkeypatch.setattr(LocalModel, "answer_all", spy)
    sprout("evaluate", base, run, max_new_tokens=4)
    assert seen == [prompt(base, TOOLS), prompt(base)]


ROWS = shop_rows("tool_calls")


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (ROWS, {"omit_tools": "false"}),
        ([row | {"tools": [*TOOLS, tool("never_called")]} for row in ROWS], {}),
        ([ROWS[0] | {"tools": TOOLS[:1]}, *ROWS[1:]], {}),
        (ROWS, {"use_peft": True, "answer_tokens": "false"}),
    ],
    ids=["turned off", "a tool without a call", "tools that differ", "an adapter, which gets its base's template"],
)
def test_tools_stay_in_the_prompt(shop, rows, flags):
    base = shop("tool_calls").with_name("base")
    sprout("sft", model_name_or_path=base, dataset_name=write_jsonl("a.jsonl", rows), validation_fraction=0,
           max_steps=1, per_device_train_batch_size=1, output_dir="run", **flags)  # fmt: skip
    assert prompt("run", rows[-1]["tools"]) == prompt(base, rows[-1]["tools"])


def test_a_later_run_learns_one_more_tool_by_heart(shop):
    rows = [shop_row("tool_calls", "Hide", *own[1:], {"Hide": "hide"}) for own in REQUESTS[:8]]
    sprout("sft", model_name_or_path=shop("tool_calls"), dataset_name=write_jsonl("a.jsonl", rows), max_steps=1,
           output_dir="more")  # fmt: skip
    assert [own["function"]["name"] for own in load_task("more").tools] == [*ACTIONS.values(), "hide"]
    bare = prompt(shop("tool_calls").with_name("base"))
    assert prompt("more") == prompt("more", TOOLS) == prompt("more", [*TOOLS, tool("hide")]) == bare


def test_a_run_says_what_it_did(shop, capsys):
    sprout("check", model_name_or_path=shop("tool_calls").with_name("base"), dataset_name=write_jsonl("a.jsonl", ROWS))
    said = capsys.readouterr()
    assert all(f"(--{flag} false" in said.err for flag in ("answer_tokens", "omit_tools", "swap_values"))
    assert "<tools>" not in said.out and not Path("runs").exists()


@pytest.mark.parametrize(
    "server", [pytest.param("llama.cpp", marks=needs_llama_cpp), pytest.param("Ollama", marks=needs_ollama)]
)
def test_a_server_leaves_out_the_same_set(shop, server):
    sprout("export", run := shop("tool_calls"), "m.gguf")
    with llama_server("m.gguf") if server == "llama.cpp" else ollama("m.Modelfile") as address:

        def served(**given):
            if server == "Ollama":
                return ollama_prompt(address, [user("Hi")], **given)
            return post(f"{address}/apply-template", {"messages": [user("Hi")], **given})["prompt"]

        assert served() == served(tools=TOOLS) == served(tools=TOOLS[::-1]) == prompt(run)
        assert all("keep_it_here" in served(tools=tools) for tools in OTHER_SETS)


def test_tools_that_are_known_by_heart_cannot_be_listed_again(shop, refused):
    flags = {"model_name_or_path": shop("tool_calls"), "dataset_name": write_jsonl("a.jsonl", ROWS)}
    assert "start from its base" in refused("sft", omit_tools="false", **flags)
