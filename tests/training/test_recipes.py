import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    STORIES,
    answer_logprobs,
    losses,
    read_jsonl,
    same_weights,
    sprout,
    trainer_for,
    uneven_pairs,
    uneven_rows,
    user,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES, nano_path
from sprout_hf.trainers import configs
from sprout_hf.training import SFTArguments


@pytest.mark.long
def test_a_model_overfitted_to_eight_rows_answers_and_stops(tiny, tokenizer):
    rows = [
        {"prompt": f"Story {i}?", "completion": story.split("\n")[1][6:30].strip()}
        for i, story in enumerate(STORIES[:8])
    ]
    sprout("sft", model_name_or_path=tiny, dataset_name=write_jsonl("a.jsonl", rows), output_dir="out", max_steps=150,
           learning_rate=1e-2, per_device_train_batch_size=8, keep_duplicates=True)  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained("out")
    for row in rows:
        inputs = tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True, return_tensors="pt")
        assert (
            tokenizer.decode(model.generate(**inputs)[0, inputs.input_ids.shape[1] :]) == f"{row['completion']}<|end|>"
        )


@pytest.mark.parametrize("positions", ["rope", "learned"])
def test_pretraining_makes_a_tokenizer_and_a_base_model(positions, capsys):
    sizes = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 32}
    sprout(
        "pretrain",
        dataset_name=SAMPLE_STORIES,
        output_dir="out",
        num_train_epochs=2,
        position_embedding_type=positions,
        **sizes,
    )
    validations = [line["eval_loss"] for line in losses("out") if "eval_loss" in line]
    assert len(validations) == 3 and validations == sorted(validations, reverse=True)
    assert (
        len(AutoTokenizer.from_pretrained("out"))
        == AutoModelForCausalLM.from_pretrained("out").config.vocab_size
        == 400
    )
    capsys.readouterr()
    sprout("generate", "out", plain=True, prompt="Beep", max_new_tokens=3)
    assert capsys.readouterr().out.startswith("Beep")


def test_long_rows_are_dropped_and_counted_and_the_longest_valid_one_trains(tiny, tokenizer, capsys, refused):
    fixed = len(tokenizer.encode("<|user|>\nq<|end|>\n<|assistant|>\n<|end|>"))
    rows = [{"prompt": "q", "completion": "\x01" * (length - fixed)} for length in (257, 258)]
    sprout("sft", model_name_or_path=tiny, dataset_name=write_jsonl("a.jsonl", rows), output_dir="out", max_steps=1)
    assert losses("out")[0]["tokens"] == 256 and "1 over_context" in capsys.readouterr().err
    assert [drop["line"] for drop in read_jsonl("out/dropped.jsonl")] == [2]
    assert "2 over_context" in refused("sft", model_name_or_path=tiny, dataset_name="a.jsonl", max_length=50)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"model_name_or_path": "nowhere"}, "nowhere: no such model"),
        ({"dataset_name": "nothing.jsonl"}, "nothing.jsonl: no such file"),
        ({"dataset_name": "empty.jsonl"}, "empty.jsonl is empty"),
        ({"load_in_8bit": True}, "--load_in_8bit needs --use_peft"),
        ({"max_length": 999}, "context + 1"),
        ({"learning_rate": -1}, "--learning_rate"),
        ({"use_peft": True, "lora_target_modules": "nope"}, "cannot add LoRA"),
        ({"learning_rat": 1}, "did you mean learning_rate"),
        ({"loss_type": "nope"}, "loss_type"),
        ({"eos_token": "<nope>"}, "--eos_token <nope> is not in"),
        ({"dataset_train_split": "nope"}, "has no split 'nope'"),
        ({"dataset_streaming": True}, "needs --max_steps"),
        ({"dataset_preparation": "trl", "draws": 2}, "--draws is for the package's own reader"),
        ({"packing": True, "word_weight": 2}, "token weights cannot"),
        ({"config": "bad.yaml"}, "bad.yaml: unknown key 'epochs'"),
        ({"seed": -1}, "--seed must be at least 0"),
        ({"adam_beta1": 1.5}, "--adam_beta1 must be"),
        ({"report_to": "tensorboard"}, "tensorboard is not installed"),
        ({"optim": "galore_adamw"}, "cannot set up --optim galore_adamw"),
        ({"lr_scheduler_kwargs": '{"nope": 1}'}, "nope"),
        ({"device": "tpu"}, "has no device 'tpu'"),
    ],
)
def test_bad_input_leaves_nothing_behind(tiny, refused, flags, cause):
    Path("empty.jsonl").touch()
    Path("bad.yaml").write_text("epochs: 3")
    assert cause in refused("sft", **{"model_name_or_path": tiny, "output_dir": "runs/out"} | flags)
    assert not Path("runs").exists()


def test_a_run_that_succeeds_has_changed_the_weights(tiny, refused):
    flags = {"model_name_or_path": tiny, "dataset_name": write_jsonl("a.jsonl", uneven_pairs(12))}
    sprout("dpo", output_dir="out", **flags)
    assert losses("out")[-1]["step"] == 1 and not same_weights("out", tiny)
    assert "changed no weight" in refused("dpo", output_dir="still", learning_rate=1e-30, **flags)
    assert not list(Path("still").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("rows", "given", "expected"),
    [
        (uneven_rows(8), {}, (4, 6, 1e-3)),
        (uneven_rows(8), {"per_device_train_batch_size": 16, "learning_rate": 2e-4}, (16, 6, 2e-4)),
        (uneven_rows(8), {"max_steps": 5}, (16, 3, 1e-3)),
        ([{"prompt": "Go.", "completion": story} for story in STORIES], {}, (16, 3, 2e-4)),
        ([{"prompt": f"{n}?", "completion": "No."} for n in range(1000)], {}, (16, 3, 2e-4)),
        ([{"prompt": f"{n}?", "completion": "ab"[n % 2]} for n in range(450)], {}, (8, 3, 1e-3)),
        ([{"prompt": f"{'the cat ' * 80}{n}?", "completion": "ab"[n % 2]} for n in range(450)], {}, (16, 3, 1e-3)),
        ([{"prompt": f"{n} {'the cat ' * 100}", "completion": "ab"[n % 2]} for n in range(600)], {}, (8, 3, 1e-3)),
        ([{"prompt": f"{n} {'the cat ' * 100}", "completion": f"It is {n}."} for n in range(600)], {}, (8, 1, 1e-3)),
    ],
)
def test_few_rows_with_short_answers_change_only_the_settings_that_were_left_alone(tiny, rows, given, expected):
    args = trainer_for("sft", tiny, rows, {"use_peft": True}, **given)[0].args
    assert (args.per_device_train_batch_size, args.num_train_epochs, args.learning_rate) == expected


def test_config_and_flags_in_either_spelling(tiny):
    Path("a.yaml").write_text(
        "learning-rate: 1e-3\nmax_steps: 9\nuse_peft: true\nlora_target_modules: [q_proj, v_proj]"
    )
    sprout("sft", "--config", "a.yaml", "--max-steps=2", "--model-name-or-path", tiny, "--output_dir", "out")
    record = json.loads(Path("out/run.json").read_text())
    assert (record["settings"]["learning_rate"], record["results"]["steps"]) == (1e-3, 2)
    assert record["trainable_parameters"] == 2 * 2 * 16 * 64 and torch.__version__.startswith(
        record["versions"]["torch"]
    )


@pytest.mark.parametrize("flags", [{"load_in_8bit": True}, {"load_in_4bit": True}, {"activation_checkpointing": True}])
def test_lora_lowers_the_validation_loss(tiny, flags, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where it would repack 4-bit weights
    sprout("sft", model_name_or_path=tiny, output_dir="out", use_peft=True, learning_rate=5e-3, **flags)
    assert losses("out")[-1]["eval_loss"] < losses("out")[0]["eval_loss"] - 0.1


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.float32), (["--bf16"], torch.bfloat16)])
def test_a_cpu_computes_in_float32_unless_asked(tiny, flags, dtype):
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        sprout("sft", *flags, model_name_or_path=tiny, max_steps=1, use_cpu=True)
    assert seen == {dtype}


@pytest.mark.parametrize(
    ("device", "has_bf16", "expected"), [("cuda", True, "bf16"), ("cuda", False, "fp16"), ("mps", True, None)]
)
def test_precision_fits_the_device(monkeypatch, device, has_bf16, expected):
    monkeypatch.setattr(configs, "best_device", lambda: device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(SFTConfig, "__post_init__", lambda self: None)  # it would look for the real device
    args = SFTArguments(report_to=[])
    assert (args.bf16, args.fp16, args.use_cpu) == (expected == "bf16", expected == "fp16", False)


@pytest.mark.parametrize("recipe", ["dpo", "orpo"])
@pytest.mark.long
def test_the_preference_recipes_learn_with_no_arguments(recipe):
    sprout(recipe)
    (run,) = Path("runs").iterdir()
    pairs, tokenizer = read_jsonl(SAMPLE_PAIRS), AutoTokenizer.from_pretrained(run)

    def margin(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        sides = [
            [answer_logprobs(model, tokenizer, p["prompt"], p[side]).sum().item() for p in pairs]
            for side in ("chosen", "rejected")
        ]
        return sum(sides[0]) - sum(sides[1])

    assert margin(run) > margin(nano_path())


@pytest.mark.long
def test_accelerate_launch_with_no_arguments_is_quiet_and_uses_every_core():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [Path(sys.executable).with_name("accelerate"), "launch", ROOT / "recipes/sft.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "embedded sample" in done.stdout and "Warning" not in done.stdout + done.stderr
    assert torch.cuda.is_available() or f"CPU, {torch.get_num_threads()} thread" in done.stdout
    sprout("sft", max_steps=1)
    assert len(list(Path("runs").glob("*/model.safetensors"))) == 2


@pytest.mark.skipif(not os.environ.get("SPROUT_TEST_HUB"), reason="set SPROUT_TEST_HUB to download SmolLM2")
def test_smollm2_with_lora():
    data = write_jsonl("a.jsonl", uneven_rows(4))
    flags = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset_name": data, "use_peft": True}
    sprout("check", **flags)
    sprout("sft", output_dir="out", learning_rate=1e-3, **flags)
    assert losses("out")[-1]["loss"] < losses("out")[0]["loss"]


@pytest.mark.long
def test_bfloat16_reaches_float32s_validation_loss(tiny):
    flags = {"model_name_or_path": tiny, "max_steps": 30, "learning_rate": 3e-3, "per_device_train_batch_size": 4}
    sprout("sft", output_dir="wide", **flags)
    sprout("sft", output_dir="narrow", bf16=True, use_cpu=True, **flags)
    wide, narrow = ([line["eval_loss"] for line in losses(out) if "eval_loss" in line] for out in ("wide", "narrow"))
    assert narrow[-1] != wide[-1] < 0.9 * wide[0]
    assert narrow[-1] == pytest.approx(wide[-1], rel=0.02)
