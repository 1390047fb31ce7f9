"""Time contenders from outside, by when their files appear, so that all are measured in the same way.

A contender creates `run.json` in its folder when its work begins, and adds a line with `tokens` to `metrics.jsonl`
after each step. They take a step in turn while the others are suspended, so a drift of the machine reaches all alike.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from tqdm import tqdm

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
class Contender:
    command: Sequence[object]
    out: Path
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Measurement:
    """Times count from the launch, and only while the contender runs."""

    began: float = 0.0
    steps: list[tuple[float, int]] = field(default_factory=list)  # when each ended, and its tokens
    log: list[dict] = field(default_factory=list)
    peak_gb: float = 0.0

    @property
    def rates(self) -> list[float]:
        """Tokens a second, in each step after the first."""
        return [tokens / (end - start) for (start, _), (end, tokens) in pairwise(self.steps)]

    @property
    def tokens_per_second(self) -> float:
        return median(self.rates)

    @property
    def step_seconds(self) -> list[float]:
        return [end - start for (start, _), (end, _) in pairwise(self.steps)]

    @property
    def seconds(self) -> float:
        return self.steps[-1][0] - self.began


class _Watched:
    def __init__(self, contender: Contender) -> None:
        self.contender, self.result, self.ended = contender, Measurement(), False
        self._process: psutil.Popen | None = None
        self._clock, self._bytes_read = 0.0, 0
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def step(self) -> None:
        started, steps = time.perf_counter() - self._clock, len(self.result.steps)
        if self._process is None:
            shutil.rmtree(self.contender.out, ignore_errors=True)
            words = [sys.executable, "-S", "-c", _WITH_PEAK, *map(str, self.contender.command)]
            environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **self.contender.variables}
            self._process = psutil.Popen(words, stdout=self._output, stderr=self._output, env=environment)
        self._signal(psutil.Process.resume)
        while len(self.result.steps) == steps and not self.ended:
            time.sleep(_POLL_SECONDS)
            self.ended = self._process.poll() is not None
            self._read(time.perf_counter() - started)
        self._signal(psutil.Process.suspend)
        self._clock = time.perf_counter() - started
        if self.ended:
            self._output.seek(0)
            said = self._output.read()
            if self._process.returncode:
                sys.exit(f"{' '.join(map(str, self.contender.command))} failed:\n{said[-3000:]}")
            self.result.peak_gb = int(said.split()[-1]) * (1 if sys.platform == "darwin" else 1024) / 1e9

    def close(self) -> None:
        self._signal(psutil.Process.kill)
        self._output.close()

    def _read(self, now: float) -> None:
        result, metrics = self.result, self.contender.out / "metrics.jsonl"
        result.began = result.began or now * (self.contender.out / "run.json").exists()
        if metrics.exists() and metrics.stat().st_size > self._bytes_read:
            lines = metrics.read_bytes()[self._bytes_read :].splitlines(keepends=True)
            for line in (line for line in lines if line.endswith(b"\n")):
                self._bytes_read += len(line)
                result.log.append(json.loads(line))
                result.steps += [(now, result.log[-1]["tokens"])] if "tokens" in result.log[-1] else []

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._process.children(recursive=True) if self._process and not self.ended else ():
            with suppress(psutil.NoSuchProcess):
                send(process)


def race(contenders: Mapping[str, Contender], after_round: Callable[[], None] = lambda: None) -> dict[str, Measurement]:
    with ExitStack() as stack, tqdm(desc=next(iter(contenders)), unit="round", leave=False) as bar:
        watched = {name: stack.enter_context(closing(_Watched(own))) for name, own in contenders.items()}
        while running := [own for own in watched.values() if not own.ended]:
            for own in running:
                own.step()
            after_round()
            bar.update()
    return {name: own.result for name, own in watched.items()}


def watch(contender: Contender) -> Measurement:
    return race({"running": contender})["running"]
