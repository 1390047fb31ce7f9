"""SIGKILL runs at random moments, half of them aimed at a save, and check that each ends like an unbroken run.

Every attempt is a forked process that runs the real command, so the imports are paid for once.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.cli import main as sprout
from sprout_hf.storage import sha256_of
from sprout_hf.training import Run  # noqa: F401  (imported before forking)

KILLS_PER_RUN = 2
COMMON = (
    "--resume --use_cpu --max_steps 24 --per_device_train_batch_size 2 --eval_steps 5 --save_steps 3 --logging_steps 2"
)
SIZE = "--hidden_size 32 --num_hidden_layers 2 --vocab_size 600 --intermediate_size 64"


def attempt(arguments: list[str]) -> multiprocessing.Process:
    def run() -> None:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        sprout(arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def finish(arguments: list[str], folder: Path) -> tuple[str, list[dict[str, float]]]:
    """Run to the end, and return the weights' hash and the log without its timings."""
    process = attempt([*arguments, "--output_dir", str(folder)])
    process.join()
    if process.exitcode:
        sys.exit(f"{folder.name} failed with status {process.exitcode}")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return sha256_of(*folder.glob("*model.safetensors")), [line | {"tokens_per_second": 0} for line in lines]


def is_saving(folder: Path) -> bool:
    unsealed = (not (checkpoint / "checkpoint.json").exists() for checkpoint in folder.glob("checkpoint-*"))
    return any(unsealed) or (folder / ".tmp-save").exists()


def kill_once(arguments: list[str], folder: Path, rng: random.Random, in_a_save: bool) -> tuple[bool, bool]:
    """Whether the process was still running, and whether it was saving, when it was killed."""
    metrics = folder / "metrics.jsonl"
    before = metrics.stat().st_mtime_ns if metrics.exists() else 0
    process = attempt([*arguments, "--output_dir", str(folder)])
    while process.is_alive() and not (metrics.exists() and metrics.stat().st_mtime_ns > before):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.4))
    while in_a_save and process.is_alive() and not is_saving(folder):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.02))
    process.kill()
    process.join()
    return process.exitcode == -9, is_saving(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, kills, in_saves, runs = random.Random(args.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        base = ["--model_name_or_path", f"{scratch}/unbroken-pretrain"]
        recipes = {
            "pretrain": [*SIZE.split(), "--optim", "muon"],
            "sft": [*base, "--use_peft", "--lora_dropout", "0.1", "--replay_dataset", str(SAMPLE_STORIES)],
            "dpo": [*base, "--dataset_name", str(SAMPLE_PAIRS)],
            "orpo": [*base, "--dataset_name", str(SAMPLE_PAIRS)],
        }
        unbroken = {}
        while kills < args.kills:
            name = list(recipes)[runs % len(recipes)]
            arguments, folder = [name, *COMMON.split(), *recipes[name]], Path(scratch, f"killed-{runs}")
            if name not in unbroken:
                unbroken[name] = finish(arguments, Path(scratch, f"unbroken-{name}"))
            for _ in range(min(KILLS_PER_RUN, args.kills - kills)):
                killed, saving = kill_once(arguments, folder, rng, in_a_save=kills % 2 == 1)
                kills, in_saves = kills + killed, in_saves + (killed and saving)
            if finish(arguments, folder) != unbroken[name]:
                sys.exit(f"run {runs} ({name}) does not match the unbroken run")
            runs += 1
            print(f"{name}: identical, {kills} of {args.kills} done", flush=True)
    print(f"{kills} kills over {runs} runs, {in_saves} of them during a save: all ended bit-identical")


if __name__ == "__main__":
    main()
