"""Write `first-release.tar.xz`: what users of the first release have on disk, and what that release made of it.

    git worktree add ../v1 38053ad && pip install --no-deps --target ../v1-site ../v1
    PYTHONPATH=../v1-site python tests/released/record_first_release.py tests/released/first-release.tar.xz

All data is the embedded, model-written sample.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
from sprout_hf.inference.loading import load_model

import sprout_hf.client
import sprout_hf.training
from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.cli import COMMANDS, main
from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient

SIZE = "--vocab_size 500 --hidden_size 16 --intermediate_size 32 --num_hidden_layers 2 --num_attention_heads 2"
STEPS = "--use_cpu --resume --learning_rate 1e-2 --eval_steps 4 --logging_steps 2 --validation_fraction 0.2"
STORIES, PAIRS = (f"--model_name_or_path base --dataset_name {name} {STEPS}" for name in ("stories.txt", "pairs.jsonl"))
# Each is paused after step 3, inside an epoch and between two lines of the log.
PAUSED = {
    "sft": f"sft {STORIES} --per_device_train_batch_size 5 --num_train_epochs 2",
    "sft-weighted": f"sft {STORIES} --per_device_train_batch_size 2 --gradient_accumulation_steps 3 --max_steps 9 "
    "--optim muon --word_weight 8 --repeat_weight 0.3 --draws 2 --replay_dataset stories.txt --data_seed 3",
    "sft-lora": f"sft {STORIES} --per_device_train_batch_size 5 --max_steps 8 --use_peft --lora_r 2 --lora_dropout 0.2",
    "dpo": f"dpo {PAIRS} --per_device_train_batch_size 5 --num_train_epochs 2",
    "dpo-lora": f"dpo {PAIRS} --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_steps 8 --use_peft "
    "--lora_r 2 --loss_type ipo sft --loss_weights 0.1 1 --word_weight 4 --replay_dataset stories.txt",
    "orpo": f"orpo {PAIRS} --per_device_train_batch_size 5 --num_train_epochs 2",
}


def sprout(line):
    main(line.split())


def finished(line):
    """Of a run, only its final files."""
    sprout(line)
    for checkpoint in Path(line.split()[-1]).glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(r"(?m)^  (--[\w-]+)", shown.getvalue())


def record():
    shutil.copy(SAMPLE_STORIES, "stories.txt")
    shutil.copy(SAMPLE_PAIRS, "pairs.jsonl")
    shutil.copytree(str(files("sprout_hf.recipes")), "recipes", ignore=shutil.ignore_patterns("__*"))
    sprout("prepare stories.txt --out prepared --validation_fraction 0.2 --draws 2 --drills 1 --swap_rate 0.3")
    finished(f"pretrain {SIZE} --dataset_name stories.txt --max_steps 30 --learning_rate 2e-2 --output_dir base")
    finished(f"sft {STORIES} --use_peft --lora_r 2 --max_steps 4 --output_dir adapter")
    finished("sft --use_peft --lora_r 1 --max_steps 2 --learning_rate 1e-2 --output_dir nano-adapter")

    expected = {"paused": {}, "logits": {}, "flags": {command: flags_of(command) for command in COMMANDS}}
    expected["names"] = {
        module.__name__: module.__all__ for module in (sprout_hf, sprout_hf.training, sprout_hf.client)
    }
    for name, line in PAUSED.items():
        sprout(f"{line} --output_dir paused/{name} --stop_after 3")
        sprout(f"{line} --output_dir whole")
        log = [json.loads(entry) for entry in Path("whole/metrics.jsonl").read_text().splitlines()]
        expected["paused"][name] = {"command": line, "log": log, "run": json.loads(Path("whole/run.json").read_text())}
        shutil.rmtree("whole")

    client = ServiceClient(root="saved").create_lora_training_client("base", rank=2, seed=0)
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    expected["client"] = []
    for step in range(5):
        if step == 2:
            Path(client.save_state("state").result().path).rename("client-state")
        expected["client"].append(client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
        client.optim_step(AdamParams(learning_rate=1e-2)).result()
    shutil.rmtree("saved")

    for name in ("base", "adapter", "nano-adapter", "client-state"):
        with torch.no_grad():
            expected["logits"][name] = load_model(name)[0](torch.arange(5, 25)[None]).logits[0, -1, :50].tolist()
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # The release stores a local base by its absolute path. Through this, it stores one that holds anywhere.
        locate = sprout_hf.inference.loading.locate
        sprout_hf.inference.loading.locate = lambda name: "base" if name == "base" else locate(name)
        record()
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(".", filter=anonymous)
