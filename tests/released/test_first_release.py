"""What the first release offered and stored still works. `record_first_release.py` made the files with it."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from helpers import losses, read_jsonl, sprout, weights
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient

PAUSED = ["sft", "sft-weighted", "sft-lora", "dpo", "dpo-lora", "orpo"]


def run_recipe(name, *words):
    """The recipe's file as it was released, run as a script."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [f"{name}.py", *words])
        runpy.run_path(f"recipes/{name}.py", run_name="__main__")


def last_logits(model):
    return model(torch.arange(5, 25)[None]).logits[0, -1, :50].tolist()


@pytest.mark.parametrize("name", PAUSED)
def test_a_paused_run_goes_on_from_its_weights_optimizer_and_step(expected, name, capsys):
    """It may read its rows in another order, so its later losses are not those of an unbroken run."""
    unbroken, folder = expected["paused"][name], Path("paused", name)
    recipe, *flags = unbroken["command"].split()
    before, (paused,) = read_jsonl(folder / "metrics.jsonl"), folder.glob("checkpoint-*")
    step, start = int(paused.name.split("-")[1]), weights(paused)
    moments = torch.load(paused / "optimizer.pt")["state"]

    def check_the_start(optimizer, *_):
        hook.remove()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        assert all(any(torch.equal(parameter, saved) for saved in start.values()) for parameter in parameters)
        torch.testing.assert_close(optimizer.state_dict()["state"], moments, atol=0, rtol=0)
        checked.append(len(parameters))

    hook, checked = register_optimizer_step_pre_hook(check_the_start), []
    # Twice, since a run must also go on after this release has saved it.
    run_recipe(recipe, *flags, "--output_dir", str(folder), "--stop_after", "2")
    assert checked == [len(moments)] and (folder / f"checkpoint-{step + 2}").is_dir()
    assert "in another order" in capsys.readouterr().err
    sprout(recipe, *flags, output_dir=folder)

    log = read_jsonl(folder / "metrics.jsonl")
    assert log[: len(before)] == before
    for line, then in zip(log, unbroken["log"], strict=True):
        assert line.keys() >= then.keys() and line["step"] == then["step"]
    record, then = json.loads((folder / "run.json").read_text()), unbroken["run"]
    assert record.keys() >= then.keys() and record["results"].keys() >= then["results"].keys()
    assert record["results"]["steps"] == then["results"]["steps"]
    assert log[-1]["eval_loss"] < log[0]["eval_loss"]


def test_a_new_run_records_all_that_an_old_one_did(expected):
    then = expected["paused"]["dpo-lora"]
    sprout(*then["command"].split(), output_dir="new", split_by="row")
    record = json.loads(Path("new/run.json").read_text())
    assert record.keys() >= then["run"].keys() and record["data"] == then["run"]["data"]
    assert record["settings"].items() >= then["run"]["settings"].items()
    # The hashes of the data were of its tokens, and are now of its rows.
    assert all(record["hashes"][name] == digest for name, digest in then["run"]["hashes"].items() if "data" not in name)
    assert losses("new")[0].items() >= {"step": 0, "eval_rewards/margins": 0}.items()
    assert losses("new")[0]["eval_loss"] == pytest.approx(then["log"][0]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["base", "adapter", "nano-adapter", "client-state"])
def test_models_and_adapters_give_the_same_logits(expected, name):
    sprout("export", name, "merged")
    found = last_logits(AutoModelForCausalLM.from_pretrained("merged"))
    assert found == pytest.approx(expected["logits"][name], abs=1e-4)


def test_a_clients_state_goes_on_to_the_same_losses(expected):
    client = ServiceClient().create_training_client_from_state_with_optimizer("client-state")
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    for then in expected["client"][2:]:
        assert client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"] == pytest.approx(then, 1e-5)
        client.optim_step(AdamParams(learning_rate=1e-2))


def test_prepared_data_is_trained_on_whole_and_prepared_again_the_same():
    sprout("sft", model_name_or_path="base", dataset_name="prepared", max_steps=1, output_dir="out")
    counts, stats = json.loads(Path("out/run.json").read_text())["data"], Path("prepared/stats.json").read_text()
    assert all(counts[split]["source"] == json.loads(stats)[split]["kept"] for split in ("train", "validation"))
    flags = "--validation_fraction 0.2 --draws 2 --drills 1 --swap_rate 0.3"
    sprout("prepare", "stories.txt", "--out", "again", *flags.split())
    assert json.loads(Path("again/stats.json").read_text()) == json.loads(stats) | {"format_version": 2}
    rows = [{split: part.to_list() for split, part in load_dataset(name).items()} for name in ("again", "prepared")]
    assert rows[0] == rows[1]


def test_the_pretraining_recipe_as_it_was():
    run_recipe("pretrain", "--max_steps", "2", "--hidden_size", "16", "--vocab_size", "400", "--output_dir", "out")
    assert losses("out")[-1]["eval_loss"] < losses("out")[0]["eval_loss"]


def test_every_command_flag_and_public_name_is_still_there(expected, capsys):
    for command, flags in expected["flags"].items():
        with pytest.raises(SystemExit):
            sprout(command, "--help-all")
        assert set(flags) <= set(capsys.readouterr().out.split())
    names = expected["names"] | {"sprout_hf.evaluation": ["InstructionFollowing", "StoryQuality"]}
    assert not [name for module, own in names.items() for name in own if not hasattr(import_module(module), name)]
