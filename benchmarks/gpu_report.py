"""Run all that needs a GPU: its tests, the demo, each recipe and a benchmark. The report suits a bug report."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch
from watch import Contender, watch
from workload import training_rows

from sprout_hf import nano_path
from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.loading.devices import best_device
from sprout_hf.storage import new_folder_name, write_text
from sprout_hf.stories.options import DataOptions
from sprout_hf.utils.display import code, markdown_table

ROOT = Path(__file__).parent.parent
LIBRARIES = ("sprout-hf", "torch", "transformers", "trl", "peft", "accelerate")


def attempt(name: str, words: list[object], folder: Path, device: str) -> tuple[list[str], str]:
    """A row of the report, and for a failure, the end of its output."""
    print(f"{name} ...", file=sys.stderr, flush=True)
    started, environment = time.perf_counter(), os.environ | {"SPROUT_TEST_DEVICE": device}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([sys.executable, "-m", *map(str, words)], encoding="utf-8", errors="replace", **options)
    row = [name, "FAILED" if done.returncode else "passed", f"{time.perf_counter() - started:.0f} s"]
    ending = "\n".join(f"    {line}" for line in done.stdout.splitlines()[-30:])
    return row, f"### {name}\n\n{ending}" if done.returncode else ""


def speeds(folder: Path, device: str) -> str:
    print("benchmark ...", file=sys.stderr, flush=True)
    stories = training_rows(SAMPLE_STORIES, "supervised", DataOptions(draws=8, validation_fraction=0))
    rows = ({key: row[key] for key in ("prompt", "completion")} for row in stories)
    data, out = folder / "rows.jsonl", folder / "timed"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    script = [sys.executable, ROOT / "benchmarks/contenders/stock_trl.py", nano_path(), data, out]
    try:
        ours, stock = (
            watch(Contender([*script, *["--gpu"] * (device != "cpu"), *flags], out)).tokens_per_second
            for flags in (["--drop_in"], [])
        )
    except SystemExit as failure:
        return f"The benchmark FAILED: {code(str(failure)[-500:])}"
    return f"SFT on sprout-nano: {ours:,.0f} tokens/s, against {stock:,.0f} for stock TRL ({ours / stock:.2f}x)."


def describe(device: str) -> str:
    name = device
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        name = f"{torch.cuda.device_count()} x {gpu.name}, {gpu.total_memory >> 30} GB, CUDA {torch.version.cuda}"
    versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
    return f"{name}; {platform.platform()}; Python {platform.python_version()}; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], help="By default the GPU.")
    chosen = parser.parse_args().device
    if (device := chosen or best_device()) == "cpu" and not chosen:
        sys.exit("This machine has no GPU that PyTorch can use.")
    jobs: dict[str, list[object]] = {"tests": ["pytest", "-q", "--tb=line", ROOT / "tests/gpu"]}
    jobs |= {
        name: ["sprout_hf", name, "--device", device]
        for name in ("demo", "pretrain", "sft", "dpo", "orpo", "kto", "grpo")
    }
    for config in ("ddp", "fsdp") if device == "cuda" and torch.cuda.device_count() > 1 else ():
        launch = ["accelerate.commands.launch", "--config_file", ROOT / f"recipes/accelerate/{config}.yaml"]
        jobs[config] = [*launch, "--num_processes", 2, ROOT / "recipes/dpo.py", "--output_dir", config]
    with tempfile.TemporaryDirectory(prefix="sprout-gpu-") as scratch:
        rows, failures = zip(*(attempt(*job, Path(scratch), device) for job in jobs.items()), strict=True)
        results = markdown_table([["", "result", "time"], *rows])
        parts = [describe(device), results, speeds(Path(scratch), device), *failures]
    report = "\n\n".join(filter(None, parts)).replace(str(ROOT), ".").replace(str(Path.home()), "~")
    write_text(path := Path("runs", f"{new_folder_name('gpu-report')}.md"), f"{report}\n")
    print(f"{report}\n\nThis is also in {path}.")
    sys.exit("FAILED" in report)


if __name__ == "__main__":
    main()
