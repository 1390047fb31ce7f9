"""SIGKILL runs at random moments, a third of them aimed at a save, and check that each ends like an unbroken run."""

import argparse
import json
import os
import random
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from forking import fork

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.storage import sha256_of
from sprout_hf.utils.display import markdown_table

KILLS_PER_RUN = 5
COMMON = (
    "--resume --use_cpu --max_steps 18 --per_device_train_batch_size 2 --eval_steps 5 --save_steps 3 --logging_steps 2"
)
SIZE = "--hidden_size 32 --num_hidden_layers 2 --vocab_size 600 --intermediate_size 64"


@dataclass(frozen=True)
class Setup:
    words: list[object]
    ranks: int = 1

    def start(self, folder: Path) -> list[BaseProcess]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]

        def prepare(rank: int) -> None:
            sys.stderr = folder.with_suffix(".log").open("a")
            if self.ranks > 1:
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.ranks, "LOCAL_WORLD_SIZE": self.ranks}
                place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
                os.environ.update({name: str(value) for name, value in place.items()})
                sys.modules["torch"].set_num_threads(1)

        words = [*self.words, *COMMON.split(), "--output_dir", folder]
        return [fork(words, partial(prepare, rank)) for rank in range(self.ranks)]

    def finish(self, folder: Path) -> tuple[str, list[dict[str, float]]]:
        """Run to the end, and return the weights' hash and the log without its timings."""
        for process in self.start(folder):
            process.join()
            if process.exitcode:
                sys.exit(f"{folder.name} failed:\n{folder.with_suffix('.log').read_text()[-2000:]}")
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return sha256_of(*folder.glob("*model.safetensors")), [line | {"tokens_per_second": 0} for line in lines]

    def kill(self, folder: Path, rng: random.Random, seconds: float) -> tuple[bool, bool]:
        """Whether the run was still going, and whether it was saving, when it was killed."""
        metrics, aim = folder / "metrics.jsonl", rng.choice(["anywhere", "a step", "a save"])
        before = metrics.stat().st_mtime_ns if metrics.exists() else 0
        processes = self.start(folder)
        alive = processes[0].is_alive
        while aim != "anywhere" and alive() and not (metrics.exists() and metrics.stat().st_mtime_ns > before):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, seconds if aim == "anywhere" else seconds / KILLS_PER_RUN))
        while aim == "a save" and alive() and not is_saving(folder):
            time.sleep(0.001)
        for process in rng.sample(processes, len(processes)):  # a rank may outlive another
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            process.join()
        return any(process.exitcode == -9 for process in processes), is_saving(folder)


def is_saving(folder: Path) -> bool:
    incomplete = (not (checkpoint / "checkpoint.json").exists() for checkpoint in folder.glob("checkpoint-*"))
    return any(incomplete) or (folder / ".tmp-save").exists()


def is_finished(folder: Path) -> bool:
    return (folder / "run.json").exists() and bool(json.loads((folder / "run.json").read_text())["results"])


def setups(base: Path) -> dict[str, Setup]:
    model, pairs = ["--model_name_or_path", base], ["--dataset_name", SAMPLE_PAIRS]
    return {
        "pretrain": Setup(["pretrain", *SIZE.split(), "--optim", "muon"]),
        "sft": Setup(["sft", *model, "--replay_dataset", SAMPLE_STORIES]),
        "dpo-lora": Setup(["dpo", *model, *pairs, "--use_peft"]),
        "two-ranks": Setup(["sft", *model, "--use_peft", "--lora_dropout", 0.1], ranks=2),
        "orpo": Setup(["orpo", *model, *pairs]),
        "kto": Setup(["kto", *model, *pairs]),
        "grpo": Setup(["grpo", *model, "--reward", "regex:e.*e", "--max_completion_length", 8, "--num_generations", 2]),
    }


def count_kills(name: str, setup: Setup, wanted: int, scratch: Path, rng: random.Random) -> list[str]:
    started = time.perf_counter()
    unbroken = setup.finish(scratch / f"{name}-unbroken")
    seconds, kills, in_saves, runs = time.perf_counter() - started, 0, 0, 0
    while kills < wanted:
        folder = scratch / f"{name}-{runs}"
        for _ in range(min(KILLS_PER_RUN, wanted - kills)):
            if not is_finished(folder):
                killed, saving = setup.kill(folder, rng, seconds)
                kills, in_saves = kills + killed, in_saves + (killed and saving)
        if setup.finish(folder) != unbroken:
            sys.exit(f"{folder.name} does not match the unbroken run")
        runs += 1
        print(f"  {name}: identical, {kills} of {wanted} kills", file=sys.stderr, flush=True)
    return [name, str(kills), str(in_saves), str(runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=67, help="For each set-up.")
    parser.add_argument("--only", nargs="+", choices=setups(Path()), default=["sft", "dpo-lora", "two-ranks"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        known, rng = setups(Path(scratch, "base")), random.Random(args.seed)
        known["pretrain"].finish(Path(scratch, "base"))
        rows = [count_kills(name, known[name], args.kills, Path(scratch), rng) for name in args.only]
    print(markdown_table([["set-up", "kills", "during a save", "runs, all bit-identical"], *rows]))


if __name__ == "__main__":
    main()
