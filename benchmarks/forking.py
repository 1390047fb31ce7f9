"""Run the real commands in forked processes, so that the imports are paid for once."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

from sprout_hf.cli import main as sprout
from sprout_hf.training import Run  # noqa: F401  (imported before forking)


def fork(words: Sequence[object], before: Callable[[], object] = lambda: None) -> BaseProcess:
    def run() -> None:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        before()
        sprout(words)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process
