"""Run micro-batches side by side on a CPU.

A small model's operations are too short to share well between threads, so two micro-batches on half of the threads
each finish sooner than one after the other on all of them.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from sprout_hf.loading.models import CausalLM

Share = TypeVar("Share")
Result = TypeVar("Result")

_LANES = 2
_MAX_TRAINABLE = 200_000_000  # the second lane holds gradients of its own

_own = threading.local()


def count_lanes(model: CausalLM) -> int:
    suits = (
        model.device.type == "cpu"
        and torch.get_num_threads() % _LANES == 0
        and not torch.distributed.is_initialized()  # ranks already share the cores
        and not getattr(model, "is_quantized", False)  # bitsandbytes keeps state on its layers
        # Lanes would draw from one random stream in no fixed order.
        and not any(isinstance(module, nn.Dropout) and module.training and module.p for module in model.modules())
        and sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) <= _MAX_TRAINABLE
    )
    return _LANES if suits else 1


def in_lanes(work: Callable[[Share], Result], shares: Sequence[Share]) -> list[Result]:
    """`work(share)` for each share at once. Each lane's share is fixed, so results do not depend on timing."""
    if len(shares) == 1:
        return [work(shares[0])]
    lanes = _lanes_of_this_thread(torch.get_num_threads())
    autocast = partial(torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
    futures = [lane.submit(autocast()(work), share) for lane, share in zip(lanes, shares, strict=True)]
    wait(futures)
    return [future.result() for future in futures]


def close_lanes() -> None:
    """End the threads that worked for this one."""
    for lane in vars(_own).pop("lanes", ()):
        lane.shutdown()
    _own.key = None


def _lanes_of_this_thread(threads: int) -> list[ThreadPoolExecutor]:
    """They last, so that each reuses the memory that it freed. New threads would swap heaps, and both would grow."""
    if getattr(_own, "key", None) != (threads, os.getpid()):
        _own.key, _own.lanes = (threads, os.getpid()), [ThreadPoolExecutor(1, "sprout-lane") for _ in range(_LANES)]
        for lane in _own.lanes:
            lane.submit(_use_threads, threads // _LANES).result()
        torch.set_num_threads(threads)  # the lanes' call also changed the default for new threads
    return _own.lanes


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread takes the default on first use, which must not come after our setting
    torch.set_num_threads(count)
