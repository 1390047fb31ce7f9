"""Inputs far larger than usual are read, or refused at a stated limit. `benchmarks/limits.py` times them."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from helpers import STORIES, answer_logprobs, assistant, sprout, tiny_model, user, write_jsonl
from openpyxl import Workbook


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


def test_a_thousand_turns(roomy, refused):
    data = write_jsonl("a.jsonl", [{"messages": [user("Hi"), assistant("Ho")] * 500}])
    sprout("prepare", data, out="data", model=roomy)
    assert json.loads(Path("data/stats.json").read_text())["train"]["kept"] == 1
    assert "over the limit of 256" in refused(
        "sft", model_name_or_path=roomy, dataset_name=data, assistant_only_loss=True
    )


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
