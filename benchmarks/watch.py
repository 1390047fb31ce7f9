"""Time a contender from outside, by when its files appear, so that all are measured in the same way.

A contender creates `run.json` in its folder when its work begins, and adds a line with `tokens` to `metrics.jsonl`
after each step.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

_POLL_SECONDS = 0.005
# A child's peak memory starts from its parent's size, so a small process in between does the asking.
_WITH_PEAK = """import subprocess, sys
status, peak = subprocess.call(sys.argv[1:]), 0
if sys.platform != "win32":
    import resource
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print("\\n", peak)
sys.exit(status)"""


@dataclass(frozen=True)
class Measurement:
    began: float
    steps: list[tuple[float, int]]  # when each ended, and its tokens
    log: list[dict[str, float]]
    peak_gb: float

    @property
    def tokens_per_second(self) -> float:
        """The median over the steps after the first."""
        return median(tokens / (end - start) for (start, _), (end, tokens) in pairwise(self.steps))

    @property
    def step_seconds(self) -> list[float]:
        return [end - start for (start, _), (end, _) in pairwise(self.steps)]

    @property
    def seconds(self) -> float:
        return self.steps[-1][0] - self.began


def watch(command: Sequence[object], out: Path, **variables: str) -> Measurement:
    shutil.rmtree(out, ignore_errors=True)
    began, size, metrics = 0.0, 0, out / "metrics.jsonl"
    log: list[dict] = []
    steps: list[tuple[float, int]] = []
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    with tempfile.TemporaryFile("w+") as output:
        words = [sys.executable, "-S", "-c", _WITH_PEAK, *map(str, command)]
        process = subprocess.Popen(words, stdout=output, stderr=output, env=environment)
        while True:
            ended = process.poll() is not None
            now = time.perf_counter()
            began = began or now * (out / "run.json").exists()
            if metrics.exists() and metrics.stat().st_size > size:
                lines = metrics.read_bytes()[size:].splitlines(keepends=True)
                for line in (line for line in lines if line.endswith(b"\n")):
                    size += len(line)
                    log.append(json.loads(line))
                    steps += [(now, log[-1]["tokens"])] if "tokens" in log[-1] else []
            if ended:
                break
            time.sleep(_POLL_SECONDS)
        output.seek(0)
        said = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{said[-3000:]}")
    return Measurement(began, steps, log, int(said.split()[-1]) * (1 if sys.platform == "darwin" else 1024) / 1e9)
