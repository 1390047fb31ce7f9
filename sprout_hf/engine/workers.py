"""The two worker threads on which a CPU runs micro-batches side by side."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.loading.inspection import CausalLM

Share = TypeVar("Share")
Result = TypeVar("Result")

_WORKERS = 2
_MAX_TRAINABLE = 20_000_000  # each worker has its own gradients, and more of them cost more time than it saves
_thread_state = threading.local()


def count_workers(model: CausalLM, training: bool = True) -> int:
    """Return how many micro-batches to run side by side, each on a worker thread.

    On a CPU, a small model's operations are too short to share well between threads. So two micro-batches on half of
    the threads each finish sooner than one after the other on all of them.
    """
    parallel = (
        enable_unpadded(model)
        and torch.get_num_threads() % _WORKERS == 0
        and not torch.distributed.is_initialized()  # ranks already share the cores
        and not getattr(model, "is_quantized", False)  # bitsandbytes keeps state on its layers
        # With dropout, the workers would draw from one RNG in no fixed order.
        and not any(isinstance(module, nn.Dropout) and module.training and module.p for module in model.modules())
        and not (training and model.num_parameters(only_trainable=True) > _MAX_TRAINABLE)
    )
    return _WORKERS if parallel else 1


def map_on_workers(work: Callable[[Share], Result], shares: Sequence[Share]) -> list[Result]:
    """Run `work` on all `shares` in parallel. Each worker's share is fixed, so results do not depend on timing."""
    if len(shares) == 1:
        return [work(shares[0])]
    workers = _workers_of_this_thread(torch.get_num_threads())
    autocast = partial(torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
    work = torch.inference_mode()(work) if torch.is_inference_mode_enabled() else work
    futures = [worker.submit(autocast()(work), share) for worker, share in zip(workers, shares, strict=True)]
    wait(futures)
    return [future.result() for future in futures]


def close_workers() -> None:
    """Shut down the calling thread's worker threads."""
    for worker in vars(_thread_state).pop("workers", ()):
        worker.shutdown()
    _thread_state.key = None


def _workers_of_this_thread(threads: int) -> list[ThreadPoolExecutor]:
    """Return long-lived workers, which reuse the memory they free. New threads would swap heaps, and grow both."""
    if getattr(_thread_state, "key", None) != (threads, os.getpid()):
        _thread_state.key = (threads, os.getpid())
        _thread_state.workers = [ThreadPoolExecutor(1, "sprout-worker") for _ in range(_WORKERS)]
        for worker in _thread_state.workers:
            worker.submit(_use_threads, threads // _WORKERS).result()
        torch.set_num_threads(threads)  # the workers' calls also changed the default for new threads
    return _thread_state.workers


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread takes the default on first use, which must not come after our setting
    torch.set_num_threads(count)
