"""Run micro-batches side by side on a CPU.

A small model's operations are too short to share well between threads, so two micro-batches on half of the threads
each finish sooner than one after the other on all of them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from torch import nn

from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.loading.models import replica

Batch = TypeVar("Batch")
Result = TypeVar("Result")

LANES = 2
_MAX_TRAINABLE = 200_000_000  # the second lane holds gradients of its own


def suits_lanes(model: Any) -> bool:
    threads = torch.get_num_threads()
    return (
        model.device.type == "cpu"
        and threads % LANES == 0
        and enable_unpadded(model)
        and not getattr(model, "is_quantized", False)  # bitsandbytes keeps state on its layers
        # Lanes would draw from one random stream in no fixed order.
        and not any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
        and sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) <= _MAX_TRAINABLE
    )


class Lanes:
    """Each lane has a fixed share of the work and its own gradients, so results do not depend on timing."""

    def __init__(self, model: Any) -> None:
        self._models = [model, replica(model)]
        pairs = zip(model.parameters(), self._models[1].parameters(), strict=True)
        self._pairs = [(parameter, twin) for parameter, twin in pairs if parameter.requires_grad]
        threads = torch.get_num_threads()
        self._workers = [ThreadPoolExecutor(1, "sprout-lane") for _ in self._models]
        for worker in self._workers:
            worker.submit(_use_threads, threads // LANES).result()
        torch.set_num_threads(threads)  # the lanes' call also changed the default for new threads

    def map(self, work: Callable[[Any, Batch], Result], batches: Sequence[Batch]) -> list[Result]:
        """`work(model, batch)` for each batch. Any gradients end up summed on the real model."""
        grad_enabled = torch.is_grad_enabled()

        def run(lane: int) -> list[Result]:
            with torch.set_grad_enabled(grad_enabled):
                return [work(self._models[lane], batch) for batch in batches[lane::LANES]]

        futures = [worker.submit(run, lane) for lane, worker in enumerate(self._workers)]
        wait(futures)
        for parameter, twin in self._pairs:
            if twin.grad is not None:
                parameter.grad = twin.grad if parameter.grad is None else parameter.grad.add_(twin.grad)
                twin.grad = None
        return [futures[index % LANES].result()[index // LANES] for index in range(len(batches))]

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown()


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread takes the default on first use, which must not come after our setting
    torch.set_num_threads(count)
