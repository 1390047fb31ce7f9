"""Rewards, through the commands that take them."""

import json
import shlex
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest
from datasets import load_dataset
from helpers import assistant, on_two_ranks, read_jsonl, sprout, uneven_rows, user, weights, write_jsonl
from templates import tokenizer_for
from transformers import LlamaConfig, LlamaForCausalLM

from sprout_hf import finetune
from sprout_hf.runs.checkpoints import find_damage
from sprout_hf.tokenization.examples import Example
from sprout_hf.trainers.rewards import Attempt, RewardOptions, Rewards

QUICK = {"max_completion_length": 4, "num_generations": 2, "per_device_train_batch_size": 4, "max_steps": 3}
REWARDS = """
import math
calls, broken = [], True

def spy(completions, **others):
    calls.append(others | {"completions": completions})
    return [len(str(own)) for own in completions]

async def length(completions):
    return [len(own) for own in completions]

def late(completions, n, trainer_state, **_):
    return [1 / (own != 5) if broken and trainer_state.global_step else len(c) for c, own in zip(completions, n)]

def nan(completions, n, **_): return [math.nan if own == 5 else 1 for own in n]
def short(completions, **_): return [1.0]
def words(completions, **_): return ["good" for _ in completions]
def chat(completions, **_): return [len(own[0]["content"]) for own in completions]
def needs(completions, solution, **_): return [0] * len(completions)
def new(**given): return [len(own) for own in given["completions"]]
"""


@pytest.fixture
def rewards(monkeypatch):
    Path("own_rewards.py").write_text(REWARDS)
    monkeypatch.syspath_prepend(Path.cwd())
    sys.modules.pop("own_rewards", None)
    return __import__("own_rewards")


@pytest.fixture
def numbered():
    return write_jsonl("numbered.jsonl", [{"prompt": f"Say {n}.", "n": n} for n in range(8)])


def run(command, model, data, **flags):
    if command == "grpo":
        sprout("grpo", model_name_or_path=model, dataset_name=data, output_dir="out", **QUICK | flags)
    else:
        sprout(command, model, prompts=data, out="out.json" if command == "evaluate" else "out", **flags)


@pytest.mark.parametrize("command", ["grpo", "pairs", "evaluate"])
def test_every_other_column_arrives_as_the_file_has_it(tuned, rewards, command):
    cells = [7, "007", 1.5, None, {"a": [1, "2"]}, ["x"], " padded ", 10**30]
    rows = [{"prompt": "Go on.", "answer": cell, "solution": "s", "Max Len": 3, "label": False} for cell in cells]
    data = write_jsonl("data.jsonl", [*rows, rows[0]])
    run(command, tuned, data, reward="own_rewards:spy", **{"max_steps": 8} if command == "grpo" else {})
    seen = {json.dumps(cell) for call in rewards.calls for cell in call["answer"]}
    assert seen == set(map(json.dumps, cells))
    call = rewards.calls[0]
    assert (call["prompts"][0], call["solution"][0], call["Max Len"][0], call["label"][0]) == ("Go on.", "s", 3, False)
    assert isinstance(call["completions"][0], str) and isinstance(call["completion_ids"][0][0], int)
    if command == "grpo":
        assert json.loads(Path("out/run.json").read_text())["data"]["train"]["kept"] == 9


def test_messages_stay_messages_and_parquet_keeps_its_types(tiny, rewards):
    cells = {"day": date(2020, 1, 2), "price": Decimal("1.10"), "raw": b"\xff"}
    pd.DataFrame([{"messages": [user(f"Hi {n}")], **cells} for n in range(4)]).to_parquet("data.parquet")
    run("grpo", tiny, "data.parquet", reward="own_rewards.py:spy")
    call = rewards.calls[0]
    assert call["completions"][0][0]["role"] == "assistant" and call["prompts"][0][0]["role"] == "user"
    assert {name: call[name][0] for name in cells} == cells


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("exact_match", "<think>hm</think> Paris\n", 1),
        ("exact_match", "paris", 0),
        ("valid_json", ' {"a": 1} ', 1),
        ("valid_json", '{"a": NaN}', 0),
        ("valid_json", "42", 0),
        (r"regex:\d:\d+$", "At 9:30", 1),
        (r"regex:\d:\d+$", "At 9:30.", 0),
        ("think_format_reward", "<think>a</think>b", 1),
        ("own_rewards.new", "four", 1),
    ],
)
def test_rewards_by_name(rewards, name, text, expected):
    example = Example(as_text=False, answer="Paris")
    attempt = Attempt([user("Capital?")], [assistant(text)], [1], True, example, lambda: text)
    assert Rewards(RewardOptions(reward=[name]), [], example)([attempt])[0] == [expected]


def test_rewards_are_weighted_alike_in_every_command(tuned, rewards, numbered, capsys):
    Path("c.yaml").write_text("reward: [valid_json, story]")
    flags = ["--config", "c.yaml", "--reward", "regex:.", "--reward_funcs", "own_rewards.length"]
    flags += ["--reward_weights", 0.5, -3]
    sprout(
        "grpo",
        *flags,
        model_name_or_path=tuned,
        dataset_name=numbered,
        output_dir="run",
        validation_fraction=0.25,
        **QUICK,
    )
    for line in (own for own in read_jsonl("run/metrics.jsonl") if "loss" in own):
        assert line["reward"] == pytest.approx(0.5 * line["rewards/length/mean"] - 3 * line["rewards/regex/mean"])
    examples = read_jsonl("run/completions.jsonl")
    assert [own["step"] for own in examples] == [1, 2, 3]
    assert all(own["best"]["reward"] == len(own["best"]["completion"]) / 2 - 3 for own in examples)

    sprout(*shlex.split(capsys.readouterr().out.rpartition("next")[2])[1:])
    for sample in json.loads(Path("run/report.json").read_text())["models"][1]["samples"]:
        assert sample["score"]["reward"] == 0.5 * sample["score"]["rewards/length"] - 3
    sprout("pairs", tuned, *flags, prompts=numbered, out="pairs")
    assert all(
        own["score_chosen"] == len(own["chosen"][0]["content"]) / 2 - 3 for own in load_dataset("pairs")["train"]
    )


def test_a_reward_that_raises_names_its_row_and_the_run_resumes_once_it_is_mended(tiny, rewards, numbered, refused):
    flags = {"model_name_or_path": tiny, "dataset_name": numbered, "output_dir": "out", "reward": "own_rewards:late"}
    flags |= QUICK | {"save_steps": 1, "resume": True, "shuffle_dataset": "false"}
    error = refused("grpo", **flags)
    assert (
        "numbered.jsonl, line 6 ('Say 5.'" in error and "ZeroDivisionError" in error and "own_rewards.py, line" in error
    )
    assert find_damage(Path("out/checkpoint-2")) is None
    rewards.broken = False
    sprout("grpo", **flags)
    assert [own["step"] for own in read_jsonl("out/completions.jsonl")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"reward": "own_rewards:nan"}, "returned nan for"),
        ({"reward": "own_rewards:short"}, "returned 1 values"),
        ({"reward": "own_rewards:words"}, "returned 'good'"),
        ({"reward": "own_rewards:chat"}, "the completions are strings"),
        ({"reward": "own_rewards:needs"}, "takes 'solution', which is no column"),
        ({"reward": "exact_match"}, "needs the right answer"),
        ({"reward": "regex:("}, "cannot load the reward"),
        ({"reward": "json"}, "one of exact_match"),
        ({"reward": "valid_json", "reward_weights": [1, 2]}, "needs 1 finite number"),
        ({}, "need a reward"),
        ({"reward": "valid_json", "per_device_train_batch_size": 32}, "takes 16 prompts"),
        ({"reward": "valid_json", "replay_dataset": "x"}, "has no use for it"),
    ],
)
def test_grpo_refuses_in_one_line(tiny, rewards, numbered, refused, flags, said):
    flags = QUICK | {"shuffle_dataset": "false"} | flags
    assert said in refused("grpo", model_name_or_path=tiny, dataset_name=numbered, output_dir="out", **flags)


def test_groups_that_tie_are_reported(tiny, numbered, capsys):
    flags = {"model_name_or_path": tiny, "dataset_name": numbered, "reward": "valid_json", **QUICK}
    for words, status in ((["check", "grpo"], 1), (["grpo"], 2)):
        with pytest.raises(SystemExit) as exit:
            sprout(*words, **flags)
        said = "".join(capsys.readouterr())
        assert exit.value.code == status and "in 6 of 6 groups all completions got the same reward, always 0.0" in said
    assert "every group tied" in said


def test_rounds_take_any_reward_and_no_story_reward_for_other_prompts(tuned, rewards, numbered, refused):
    flags = {
        "model_name_or_path": tuned,
        "prompts": numbered,
        "eval_prompts": numbered,
        "rounds": 1,
        "output_dir": "out",
    }
    assert "need a reward" in refused("rounds", **flags) and not Path("out").exists()
    assert "need a reward" in refused("pairs", tuned, prompts=numbered, out="pairs")
    sprout("rounds", reward="own_rewards:length", max_new_tokens=200, **flags)
    scores = json.loads(Path("out/report.json").read_text())["models"][1]["scores"]
    assert scores["reward"]["value"] > 20 and "all_words" not in scores


def test_grpo_learns_from_python(tiny):
    def low_ids(completion_ids, **_):
        return [sum(token < 200 for token in ids) for ids in completion_ids]

    rows, rewards = [{"prompt": f"Say {n}."} for n in range(30)], []
    tuning = finetune(tiny, rows, method="grpo", reward=low_ids, learning_rate=3e-2, max_completion_length=6,
                      on_progress=lambda progress: rewards.append(progress.reward))  # fmt: skip
    (epoch,) = tuning
    assert epoch.validation_reward == tuning.result.validation_reward > rewards[0] + 1
    assert "by GRPO" in (tuning.result.path / "README.md").read_text()


@pytest.mark.parametrize("method", ["kto", "grpo"])
def test_check_and_an_adapter_on_an_8_bit_base(tiny, method, capsys):
    pytest.importorskip("bitsandbytes")
    flags = {"reward": "story", **QUICK, "max_completion_length": 200} if method == "grpo" else {"max_steps": 2}
    flags |= {"model_name_or_path": "sprout-nano"} if method == "grpo" else {}
    sprout("check", method, **flags | {"per_device_train_batch_size": 12})
    assert "Estimate" in capsys.readouterr().out
    flags |= {"model_name_or_path": tiny, "use_peft": True, "load_in_8bit": True, "eval_strategy": "no"}
    flags |= {"max_completion_length": 4, "reward": "regex:e"} if method == "grpo" else {}
    sprout(method, output_dir="out", **flags)
    # LoRA's B matrices start at zero, so any other value was learnt through the quantized layers.
    assert all(tensor.any() for name, tensor in weights("out").items() if "lora_B" in name)
    if method == "kto":  # it starts exactly at its reference
        assert read_jsonl("out/metrics.jsonl")[0]["loss"] == 0.5


def test_kto_needs_labels_and_says_when_they_are_lopsided(tiny, refused, capsys):
    flags = {"model_name_or_path": tiny, "output_dir": "out"}
    assert "nor a label" in refused("kto", dataset_name=write_jsonl("plain.jsonl", uneven_rows()), **flags)
    rows = [row | {"label": "yes" if n < 2 else "no"} for n, row in enumerate(uneven_rows())]
    sprout("kto", dataset_name=write_jsonl("rows.jsonl", rows), **flags)
    assert "2 rows are labelled true and 6 false, so a true one weighs 3." in capsys.readouterr().out


@pytest.mark.long
def test_kto_on_a_real_file(outside):
    sprout(
        "kto",
        dataset_name=outside / "data/formats/unpaired_llamafactory.json",
        output_dir="out",
        max_steps=4,
        desirable_weight=1,
        split_by="row",
    )
    steps = [line["loss"] for line in read_jsonl("out/metrics.jsonl") if "loss" in line]
    assert steps[0] == 0.5 > steps[-1]


@pytest.mark.long
def test_both_run_on_two_ranks(tiny):
    Path("both.py").write_text(
        "import sys\nfrom sprout_hf.cli import main\n"
        "main(['kto', *sys.argv[1:], '--output_dir', 'kto'])\n"
        "main(['grpo', *sys.argv[1:], '--output_dir', 'grpo', '--reward', 'regex:e', '--max_completion_length', '2'])"
    )
    on_two_ranks("both.py", "--model_name_or_path", tiny, "--max_steps", 2, "--per_device_train_batch_size", 4)
    assert all(Path(name, "model.safetensors").exists() for name in ("kto", "grpo"))
    assert read_jsonl("kto/metrics.jsonl")[1]["loss"] == pytest.approx(0.5, abs=1e-4)


def test_rewards_in_files_of_one_name_are_both_used(tiny, numbered):
    for folder, value in (("a", 1), ("b", 20)):
        Path(folder).mkdir()
        Path(folder, "amount.py").write_text(f"VALUE = {value}")
        Path(folder, "score.py").write_text(
            "import amount\ndef f(completions): return [amount.VALUE] * len(completions)"
        )
    Path("json.py").write_text("def f(completions): return [300] * len(completions)")
    words = [word for name in ("a/score.py:f", "b/score.py:f", "json.py:f") for word in ("--reward", name)]
    sprout("evaluate", tiny, *words, prompts=numbered, out="out.json", max_new_tokens=1)
    assert json.loads(Path("out.json").read_text())["models"][0]["scores"]["reward"]["value"] == 321


@pytest.mark.parametrize("command", ["grpo", "evaluate"])
def test_the_think_reward_sees_the_tag_that_the_prompt_opens(command):
    tokenizer = tokenizer_for("deepseek_r1_distill")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = [{"prompt": [user(f"Why {n}?")], "completion": [assistant("<think>Hm.</think>So.")]} for n in range(4)]
    data = write_jsonl("data.jsonl", rows)
    sprout("sft", model_name_or_path="base", dataset_name=data, output_dir="thinker", learning_rate=2e-2, max_steps=30)
    if command == "grpo":
        flags = {"max_completion_length": 12, "temperature": 0.1, "output_dir": "out", "stop_after": 1}
        sprout(
            "grpo", model_name_or_path="thinker", dataset_name=data, reward_funcs="think_format_reward", **QUICK | flags
        )
        assert read_jsonl("out/metrics.jsonl")[-1]["reward"] == 1
    else:
        run(command, "thinker", data, reward_funcs="think_format_reward", max_new_tokens=12)
        assert json.loads(Path("out.json").read_text())["models"][0]["scores"]["reward"]["value"] == 1
