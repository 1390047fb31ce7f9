"""What the first release offered and stored still works. `record_version_1.py` made the files, with that release."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from helpers import assistant, losses, read_jsonl, sprout, user
from transformers import AutoModelForCausalLM

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient
from sprout_hf.data.settings import OLD_DEFAULTS
from sprout_hf.trainers.configs import Origin
from sprout_hf.training import DataArguments, ModelArguments, SFTArguments, load_examples, load_policy

PAUSED = ["sft", "sft-weighted", "sft-lora", "dpo", "dpo-lora", "orpo"]


def run_recipe(name, *words):
    """The recipe's file as it was released, run as a script."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [f"{name}.py", *words])
        runpy.run_path(f"recipes/{name}.py", run_name="__main__")


def last_logits(model):
    return model(torch.arange(5, 25)[None]).logits[0, -1, :50].tolist()


@pytest.mark.parametrize("name", PAUSED)
def test_a_paused_run_goes_on_to_the_same_losses(expected, name):
    unbroken = expected["paused"][name]
    recipe, *flags = unbroken["command"].split()
    # Twice, since a run must also stay what it was after this release has saved it.
    run_recipe(recipe, *flags, "--output_dir", f"paused/{name}", "--stop_after", "2")
    sprout(recipe, *flags, output_dir=f"paused/{name}")

    for line, then in zip(read_jsonl(f"paused/{name}/metrics.jsonl"), unbroken["log"], strict=True):
        assert line.keys() >= then.keys()
        then.pop("tokens_per_second", None)
        assert {key: line[key] for key in then} == pytest.approx(then, rel=2e-4, abs=2e-4)
    record, then = json.loads(Path("paused", name, "run.json").read_text()), unbroken["run"]
    assert record.keys() >= then.keys() and record["results"].keys() >= then["results"].keys()
    for key in ("steps", "tokens", "loss", "best_step"):
        assert record["results"][key] == pytest.approx(then["results"][key], rel=2e-4)


def test_a_new_run_records_all_that_an_old_one_did(expected):
    then = expected["paused"]["dpo-lora"]
    sprout(*then["command"].split(), output_dir="new", split_by="row")
    record = json.loads(Path("new/run.json").read_text())
    assert record.keys() >= then["run"].keys() and record["data"] == then["run"]["data"]
    assert record["settings"].items() >= then["run"]["settings"].items()
    # A new run holds out more of a small corpus, so it replays less of it.
    assert {name for name, own in then["run"]["hashes"].items() if record["hashes"][name] != own} == {"replay data"}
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
    run_recipe("prepare", "stories.txt", "--out", "again", *flags.split())
    assert Path("again/stats.json").read_text() == stats
    rows = [{split: part.to_list() for split, part in load_dataset(name).items()} for name in ("again", "prepared")]
    assert rows[0] == rows[1]


def test_the_pretraining_recipe_as_it_was():
    run_recipe("pretrain", "--max_steps", "2", "--hidden_size", "16", "--vocab_size", "400", "--output_dir", "out")
    assert losses("out")[-1]["eval_loss"] < losses("out")[0]["eval_loss"]


def test_every_command_flag_and_public_name_is_still_there(expected, capsys):
    for command, flags in expected["flags"].items():
        with pytest.raises(SystemExit):
            sprout(command, "--help")
        assert set(flags) <= set(capsys.readouterr().out.split())
    names = expected["names"] | {"sprout_hf.evaluation": ["InstructionFollowing", "StoryQuality"]}
    assert not [name for module, own in names.items() for name in own if not hasattr(import_module(module), name)]


def test_a_paused_run_reads_untidy_data_as_it_did_then():
    """The hashes are those in the `run.json` that the release writes for this file."""
    Path("untidy.jsonl").write_text("".join(json.dumps(row) + "\n" for row in untidy_rows()))
    args = SFTArguments(output_dir="out", use_cpu=True, assistant_only_loss=True)
    args.origin = Origin(version_1=True, settings=OLD_DEFAULTS)
    examples = load_examples(
        DataArguments(dataset_name="untidy.jsonl"), args, *load_policy(ModelArguments("base"), args)
    )
    assert {split: digest[:16] for split, digest in examples.hashes.items()} == {
        "validation": "2ee50ed13eccbe79",
        "train": "b82afa7dcbb23cb3",
    }


def untidy_rows():
    answers = ["  indented\n", {"value": 3, "unit": "m"}, float("nan"), True, [assistant("a") | {"weight": 0}]]
    prompts = ["Why?", "Human: Hi\n\nAssistant:", [user("a"), assistant(" b") | {"thinking": "c"}, user("d")]]
    extras = [{}, {"label": False}, {"context": "c", "system_prompt": "s"}, {"tools": [{"name": "f"}]}]
    return [
        {"system": f"Row {i}.", "prompt": prompts[i % 3], "completion": answers[i % 5], **extras[i % 4]}
        for i in range(150)
    ]
