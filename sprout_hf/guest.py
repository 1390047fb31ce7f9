"""Sharing a process with an application: its threads, and its random state."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Held while anything of the whole process is borrowed. To load a model, Transformers swaps out methods of its classes.
TURN = threading.RLock()


@contextmanager
def own_torch_randomness(seed: int | None = None) -> Iterator[None]:
    """What the block seeds or draws leaves no trace."""
    with TURN, torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        if seed is not None:
            torch.manual_seed(seed)
        yield


@contextmanager
def own_python_randomness() -> Iterator[None]:
    with TURN:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
