"""Inputs far larger than usual are read, or refused at a stated limit. `benchmarks/limits.py` times them."""

import copy
import gzip
import json
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from helpers import STORIES, answer_logprobs, assistant, sprout, tiny_model, user, write_jsonl
from openpyxl import Workbook
from templates import tokenizer_for

from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.tokenization.sequences import RowTokenizer


@pytest.fixture
def roomy(tokenizer):
    tiny_model(len(tokenizer), max_position_embeddings=32_768).save_pretrained("roomy")
    tokenizer.save_pretrained("roomy")
    return "roomy"


def test_ten_thousand_columns(capsys):
    names = ",".join(f"c{number}" for number in range(10_000))
    Path("a.csv").write_text(f"{names},prompt,completion\n{names},Why?,Because.\n")
    sprout("prepare", "a.csv", out="data")
    assert load_dataset("data")["train"][0]["completion"] == [assistant("Because.")]
    assert "and 9,960 more" in capsys.readouterr().err


@pytest.mark.parametrize("filler", ["." * 300_000, "a" * 300_000, " " * 300_000], ids=["dots", "a word", "spaces"])
def test_a_very_long_run_of_one_character(filler):
    Path("a.txt").write_text(f"{STORIES[0]} {filler} the end")
    sprout("prepare", "a.txt", out="data", derive_instructions=True, swap_rate=1, sentence_rate=1)
    assert filler in load_dataset("data")["train"][0]["completion"][0]["content"]


def conversation(turns):
    return [(user, assistant)[number % 2](f"Turn {number}.") for number in range(turns)]


def test_a_thousand_turns_are_trained_unless_each_answer_needs_all_before_it():
    *prompt, answer = conversation(1000)
    row, tokenizer = {"prompt": prompt, "completion": [answer]}, tokenizer_for("qwen2_5")
    (tokens,) = RowTokenizer(tokenizer, 10**6, every_turn=True).row(row)
    assert tokenizer.decode(tokens.ids[tokens.weights > 0]) == "".join(
        f"Turn {n}.<|im_end|>" for n in range(1, 1000, 2)
    )
    with pytest.raises(UnusableRecord, match="over the limit of 256"):
        RowTokenizer(tokenizer_for("qwen3"), 10**6, every_turn=True).row(row)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1_v2", "phi3", "deepseek_r1_distill", "numbered"])
def test_a_long_conversation_has_the_prompts_of_inference(template):
    tokenizer = copy.deepcopy(tokenizer_for("qwen2_5" if template == "numbered" else template))
    if template == "numbered":
        tokenizer.chat_template = "{% for m in messages %}{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    chat, messages, ends = ChatFormat(tokenizer), conversation(40), list(range(2, 41, 2))
    assert list(chat.exchanges(messages, ends, {})) == [chat.exchange(messages[:end], {}) for end in ends]


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_nested_yaml_aliases(refused, form):
    levels = (f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 9)) for n in range(30))
    Path("a.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *levels]))
    assert "limit of 10,000 values" in refused("sft", config="a.yaml")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.txt.gz"])
def test_a_small_gzip_of_blank_lines(refused, name):
    Path(name).write_bytes(gzip.compress(b"\n" * 20_000_000))
    assert "over 400 times its size" in refused("prepare", name, out="data")


def test_a_stray_cell_in_a_workbooks_far_corner(refused):
    book = Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "prompt"
    book.save("a.xlsx")
    assert "limit" in refused("prepare", "a.xlsx", out="data")


def test_evaluate_scores_a_long_row(roomy, tokenizer):
    row = {"prompt": "Go on.", "completion": " ".join(STORIES[:18])}
    sprout("evaluate", roomy, prompts=write_jsonl("a.jsonl", [row]), max_new_tokens=1, out="report.json")
    with torch.no_grad():
        expected = answer_logprobs(tiny_model(len(tokenizer), max_position_embeddings=32_768), tokenizer, *row.values())
    scores = json.loads(Path("report.json").read_text())["models"][0]["scores"]
    assert len(expected) > 2049 and scores["instruction_loss"] == pytest.approx(-expected.mean().item(), abs=1e-4)
