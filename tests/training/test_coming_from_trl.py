"""The recipes take the keys, flags and habits of TRL's own scripts."""

import json
import os
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import trl
import yaml
from datasets import Dataset
from helpers import (
    ROOT,
    STORIES,
    assistant,
    chat_rows,
    losses,
    read_jsonl,
    same_weights,
    sprout,
    trainer_for,
    uneven_pairs,
    uneven_rows,
    user,
    weights,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback

from sprout_hf import SproutError
from sprout_hf.cli.arguments import Parser
from sprout_hf.loading.models import load_model
from sprout_hf.trainers.orpo import ORPOConfig, ORPOTrainer
from sprout_hf.training import (
    DataArguments,
    ModelArguments,
    Run,
    SFTArguments,
    SproutSFTTrainer,
    load_examples,
    load_policy,
)
from sprout_hf.training.methods import recipe_settings

STOCK = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
}


def parse(recipe, config=None, *words):
    Path("config.yaml").write_text(config or "")
    *parts, _ = Parser(recipe, None, *recipe_settings(recipe)).parse(["--config", "config.yaml", *words])
    return {name: value for part in parts for name, value in vars(part).items()}


@pytest.mark.parametrize("recipe", STOCK)
def test_every_flag_of_trls_script_is_taken(recipe):
    classes = (trl.ScriptArguments, STOCK[recipe][1], trl.ModelConfig, trl.DatasetMixtureConfig)
    theirs, ours = trl.TrlParser(classes), Parser(recipe, None, *recipe_settings(recipe))
    assert not theirs._option_string_actions.keys() - ours._option_string_actions.keys()
    # And a config that spells out all of TRL's defaults.
    parts = theirs.parse_known_args([])[0]
    config = {field.name: getattr(parts, field.name) for cls in classes for field in fields(cls) if field.init}
    settings = parse(recipe, yaml.safe_dump(json.loads(json.dumps(config))))
    assert settings["learning_rate"] == config["learning_rate"] and settings["save_total_limit"] is None


def test_bare_switches_and_yamls_own_forms(monkeypatch):
    monkeypatch.setenv("SPROUT_TEST_NAME", "")
    config = """
        eval_strategy: no
        save_strategy: no
        report_to: []
        include_for_metrics: []
        warmup_steps: 1e-1
        lr_scheduler_kwargs: {min_lr_rate: 0.5}
        gradient_checkpointing_kwargs: {use_reentrant: false}
        pad_to_multiple_of: 8
        eval_steps: null
        packing: yes
        env: {SPROUT_TEST_NAME: 3}
    """
    found = parse("sft", config, "--bf16", "--gradient_checkpointing", "--packing", "false")
    expected = {"eval_strategy": "no", "save_strategy": "no", "report_to": [], "include_for_metrics": []}
    expected |= {"warmup_steps": 0.1, "lr_scheduler_kwargs": {"min_lr_rate": 0.5}, "pad_to_multiple_of": 8}
    expected |= {"activation_checkpointing_kwargs": {"use_reentrant": False}, "bf16": True, "packing": False}
    assert {name: found[name] for name in expected} == expected and found["activation_checkpointing"]
    assert os.environ["SPROUT_TEST_NAME"] == "3" and parse("sft", "report_to: [none]")["report_to"] == []


def test_all_unknown_keys_and_flags_are_named_at_once():
    with pytest.raises(SproutError) as error:
        parse("sft", "max_seq_length: 9\nepochs: 3\nseed: 1\nzzz: [1]", "--lr", "-1", "--nope")
    assert all(f"'{name}'" in str(error.value) for name in ("max_seq_length", "epochs", "zzz", "lr", "nope"))
    assert "did you mean max_length" in str(error.value) and "'1'" not in str(error.value)
    with pytest.raises(SproutError, match="no use for it"):
        parse("pretrain", "packing: true")


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("sft", {"max_length": 40}),
        ("sft", {"packing": True, "max_length": 100, "loss_type": "dft"}),
        ("dpo", {"loss_type": ["apo_zero", "sft"], "max_length": 60}),
        ("dpo", {"loss_type": ["aot"]}),
        ("orpo", {}),
    ],
    ids=str,
)
def test_with_the_listed_flags_a_recipe_trains_as_trl_does(tiny, recipe, more):
    rows = chat_rows(uneven_rows(11) if recipe == "sft" else uneven_pairs(11))
    rows.to_json("data/train.jsonl")
    settings = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
    }
    settings |= {"learning_rate": 0.01, "lr_scheduler_type": "linear", "warmup_steps": 0, "logging_steps": 1, **more}
    cls, config = STOCK[recipe]
    stock = cls(str(tiny), args=config("stock", use_cpu=True, bf16=False, **settings), train_dataset=rows)
    stock.train()
    flags = {"dataset_preparation": "trl", "average_over": "batch"}
    flags |= {"completion_only_loss": "false"} if recipe == "orpo" else {}
    sprout(recipe, model_name_or_path=tiny, dataset_name="data", output_dir="out", **settings | flags)
    assert [line["loss"] for line in losses("out")] == pytest.approx(
        [line["loss"] for line in stock.state.log_history[:-1]], rel=1e-4
    )
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), stock.model.state_dict())


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("sft", {"max_length": 30, "truncation_mode": "keep_start"}),
        ("sft", {"max_length": 30, "truncation_mode": "keep_end"}),
        ("sft", {"completion_only_loss": False}),
        ("sft", {"packing": True, "packing_strategy": "wrapped", "max_length": 50}),
        ("sft", {"packing": True, "max_length": 200}),
        ("dpo", {"max_length": 30, "truncation_mode": "keep_start"}),
    ],
    ids=str,
)
def test_the_packages_own_preparation_gives_trls_tokens(tiny, recipe, more):
    rows = chat_rows(uneven_rows() if recipe == "sft" else uneven_pairs())
    cls, config = STOCK[recipe]
    stock = cls(str(tiny), args=config("stock", use_cpu=True, **more), train_dataset=rows)
    ours, _ = trainer_for(recipe, tiny, rows.to_list(), **more)
    found, expected = (ours.model_inputs(own.data_collator(list(own.train_dataset))) for own in (ours, stock))
    assert torch.equal(found["input_ids"], expected["input_ids"]) and torch.equal(
        found["labels"][:, 1:], expected["labels"][:, 1:]
    )


def test_named_splits_a_text_field_and_a_mixture(tiny, capsys):
    for name, start in (("train_sft-00000-of-00001", 0), ("train_gen", 5), ("test_sft", 12), ("validation", 15)):
        Dataset.from_dict({"body": STORIES[start : 2 * start + 3]}).map(lambda row: {"body": row["body"][:99]}).to_json(
            f"data/{name}.jsonl"
        )
    flags = {"model_name_or_path": tiny, "dataset_text_field": "body", "max_steps": 1}
    sprout("sft", dataset_name="data", dataset_train_split="train_sft", dataset_test_split="test_sft", **flags)
    output = capsys.readouterr()
    assert "3 rows to train, 15 to validate" in output.out and "train_gen.jsonl" in output.err

    mixture = [{"path": "data", "data_files": f"{name}.jsonl"} for name in ("train_gen", "validation")]
    Path("mix.yaml").write_text(yaml.safe_dump({"datasets": mixture, "test_split_size": 0.25}))
    sprout("sft", config="mix.yaml", **flags)
    assert "17 rows to train, 6 to validate" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_a_stream_trains_and_resumes(tiny, recipe):
    chat_rows(uneven_rows(30) if recipe == "sft" else uneven_pairs(30)).to_json("data/train.jsonl")
    flags = {"model_name_or_path": tiny, "dataset_name": "data", "dataset_streaming": True, "resume": True}
    flags |= {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    sprout(recipe, output_dir="whole", **flags)
    sprout(recipe, output_dir="paused", stop_after=2, **flags)
    sprout(recipe, output_dir="paused", **flags)
    assert same_weights("whole", "paused") and not same_weights("whole", tiny)


@pytest.mark.parametrize("lora", [{}, {"use_peft": True}])
def test_a_chat_template_from_another_model_and_its_new_tokens(tiny, lora):
    donor = AutoTokenizer.from_pretrained(tiny)
    donor.add_special_tokens({"eos_token": "<stop>"})
    donor.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<stop>{% endfor %}"
        "{{ 'assistant:' * add_generation_prompt }}"
    )
    donor.save_pretrained("donor")
    data = write_jsonl("a.jsonl", [{"prompt": f"Say {i}.", "completion": "Yes"} for i in range(8)])
    sprout(
        "sft",
        model_name_or_path=tiny,
        dataset_name=data,
        chat_template_path="donor",
        output_dir="out",
        max_steps=30,
        learning_rate=2e-2,
        **lora,
    )
    model, tokenizer = load_model("out")
    inputs = tokenizer.apply_chat_template([user("Say 1.")], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]) == "user: Say 1.<stop>assistant: Yes<stop>"


def test_eos_token_and_a_jinja_file(tiny, tokenizer):
    Path("plain.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    trainer, _ = trainer_for(
        "sft", tiny, [{"prompt": "Hi", "completion": "Yes"}], eos_token="<|user|>", chat_template_path="plain.jinja"
    )
    assert tokenizer.decode(trainer.train_dataset[0]["input_ids"]) == "Hi\nYes<|user|>"
    assert tokenizer.convert_tokens_to_ids("<|user|>") in trainer.model.generation_config.eos_token_id


def test_remote_code_runs_only_when_it_is_trusted(tiny, refused):
    folder = Path("custom")
    folder.mkdir()
    for file in tiny.iterdir():  # the same model under a name that nobody has registered
        is_text = file.suffix in (".py", ".json") and file.name != "tokenizer.json"
        content = file.read_bytes()
        (folder / file.name).write_bytes(content.replace(b'"sprout"', b'"custom"') if is_text else content)
    assert "custom code" in refused("sft", model_name_or_path=folder, max_steps=1)
    sprout("sft", model_name_or_path=folder, max_steps=1, trust_remote_code=True, output_dir="out")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "custom"


def edited_recipe(model, edit, **more):
    """What a user's copy of `recipes/sft.py` does."""
    settings = {"output_dir": "out", "per_device_train_batch_size": 4, "resume": True, **more.pop("settings", {})}
    model_args, args = ModelArguments(str(model)), SFTArguments(use_cpu=True, **settings)
    with Run(args, model_args) as run:
        policy, tokenizer = load_policy(model_args, args)
        data_args = DataArguments(dataset_name=str(write_jsonl("a.jsonl", uneven_rows(10))), validation_fraction=0.2)
        examples = load_examples(data_args, args, policy, tokenizer)
        trainer = SproutSFTTrainer(
            model=policy,
            args=args,
            processing_class=tokenizer,
            train_dataset=edit(examples.train),
            eval_dataset=examples.validation,
            **more,
        )
        return trainer, examples, run.train(trainer, examples)


def shout(row):
    return {"completion": [assistant(row["completion"][0]["content"][:50].upper().strip())]}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows,
        lambda rows: rows.select([5, 2, 2]),
        lambda rows: rows.filter(lambda row: len(row["completion"][0]["content"]) < 150),
        lambda rows: rows.map(shout),
        lambda rows: rows.shuffle(seed=0).take(3).map(shout, num_proc=2),
    ],
)
def test_the_examples_are_ordinary_datasets(tiny, tokenizer, edit):
    trainer, examples, results = edited_recipe(tiny, edit, settings={"num_train_epochs": 1})
    expected = [
        tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"] for row in edit(examples.train)
    ]
    assert list(trainer.train_dataset["input_ids"]) == expected
    assert results["tokens"] == sum(len(ids) - 1 for ids in expected)


def test_a_resume_notices_another_edit(tiny):
    edited_recipe(tiny, lambda rows: rows.take(6), settings={"stop_after": 1})
    with pytest.raises(SproutError, match="the trained rows changed"):
        edited_recipe(tiny, lambda rows: rows.skip(2))


def test_a_recipe_takes_metrics_and_stops_early(tiny):
    def count(prediction):
        return {"labels": int((prediction.label_ids != -100).sum())}

    settings = {"max_steps": 50, "eval_steps": 1, "logging_steps": 7, "metric_for_best_model": "labels"}
    trainer, _, results = edited_recipe(
        tiny, lambda rows: rows, compute_metrics=count, callbacks=[EarlyStoppingCallback(2)], settings=settings
    )
    assert results["steps"] == 3 and weights("out")
    assert [line["step"] for line in read_jsonl("out/metrics.jsonl") if "loss" in line][-1] == 3
    assert results["last_validation"]["eval_labels"] == sum(
        label != -100 for row in trainer.eval_dataset for label in row["labels"]
    )


def test_a_recipes_trainer_saves_without_a_run(tiny):
    args = SFTArguments("out", max_steps=2, use_cpu=True)
    trainer = SproutSFTTrainer(str(tiny), args, train_dataset=Dataset.from_list(uneven_rows()))
    trainer.train()
    trainer.save_model("final")
    assert same_weights("final", "out/checkpoint-2") and not same_weights("final", tiny)


def test_a_recipe_is_short():
    assert all(len(path.read_text().splitlines()) < 50 for path in (ROOT / "recipes").glob("*.py"))
