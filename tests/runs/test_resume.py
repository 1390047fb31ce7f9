import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    ACCELERATE,
    ROOT,
    argv,
    losses,
    on_two_ranks,
    posix_only,
    same_weights,
    snapshot,
    sprout,
    tiny_model,
    uneven_pairs,
    user,
    weights,
    write_jsonl,
)

from sprout_hf import SproutError, training
from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.runs import stopping
from sprout_hf.training import ModelArguments, Run, SFTArguments, SproutSFTTrainer

# Any other kind imports the libraries again, for each epoch and each validation.
QUICK_WORKERS = {"dataloader_multiprocessing_context": "fork"} if sys.platform == "linux" else {}
GRPO = {"reward": "regex:^[^e]*$", "max_completion_length": 3, "num_generations": 2, "per_device_train_batch_size": 6}


@pytest.fixture
def flags(tiny):
    """Three epochs of four steps, the last one short."""
    data = {"dataset_name": write_jsonl("pairs.jsonl", uneven_pairs(18)), "validation_fraction": 0.17}
    steps = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "eval_steps": 5, "logging_steps": 3}
    return {"model_name_or_path": tiny, "learning_rate": 1e-2, "resume": True, **data, **steps}


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def assert_same_run(one, other):
    assert same_weights(one, other) and losses(one) == losses(other)


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("sft", {"replay_dataset": SAMPLE_STORIES}),
        ("sft", {"use_peft": True, "lora_dropout": 0.2, "gradient_accumulation_steps": 3, "max_steps": 9}),
        ("dpo", {}),
        ("dpo", {"use_peft": True}),
        ("sft", {"packing": True, "max_length": 128, "per_device_train_batch_size": 2, "neftune_noise_alpha": 5}),
        ("sft", {"train_sampling_strategy": "group_by_length", "eval_strategy": "epoch", "save_strategy": "no"}),
        ("sft", {"logging_strategy": "epoch", "save_strategy": "epoch", "dataloader_num_workers": 1, **QUICK_WORKERS}),
        ("dpo", {"use_peft": True, "precompute_ref_log_probs": "false", "loss_type": "aot"}),
        ("orpo", {}),
        ("kto", {"per_device_train_batch_size": 8, "use_peft": True}),
        ("grpo", {**GRPO, "beta": 0.1, "use_peft": True, "lora_dropout": 0.1}),
        ("grpo", {**GRPO, "num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 9, "num_generations": 2}),
        ("pretrain", {"optim": "muon", "hidden_size": 16, "max_position_embeddings": 64, "vocab_size": 300}),
    ],
)
@pytest.mark.long
def test_a_paused_run_ends_bit_for_bit_like_an_unbroken_one(flags, recipe, more):
    flags = {
        name: value for name, value in (flags | more).items() if (recipe, name) != ("pretrain", "model_name_or_path")
    }
    sprout(recipe, output_dir="whole", **flags)
    for steps in (1, 3, 3):  # ends inside an epoch, at an epoch's end, and inside the next
        sprout(recipe, output_dir="paused", stop_after=steps, **flags)
    assert max(checkpoints("paused")) == 7 and not list(Path("paused").glob("*.safetensors"))
    sprout(recipe, output_dir="paused", **flags)
    assert_same_run("whole", "paused")


def test_validation_points_and_the_checkpoints_that_are_kept(flags, capsys):
    sprout("sft", output_dir="out", **flags | {"learning_rate": 0.1, "num_train_epochs": 8, "eval_steps": 10})
    validations = {line["step"]: line["eval_loss"] for line in losses("out") if "eval_loss" in line}
    assert list(validations) == sorted({*range(0, 33, 4), 10, 30})
    best = min(list(validations)[1:], key=validations.get)
    assert best < 30 and checkpoints("out") == [best, 30, 32] and f"checkpoint-{best}" in capsys.readouterr().out
    assert same_weights("out", "out/checkpoint-32") and not list(Path("out").rglob("*.bin"))


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt", "trainer_state.json", "checkpoint.json"])
def test_a_damaged_checkpoint_is_passed_over(flags, file, capsys):
    sprout("sft", output_dir="whole", **flags)
    sprout("sft", output_dir="out", stop_after=7, **flags)
    path = Path("out/checkpoint-7", file)
    path.unlink() if file == "optimizer.pt" else path.write_bytes(path.read_bytes()[:-9] + b"\0" * 9)
    sprout("sft", output_dir="out", **flags)
    output = capsys.readouterr()
    assert "checkpoint-7 is damaged" in output.err and "Resuming from out/checkpoint-5" in output.out
    assert_same_run("whole", "out")


@pytest.mark.parametrize(("method", "fails_at", "last"), [("_save_rng_state", 8, 5), ("save_model", 12, 12)])
def test_a_full_disk(flags, refused, monkeypatch, method, fails_at, last):
    sprout("sft", output_dir="whole", **flags)
    real = getattr(SproutSFTTrainer, method)

    def failing(trainer, folder, **options):
        real(trainer, folder, **options)
        if trainer.state.global_step == fails_at and not options:  # a checkpoint's `save_model` has some
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(SproutSFTTrainer, method, failing)
        message = refused("sft", output_dir="out", **flags)
    assert "No space left" in message and f"checkpoint-{last}" in message
    assert max(checkpoints("out")) == last and not list(Path("out").glob(".*"))
    sprout("sft", output_dir="out", **flags)
    assert_same_run("whole", "out")


def test_a_resume_names_what_differs(flags, refused, tiny):
    sprout("sft", output_dir="out", stop_after=2, **flags)
    for name in ("moved", "weights", "template"):
        shutil.copytree(tiny, name)
    tiny_model(800, seed=1).save_pretrained("weights")
    Path("template/chat_template.jinja").write_text(Path("template/chat_template.jinja").read_text() + "{# #}")
    changes = {
        "learning_rate was 0.01 and is now 0.02": {"learning_rate": 0.02},
        "batch_size was 4": {"gradient_accumulation_steps": 2},
        "train data changed": {"dataset_name": write_jsonl("other.jsonl", uneven_pairs(17))},
        "base weights changed": {"model_name_or_path": "weights"},
        "tokenizer changed": {"model_name_or_path": "template"},
        "neftune_noise_alpha was not set and is now 5.0": {"neftune_noise_alpha": 5},
        "pass --resume": {"resume": False},
    }
    for cause, change in changes.items():
        assert cause in refused("sft", output_dir="out", **flags | change)
    assert "method was sft" in refused("orpo", output_dir="out", **flags)
    assert "holds no run" in refused("sft", output_dir="moved", **flags)
    sprout("sft", output_dir="out", **flags | {"model_name_or_path": "moved"})
    finished = Path("out/model.safetensors").stat().st_mtime_ns
    sprout("sft", output_dir="out", **flags)
    assert Path("out/model.safetensors").stat().st_mtime_ns == finished


def test_a_checkpoint_of_another_run_is_refused(flags, refused):
    sprout("sft", output_dir="out", stop_after=1, **flags)
    sprout("sft", output_dir="other", stop_after=2, seed=1, **flags)
    shutil.copytree("other/checkpoint-2", "out/checkpoint-2")
    before = snapshot("out")
    assert "checkpoint-2 belongs to another run" in refused("sft", output_dir="out", **flags)
    assert snapshot("out") == before


def test_what_is_lost_is_rebuilt_from_a_checkpoint(flags, refused):
    sprout("sft", output_dir="whole", **flags)
    sprout("sft", output_dir="out", stop_after=7, **flags)
    for lost in ("run.json", "model.safetensors"):
        Path("out", lost).unlink()
        sprout("sft", output_dir="out", **flags)
        assert_same_run("whole", "out")
    Path("out/model.safetensors").unlink()
    for step in checkpoints("out"):
        shutil.rmtree(f"out/checkpoint-{step}")
    assert "weights and checkpoints are gone" in refused("sft", output_dir="out", **flags)


def test_a_damaged_checkpoint_and_the_users_files_are_kept(flags):
    sprout("sft", output_dir="out", stop_after=7, **flags)
    for path in Path("out/checkpoint-7").glob("*.py"):
        path.unlink()
    damaged = weights("out/checkpoint-7")
    for path in ("out/README.md", "out/checkpoint-5/notes.txt"):
        Path(path).write_text("mine")
    sprout("sft", output_dir="out", **flags)
    torch.testing.assert_close(weights("out/set-aside/checkpoint-7"), damaged, atol=0, rtol=0)
    assert Path("out/set-aside/README.md").read_text() == Path("out/checkpoint-5/notes.txt").read_text() == "mine"


def test_a_later_format_is_refused(flags, refused):
    sprout("sft", output_dir="out", stop_after=1, **flags)
    path = Path("out/checkpoint-1/checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert "upgrade sprout-hf" in refused("sft", output_dir="out", **flags) and path.exists()


def test_two_runs_cannot_share_a_folder(flags, refused):
    with Run(SFTArguments(output_dir="out"), ModelArguments()):
        assert "another run" in refused("sft", output_dir="out", **flags)


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: loss * torch.nan, lambda loss: loss + (loss - loss.detach()).abs().sqrt()],
    ids=["loss", "gradient"],
)
def test_a_non_finite_step_spoils_nothing(flags, refused, monkeypatch, spoil):
    def spoilt(trainer, loss, output, part):
        return {"weight": spoil(loss) if trainer.state.global_step == 6 else loss}

    monkeypatch.setattr(SproutSFTTrainer, "loss_terms", spoilt)
    assert "not finite at step 7" in refused("sft", output_dir="out", **flags)
    assert checkpoints("out") == [4, 5] and all(w.isfinite().all() for w in weights("out/checkpoint-5").values())


@pytest.mark.parametrize(("launched", "saved"), [(False, 7), (True, 6)])
def test_a_signal_finishes_the_step_unless_the_launcher_would_kill_it(flags, monkeypatch, launched, saved):
    flags |= {"micro_batch_tokens": 1}
    sprout("sft", output_dir="whole", **flags)
    real = SproutSFTTrainer.get_batch_samples

    def signalling(trainer, *inputs):
        if trainer.state.global_step == 6:
            signal.raise_signal(signal.SIGINT)
        return real(trainer, *inputs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(SproutSFTTrainer, "get_batch_samples", signalling)
        patch.setattr(stopping, "accelerate_launcher", lambda: launched or None)
        patch.setattr(stopping, "_LAUNCHER_GRACE_SECONDS", -1)
        sprout("sft", output_dir="out", **flags)
    assert exit.value.code == 130 and max(checkpoints("out")) == saved
    sprout("sft", output_dir="out", **flags)
    assert_same_run("whole", "out")


@posix_only
@pytest.mark.long
def test_sigterm_under_accelerate_launch(flags):
    flags |= {"max_steps": 10**6, "logging_steps": 1, "output_dir": "out"}
    process = subprocess.Popen(
        [ACCELERATE, "launch", ROOT / "recipes/sft.py", *argv(**flags)], stdout=subprocess.PIPE, text=True
    )
    while process.poll() is None and not Path("out/checkpoint-4").exists():
        time.sleep(0.02)
    process.terminate()
    assert "Paused at step" in process.communicate()[0]
    assert max(checkpoints("out")) == losses("out")[-1]["step"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
@pytest.mark.long
def test_a_run_killed_at_random_moments():
    words = [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--kills", "3", "--only", "sft"]
    assert "| sft | 3 |" in subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_resume_continues_the_same_wandb_run(flags):
    pytest.importorskip("wandb")
    sprout("sft", output_dir="out", report_to="wandb", stop_after=3, **flags)
    sprout("sft", output_dir="out", report_to="wandb", **flags)
    logs = list(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{json.loads(Path('out/run.json').read_text())['id']}.wandb"}
    assert len(logs) == 2 and all(b"train/loss" in path.read_bytes() for path in logs)


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.long
def test_two_gloo_ranks_match_one_process_and_resume(flags, recipe):
    def two_ranks(**more):
        words = argv(output_dir="two", use_cpu=True, **flags | {"per_device_train_batch_size": 2} | more)
        return on_two_ranks(ROOT / f"recipes/{recipe}.py", *words)

    # 13 rows: the last batch has one, so a rank has none. SGD, since Adam would magnify rounding.
    flags |= {"optim": "sgd", "learning_rate": 0.05, "validation_fraction": 0.28, "per_device_eval_batch_size": 2}
    flags |= {"replay_dataset": SAMPLE_STORIES, "micro_batch_tokens": 100}
    sprout(recipe, output_dir="one", use_cpu=True, **flags)
    two_ranks(stop_after=6)
    output = two_ranks()
    assert output.count("2 processes") == output.count("Resuming from") == 1
    torch.testing.assert_close(weights("two"), weights("one"), atol=1e-4, rtol=0)
    assert losses("two") == [pytest.approx(line, abs=2e-3) for line in losses("one")]


def test_a_checkpoint_without_its_manifest_is_never_resumed_from(flags, capsys):
    sprout("sft", output_dir="whole", **flags)
    sprout("sft", output_dir="out", stop_after=7, **flags)
    Path("out/checkpoint-7/checkpoint.json").unlink()  # as a kill would leave it, after Trainer's last write
    sprout("sft", output_dir="out", **flags)
    assert "Resuming from out/checkpoint-5" in capsys.readouterr().out
    assert_same_run("whole", "out")


def test_trls_resume_from_checkpoint(flags, refused):
    del flags["resume"]
    sprout("sft", output_dir="whole", **flags)
    sprout("sft", output_dir="out", stop_after=7, **flags)
    sprout("sft", output_dir="branch", resume_from_checkpoint="out/checkpoint-5", **flags)
    assert "choose a new --output_dir" in refused(
        "sft", output_dir="out", resume_from_checkpoint="out/checkpoint-5", **flags
    )
    assert "is no checkpoint" in refused("sft", output_dir="other", resume_from_checkpoint="nowhere", **flags)
    sprout("sft", output_dir="out", resume_from_checkpoint="out/checkpoint-7", **flags)
    assert_same_run("whole", "out")
    assert_same_run("whole", "branch")


def test_a_checkpoint_without_its_optimizer_is_not_resumed_from(flags, refused):
    sprout("sft", output_dir="out", stop_after=2, save_only_model=True, **flags)
    assert "lack the optimizer" in refused("sft", output_dir="out", save_only_model=True, **flags)


@pytest.mark.parametrize(
    ("more", "saved"),
    [
        ({"save_strategy": "no"}, []),
        ({"save_strategy": "epoch"}, [4, 8, 12]),
        ({"save_strategy": "steps", "save_steps": 7}, [7, 12]),
        ({"save_steps": 7}, [4, 5, 7, 8, 10, 12]),
    ],
)
def test_save_strategy(flags, more, saved):
    sprout("sft", output_dir="out", save_total_limit=9, **flags | more)
    assert checkpoints("out") == saved and Path("out/model.safetensors").exists()


def test_load_best_model_at_end(flags):
    sprout(
        "sft", output_dir="out", load_best_model_at_end=True, **flags | {"learning_rate": 0.1, "num_train_epochs": 8}
    )
    validations = {line["step"]: line["eval_loss"] for line in losses("out")[1:] if "eval_loss" in line}
    best = min(validations, key=validations.get)
    assert best < 30 and same_weights("out", f"out/checkpoint-{best}")


@pytest.mark.parametrize("method", ["kto", "grpo"])
def test_edited_labels_or_prompts_are_refused_on_a_resume(tuned, method):
    def recipe(edit):
        settings = {"max_completion_length": 4, "num_generations": 2} if method == "grpo" else {}
        settings |= {"output_dir": "out", "resume": True, "stop_after": 1, "per_device_train_batch_size": 4}
        args, model_args = (
            getattr(training, f"{method.upper()}Arguments")(**settings),
            training.ModelArguments(str(tuned)),
        )
        with training.Run(args, model_args) as run:
            model, tokenizer = training.load_policy(model_args, args)
            examples = training.load_examples(training.DataArguments(validation_fraction=0), args, model, tokenizer)
            cls = getattr(training, f"Sprout{method.upper()}Trainer")
            run.train(
                cls(model=model, args=args, processing_class=tokenizer, train_dataset=examples.train.map(edit)),
                examples,
            )

    recipe(lambda row: row)
    with pytest.raises(SproutError, match="the trained prompts or labels changed"):
        recipe(
            lambda row: {"label": not row["label"]} if method == "kto" else {"prompt": [user("Write a short story.")]}
        )
    recipe(lambda row: row)
