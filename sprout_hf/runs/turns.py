"""Training in a thread of an application, which may have other trainers and uses for chance.

`Trainer` keeps its random stream and accelerate's state in the process. So a run puts its own there only while it has
the turn, and hands the turn back after each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from sprout_hf.guest import TURN

_SHARED = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]


class Turns:
    def __init__(self) -> None:
        self._states: list[dict] = [{} for _ in _SHARED]
        self._stream, self._gpu_streams = torch.Generator().get_state(), _gpu_streams()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def handed_back(self) -> Iterator[None]:
        self._give()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        TURN.acquire()
        self._swap()

    def _give(self) -> None:
        self._swap()
        TURN.release()

    def _swap(self) -> None:
        for index, shared in enumerate(_SHARED):
            self._states[index], mine = dict(shared), self._states[index]
            shared.clear()
            shared.update(mine)
        self._stream, stream = torch.get_rng_state(), self._stream
        torch.set_rng_state(stream)
        self._gpu_streams, streams = _gpu_streams(), self._gpu_streams
        torch.cuda.set_rng_state_all(streams)


def _gpu_streams() -> list[torch.Tensor]:
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
