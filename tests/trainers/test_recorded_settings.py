"""What a run records of its settings, and what a resume does with the record."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
from helpers import sprout, uneven_rows, write_jsonl

from sprout_hf.training import GRPOArguments, SFTArguments
from sprout_hf.training.methods import METHODS, recipe_settings

GRPO = {"reward": "regex:^[^e]*$", "max_completion_length": 3, "num_generations": 2}


@pytest.fixture
def flags(tiny):
    data = {"dataset_name": write_jsonl("rows.jsonl", uneven_rows()), "validation_fraction": 0}
    steps = {"per_device_train_batch_size": 4, "max_steps": 3, "learning_rate": 1e-2}
    return {"model_name_or_path": tiny, "output_dir": "out", "resume": True, **data, **steps}


def test_a_resume_refuses_another_value_of_any_setting_that_shapes_the_result(flags, refused):
    sprout("grpo", stop_after=1, **flags | GRPO)
    message = refused("grpo", max_tool_calling_iterations=2, **flags | GRPO)
    assert "max_tool_calling_iterations was not set and is now 2" in message
    sprout("grpo", logging_steps=2, save_steps=1, run_name="again", micro_batch_tokens=64, **flags | GRPO)
    assert json.loads(Path("out/run.json").read_text())["results"]["steps"] == 3


def test_a_run_resumes_with_a_setting_that_its_release_did_not_record(flags):
    flags |= {"dataloader_in_order": "false"}
    sprout("sft", stop_after=1, **flags)
    record = json.loads(Path("out/run.json").read_text())
    for name in ("dataloader_in_order", "remove_unused_columns"):
        del record["settings"][name]
    Path("out/run.json").write_text(json.dumps(record))
    sprout("sft", **flags)
    assert json.loads(Path("out/run.json").read_text())["results"]["steps"] == 3


@pytest.mark.parametrize("method", METHODS)
def test_no_text_of_a_path_a_token_or_an_address_is_recorded(method):
    args = recipe_settings(method)[-1](use_cpu=True)
    private = ("_dir", "_path", "_url", "_host", "_repo", "_id", "_regex", "hub_token", "run_name", "deepspeed")
    for field in fields(args):
        if field.name.endswith((*private, "from_checkpoint")):
            setattr(args, field.name, "/home/secret/name")
    args.model_init_kwargs = {"token": "secret"}
    assert "secret" not in json.dumps(args.result_settings())


def test_a_setting_that_trl_may_add_is_compared_and_its_text_is_not_published():
    @dataclass
    class Later(SFTArguments):
        judge_key: str | None = None
        judge_weight: float = 1.0

    settings = Later(judge_key="secret", judge_weight=2.0).result_settings()
    assert settings["judge_weight"] == 2.0 and "secret" not in json.dumps(settings)
    assert settings["judge_key"] == Later(judge_key="secret").result_settings()["judge_key"]
    assert settings["judge_key"] != Later(judge_key="other").result_settings()["judge_key"]
    resumed = Later()
    resumed.take_recorded(settings)
    assert (resumed.judge_key, resumed.judge_weight) == (None, 2.0)


def test_a_list_of_numbers_is_recorded_as_it_is():
    assert GRPOArguments(reward_weights=[1.0, 0.5]).result_settings()["reward_weights"] == [1.0, 0.5]
