"""How a contender is launched, and how results are set side by side."""

import os
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from statistics import median

from watch import Contender, Measurement
from workload import Workload

from sprout_hf.cli.arguments import ALLOCATOR

ROOT = Path(__file__).parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16
STEPS = 1 + int(os.environ.get("TIMED_STEPS", 10))  # the first is not timed
Table = list[list[str]]


class Bench:
    def __init__(self, work: Workload) -> None:
        self.work, self._numbers = work, count()

    def recipe(self, name: str, *flags: object, checkout: Path = ROOT, without: str = "") -> Contender:
        script = (
            [ROOT / "benchmarks/contenders/without.py", without, name] if without else [checkout / f"recipes/{name}.py"]
        )
        launch, out = [Path(sys.executable).with_name("accelerate"), "launch", *script], self._folder()
        variables = {"PYTHONPATH": str(checkout), "HF_DATASETS_CACHE": str(self.work.folder / "cache")}
        return Contender([*launch, "--use_cpu", "--output_dir", out, *flags], out, variables)

    def tune(
        self, name: str, model: object, data: Path, *flags: object, checkout: Path = ROOT, without: str = ""
    ) -> Contender:
        once = [
            "--model_name_or_path",
            model,
            "--dataset_name",
            data,
            "--num_train_epochs",
            1,
            "--validation_fraction",
            0,
        ]
        return self.recipe(
            name, *once, "--per_device_train_batch_size", BATCH, *flags, checkout=checkout, without=without
        )

    def script(
        self, name: str, model: object, data: Path, *flags: object, tuned: bool = False, checkout: Path = ROOT
    ) -> Contender:
        """A `tuned` one gets the recipes' allocator settings."""
        variables, out = {f"MALLOC_{key}_": str(value) for key, value in ALLOCATOR.items() if tuned}, self._folder()
        variables |= {"PYTHONPATH": str(checkout), "THP_MEM_ALLOC_ENABLE": str(int(tuned))}
        return Contender(
            [sys.executable, ROOT / f"benchmarks/contenders/{name}.py", model, data, out, *flags], out, variables
        )

    def _folder(self) -> Path:
        return self.work.folder / f"out-{next(self._numbers)}"


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratios(one: Sequence[float], other: Sequence[float]) -> str:
    """Of the steps of each round."""
    return spread([a / b for a, b in zip(one, other, strict=False)], 2)


def speeds(title: str, results: dict[str, Measurement]) -> Table:
    first = next(iter(results.values()))
    rows = [
        [name, spread(own.rates), "" if own is first else ratios(first.rates, own.rates), *_costs(own)]
        for name, own in results.items()
    ]
    return [[title, "tokens/s", "the first row against it", "peak memory", "launch to first step"], *rows]


def _costs(result: Measurement) -> list[str]:
    return [f"{result.peak_gb:.2f} GB", f"{result.steps[0][0]:.0f} s"]


def whole_runs(count: int, ours: Measurement, stock: Measurement) -> list[str]:
    rates = [f"{count / result.seconds:.2f}" for result in (ours, stock)]
    return [*rates, f"{stock.seconds / ours.seconds:.2f}x", peaks(ours, stock)]


def peaks(ours: Measurement, stock: Measurement) -> str:
    return f"{ours.peak_gb:.2f} GB against {stock.peak_gb:.2f} GB"
