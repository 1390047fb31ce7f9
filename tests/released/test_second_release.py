"""What commit e07377f stored still works. `record_second_release.py` made the files, with that release."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from helpers import OLDER_TRL, read_jsonl, sprout, weights, write_jsonl
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient
from sprout_hf.storage import read_json
from sprout_hf.tasks.runs.cards import TaskCard

ARCHIVE = "second-release.tar.xz"
PAUSED = "last-answers text-and-label lone-text late-shape unstopping pretrain dpo orpo kto grpo"
READ_DIFFERENTLY = "repeats workbook weighted"


@pytest.mark.parametrize("name", PAUSED.split())
def test_a_paused_run_goes_on_to_the_same_losses(expected, name, monkeypatch):
    if name == "late-shape" and OLDER_TRL:
        pytest.skip("it was paused under a TRL that packs rows in another order")
    unbroken = expected["paused"][name]
    recipe, *flags = unbroken["command"].split()
    # Twice, since a run must also stay what it was after this release has saved it.
    monkeypatch.setattr(sys, "argv", [recipe, *flags, "--output_dir", f"paused/{name}", "--stop_after", "2"])
    runpy.run_path(f"recipes/{recipe}.py", run_name="__main__")
    sprout(recipe, *flags, output_dir=f"paused/{name}")
    for line, then in zip(read_jsonl(f"paused/{name}/metrics.jsonl"), unbroken["log"], strict=True):
        then.pop("tokens_per_second", None)
        assert {key: line[key] for key in then} == pytest.approx(then, rel=2e-4, abs=2e-4)


@pytest.mark.parametrize("name", READ_DIFFERENTLY.split())
def test_a_paused_run_whose_files_now_give_other_rows_goes_on_from_its_weights_and_says_so(expected, name, capsys):
    unbroken, folder = expected["paused"][name], Path("paused", name)
    before, start = read_jsonl(folder / "metrics.jsonl"), weights(folder / "checkpoint-3")

    def check_the_start(optimizer, *_):
        hook.remove()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        assert all(any(torch.equal(parameter, saved) for saved in start.values()) for parameter in parameters)
        states.append(len(optimizer.state))

    hook, states = register_optimizer_step_pre_hook(check_the_start), []
    sprout(*unbroken["command"].split(), output_dir=folder, stop_after=2)
    assert "other rows" in capsys.readouterr().err and states[0] > 0
    sprout(*unbroken["command"].split(), output_dir=folder)
    assert "other rows" not in capsys.readouterr().err
    log = read_jsonl(folder / "metrics.jsonl")
    assert log[: len(before)] == before and log[-1]["step"] == unbroken["log"][-1]["step"]


def test_a_paused_run_is_refused_a_file_that_was_edited_since(expected, refused):
    Path("log.csv").write_text(Path("log.csv").read_text().replace("Message 1", "Notice 1"))
    os.utime("log.csv", (time.time() + 60,) * 2)  # the archive was unpacked only a moment ago
    assert "changed" in refused(*expected["paused"]["repeats"]["command"].split(), output_dir="paused/repeats")


def test_paused_rounds_go_on_to_the_same_model_and_score_every_round_on_todays_prompts(expected, capsys):
    sprout(*expected["rounds"]["command"].split(), output_dir="paused-rounds")
    assert "their data now gives other rows" in capsys.readouterr().err
    start, last = (
        [own["words"] for own in model["samples"]] for model in read_json(Path("paused-rounds/report.json"))["models"]
    )
    assert start == last and Path("paused-rounds/round-0/earlier-scores.json").exists()

    # That release evaluated on the first three prompts.
    write_jsonl("first.jsonl", load_dataset("prepared", split="validation[:3]", cache_dir="cache").to_list())
    sampling = {"temperature": 0.8, "top_k": 50, "max_new_tokens": 200}
    sprout("evaluate", "paused-rounds/round-1/model", prompts="first.jsonl", out="first.json", **sampling)
    reports = read_json(Path("first.json")), expected["rounds"]["report"]
    now, then = ([own["story"] for own in report["models"][-1]["samples"]] for report in reports)
    assert now == then


@pytest.mark.parametrize("name", ["base", "labeller", "nano-adapter", "client-state"])
def test_models_and_adapters_give_the_same_logits(expected, name):
    sprout("export", name, "merged")
    logits = AutoModelForCausalLM.from_pretrained("merged")(torch.arange(5, 25)[None]).logits
    assert logits[0, -1, :50].tolist() == pytest.approx(expected["logits"][name], abs=1e-4)


def test_a_labelling_run_still_knows_its_task(refused):
    sprout("predict", "labeller", "log.csv", out="out.jsonl", choices="a,b,c")
    assert {row["prediction"] for row in read_jsonl("out.jsonl")} <= {"a", "b", "c"}
    assert "nearest label is 'a'" in refused("predict", "labeller", "log.csv", out="other.jsonl", choices="A,b")


def test_a_labelling_run_predicts_with_its_labels_and_hands_them_to_an_export():
    sprout("export", "labeller", "merged")
    sprout("predict", "merged", "log.csv", out="out.jsonl", temperature=5, top_k=0)
    assert {row["prediction"].strip() for row in read_jsonl("out.jsonl")} == {"a", "b", "c"}
    assert json.loads(Path("merged/generation_config.json").read_text())["do_sample"] is False


def test_an_unedited_card_is_known_as_such():
    for name in ("labeller", "nano-adapter"):
        assert TaskCard(read_json(Path(name, "run.json"))).is_unedited(Path(name, "README.md").read_text("utf-8"))


def test_a_clients_state_goes_on_to_the_same_losses(expected):
    client = ServiceClient().create_training_client_from_state_with_optimizer("client-state")
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    for then in expected["client"][2:]:
        assert client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"] == pytest.approx(then, 1e-5)
        client.optim_step(AdamParams(learning_rate=1e-2))


def test_prepared_data_is_trained_on_whole():
    sprout("sft", model_name_or_path="base", dataset_name="prepared", max_steps=1, output_dir="out")
    counts, stats = (json.loads(Path(name).read_text()) for name in ("out/run.json", "prepared/stats.json"))
    assert all(counts["data"][split]["source"] == stats[split]["kept"] for split in ("train", "validation"))
