"""The check of a GGUF file's rounded weights, and the request beside the file."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from families import save_family
from helpers import sprout, user
from servers import llama_server, needs_llama_cpp, post
from tickets import tickets
from transformers import AutoModelForCausalLM

import sprout_hf
from sprout_hf.tasks.definition.files import load_task, save_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.serving import gguf_export
from sprout_hf.tasks.serving.gguf_files import read_weights

gguf = pytest.importorskip("gguf")


def unseen(count):
    return pd.DataFrame({"Thing": [f"The {('cat', 'rose', 'box')[n % 3]} {100 + n}" for n in range(count)]})


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def rounded(weight, outtype):
    kind = gguf.GGMLQuantizationType[outtype.upper()]
    return torch.tensor(gguf.quants.dequantize(gguf.quants.quantize(weight.detach().numpy(), kind), kind))


@pytest.mark.parametrize("family", ["llama 3", "qwen3", "gemma3", "granite4 dense"])
@pytest.mark.parametrize("outtype", ["q5_0", "q4_0"])
def test_the_weights_that_are_read_back_are_the_rounded_ones(family, outtype):
    sprout("export", save_family(family, intermediate_size=96), "m.gguf", outtype=outtype)
    model, original = AutoModelForCausalLM.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    read_weights(Path("m.gguf"), model)
    for (name, found), weight in zip(model.named_parameters(), original.parameters(), strict=True):
        kind = "q8_0" if "embed" in name or "lm_head" in name else outtype
        assert torch.equal(found, weight if weight.ndim == 1 else rounded(weight, kind)), name


def test_the_printed_score_is_that_of_the_rounded_model(january, capsys):
    sprout("export", january, "m.gguf", outtype="q4_0")
    printed = capsys.readouterr().out
    model = AutoModelForCausalLM.from_pretrained(january)
    for name, weight in model.named_parameters():
        weight.data = weight.data if weight.ndim == 1 else rounded(weight, "q8_0" if "embed" in name else "q4_0")
    model.save_pretrained(shutil.copytree(january, "rounded", ignore=shutil.ignore_patterns("checkpoint-*")))
    for label, folder in {"float32": january, "q4_0": "rounded"}.items():
        sprout("evaluate", folder, prompts=january / "validation.jsonl", out=f"{label}.json")
        score = json.loads(Path(f"{label}.json").read_text())["models"][0]["scores"]["tag_f1"]["value"]
        assert re.search(rf"^{label} .* {score:.1%} \[", printed, re.M), printed


@pytest.mark.parametrize(("spoilt", "expected"), [(0, "Q4_0"), (1, "Q5_0"), (2, "Q8_0"), (3, "Q8_0")])
def test_auto_takes_the_smallest_type_that_keeps_the_answers(labeller, monkeypatch, spoilt, expected):
    def spoiling(path, model):
        """The first types get a useless model, and the others the exact one."""
        tried.append(types_in(path)["blk.0.ffn_up.weight"])
        if len(tried) <= spoilt:
            model.model.norm.weight.data.neg_()

    tried = []
    monkeypatch.setattr(gguf_export, "read_weights", spoiling)
    assert sprout_hf.export(labeller, "m.gguf", outtype="auto", prompts=unseen(100)) == Path("m.gguf")
    assert tried[-1] == expected == types_in("m.gguf")["blk.0.ffn_up.weight"]
    sprout("export", labeller, "direct.gguf", outtype=expected.lower())
    assert Path("m.gguf").read_bytes() == Path("direct.gguf").read_bytes()  # no earlier type's rounding is in it


def test_auto_needs_a_hundred_prompts_that_were_not_trained(labeller, capsys):
    trained = pd.read_csv(labeller.with_name("data.csv"))[["Thing"]]
    pd.concat([unseen(70), unseen(70), trained]).to_csv("prompts.csv", index=False)
    sprout("export", labeller, "m.gguf", outtype="auto", prompts="prompts.csv")
    assert types_in("m.gguf")["blk.0.ffn_up.weight"] == "Q8_0" and "at least 100" in capsys.readouterr().out


def test_flags_without_a_use_are_refused(labeller, refused):
    assert "rounds none" in refused("export", labeller, "m.gguf", prompts="any.csv")
    assert "no use for a folder" in refused("export", labeller, "folder", prompts="any.csv")
    assert "--format web" in refused("export", labeller, "m.gguf", wllama="any")
    assert "none.csv" in refused("export", labeller, "m.gguf", outtype="auto", prompts="none.csv")
    with pytest.raises(sprout_hf.SproutError, match="`prompts` checks"):
        sprout_hf.export(labeller, "m.gguf", prompts=["The cat"])
    assert not list(Path().iterdir())


def test_the_request_has_the_trained_layout_and_an_edited_one_stays(labeller, capsys):
    columns = {"prompt": "Subject+Body", "context": "notes", "completion": "Kind"}
    save_task(Task(**vars(load_task(labeller)) | {"columns": columns}), shutil.copytree(labeller, Path("run")))
    sprout("export", "run", "m.gguf")  # its trained prompts show that the + is a part of one column's name
    assert json.loads(Path("m.request.json").read_text())["messages"][0]["content"].startswith("Your Subject+Body here")
    Path("m.gguf").unlink()
    Path("run/training-sample.jsonl").unlink()
    sprout("export", "run", "m.gguf")
    request = json.loads(Path("m.request.json").read_text())
    assert request["messages"] == [user("Subject: Your Subject here\nBody: Your Body here\n\nYour notes here")]
    assert request["grammar"] == 'root ::= answer\nanswer ::= "=thing" | "animal" | "plant"'
    Path("m.gguf").unlink()
    Path("m.request.json").write_text("mine")
    sprout("export", "run", "m.gguf")
    assert Path("m.request.json").read_text() == "mine" and "m.request.json is left" in capsys.readouterr().err


@needs_llama_cpp
def test_with_the_request_llama_cpp_answers_as_predict_does(january):
    sprout("export", january, "m.gguf")
    request, bodies = json.loads(Path("m.request.json").read_text()), [row["body"] for row in tickets(20)]
    with llama_server("m.gguf") as address:
        requests = [request, *(request | {"messages": [user(body)]} for body in bodies)]
        replies = [post(f"{address}/v1/chat/completions", own)["choices"][0]["message"] for own in requests]
    expected = sprout_hf.load(january)(["Your body here", *bodies])
    assert [reply["content"] for reply in replies] == [answer.text for answer in expected]


@needs_llama_cpp
def test_a_grammar_holds_an_untrained_model_to_awkward_labels():
    labels = ['say "hi"', "a\\b\tc", "größe | 大"]
    save_task(Task("labels", labels, constrained=True), Path(save_family("qwen2")))
    sprout("export", "model", "m.gguf")
    request = json.loads(Path("m.request.json").read_text("utf-8")) | {"temperature": 50, "samplers": ["temperature"]}
    with llama_server("m.gguf") as address:
        replies = [post(f"{address}/v1/chat/completions", request | {"seed": seed}) for seed in range(30)]
    assert {reply["choices"][0]["message"]["content"] for reply in replies} == set(labels)
