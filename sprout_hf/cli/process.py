"""Fit a command's own process to its machine: its threads and its memory allocator."""

import ctypes
import gc
import os
import platform
from functools import cache

import psutil
import torch

from sprout_hf.data.arrow import usable_cores
from sprout_hf.runs.machine import accelerate_launcher

# Keep freed activations for the next step. Handed back to the system, every page would fault in again.
ALLOCATOR = {"TRIM_THRESHOLD": 1 << 30, "TOP_PAD": 64 << 20, "MMAP_THRESHOLD": 32 << 20}
_MALLOPT = {"TRIM_THRESHOLD": -1, "TOP_PAD": -2, "MMAP_THRESHOLD": -3}


def tune_process() -> None:
    """For a process of our own. An application that embeds the package keeps its settings."""
    if _launcher_chose_one_thread():
        cores = min(psutil.cpu_count(logical=False) or 1, usable_cores())
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    _freeze_imports()
    # oneDNN keeps a kernel for each shape, and micro-batches have many. By default they take 400 MB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
    if platform.libc_ver()[0] == "glibc":
        for name, value in ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(_MALLOPT[name], value)


def give_memory_back() -> None:
    """To the system, after a model has gone."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _freeze_imports() -> None:
    """Each full collection would walk the libraries' objects, for a quarter of a second."""
    gc.freeze()


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` sets OMP_NUM_THREADS=1 where the user set nothing."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or (launcher := accelerate_launcher()) is None:
        return False
    command = " ".join(launcher.cmdline()).replace("-", "_")
    return "OMP_NUM_THREADS" not in launcher.environ() and "num_cpu_threads_per_process" not in command
