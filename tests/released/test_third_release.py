"""What commit fcc738f stored and documented still works. `record_third_release.py` made the files with it."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import OLDER_TRL, ROOT, posix_only, python, read_jsonl, sprout
from transformers import AutoModelForCausalLM

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient
from sprout_hf.storage import read_json
from sprout_hf.tasks.runs.cards import TaskCard

ARCHIVE = "third-release.tar.xz"
PAUSED = "labels fields calls taught chats prepared weighted pretrain dpo orpo kto grpo"


@pytest.mark.parametrize("name", PAUSED.split())
def test_a_paused_run_goes_on_to_the_same_losses_under_its_own_recipe(expected, name, monkeypatch, capsys):
    unbroken = expected["paused"][name]
    recipe, *flags = unbroken["command"].split()
    monkeypatch.setattr(sys, "argv", [recipe, *flags, "--output_dir", f"paused/{name}", "--stop_after", "2"])
    runpy.run_path(f"recipes/{recipe}.py", run_name="__main__")
    sprout(recipe, *flags, output_dir=f"paused/{name}")
    assert "other rows" not in capsys.readouterr().err
    for line, then in zip(read_jsonl(f"paused/{name}/metrics.jsonl"), unbroken["log"], strict=True):
        then.pop("tokens_per_second", None)
        if OLDER_TRL and "--packing" in flags:  # it was recorded under a TRL that counts the padding of packed rows
            then = {key: value for key, value in then.items() if key not in ("tokens", "num_tokens")}
        assert {key: line[key] for key in then} == pytest.approx(then, rel=2e-4, abs=2e-4)


@pytest.mark.parametrize("name", ["float-answers", "float-prompts"])
def test_a_paused_run_whose_file_now_gives_other_rows_goes_on_and_says_so(expected, name, capsys):
    unbroken = expected["paused"][name]
    sprout(*unbroken["command"].split(), output_dir=f"paused/{name}", stop_after=2)
    assert "its data now gives other rows" in capsys.readouterr().err
    sprout(*unbroken["command"].split(), output_dir=f"paused/{name}")
    log = read_jsonl(f"paused/{name}/metrics.jsonl")
    assert [line["loss"] for line in log if line["step"] == 2] == [
        own["loss"] for own in unbroken["log"] if own["step"] == 2
    ]
    assert log[-1]["step"] == 7 and "not known whether earlier training had these rows" in capsys.readouterr().out
    if name == "float-answers":
        then = [json.loads(line)["prompt"] for line in unbroken["held_out"].splitlines()]
        assert [row["prompt"] for row in read_jsonl(f"paused/{name}/validation.jsonl")] == then


def test_a_paused_run_is_refused_a_file_with_more_rows(expected, refused):
    Path("log.csv").write_text(Path("log.csv").read_text() + "\nOne more,a")
    assert "data changed" in refused(*expected["paused"]["labels"]["command"].split(), output_dir="paused/labels")


@pytest.mark.parametrize("name", ["labels", "fields", "exported", "client-state"])
def test_models_and_adapters_give_the_same_logits(expected, name):
    sprout("export", name, "merged")
    logits = AutoModelForCausalLM.from_pretrained("merged")(torch.arange(5, 25)[None]).logits
    assert logits[0, -1, :50].tolist() == pytest.approx(expected["logits"][name], abs=1e-4)


@pytest.mark.parametrize("name", ["labels", "fields", "exported"])
def test_models_give_the_same_predictions(expected, name):
    sprout("predict", name, "rooms.csv", max_new_tokens=30, out="out.jsonl")
    now, then = read_jsonl("out.jsonl"), expected["predictions"][name]
    assert [row["prediction"] for row in now] == [row["prediction"] for row in then]


def test_a_finished_run_knows_its_card_and_its_rows(capsys):
    for name in ("labels", "fields", "calls"):
        assert TaskCard(read_json(Path(name, "run.json"))).is_unedited(Path(name, "README.md").read_text("utf-8"))
    sprout("evaluate", "labels", prompts="log.csv", skip_trained=True, out="report.json")
    scored = {
        sample["prompt"][-1]["content"]
        for sample in json.loads(Path("report.json").read_text())["models"][0]["samples"]
    }
    assert scored == {"Message 2", *(row["prompt"][-1]["content"] for row in read_jsonl("labels/validation.jsonl"))}


def test_a_run_that_continues_one_whose_prompts_had_floats_holds_none_of_them_out(expected):
    sprout(*expected["paused"]["float-prompts"]["command"].split(), model_name_or_path="floats", output_dir="later")
    trained = {row["prompt"][0]["content"].split("\n")[1] for row in read_jsonl("floats/training-sample.jsonl")}
    held_out = read_jsonl("later/validation.jsonl") if Path("later/validation.jsonl").exists() else []
    assert len(trained) > 40 and trained.isdisjoint(row["prompt"][0]["content"].split("\n")[1] for row in held_out)


def test_a_clients_state_goes_on_to_the_same_losses(expected):
    client = ServiceClient().create_training_client_from_state_with_optimizer("client-state")
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    for then in expected["client"][2:]:
        assert client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"] == pytest.approx(then, 1e-5)
        client.optim_step(AdamParams(learning_rate=1e-2))


@pytest.mark.long
@posix_only
def test_the_python_blocks_of_that_manual_run_unchanged():
    Path("examples").symlink_to(ROOT / "examples")
    sprout("sft", max_steps=2, output_dir="runs/first")  # as the README's command before its block does
    pages = sorted(Path("manual").glob("*.py"))
    assert len(pages) > 3
    for page in pages:
        python(page.read_text("utf-8"))
