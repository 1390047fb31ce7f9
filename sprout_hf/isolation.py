"""Change a process's state for one block, so that an application which embeds the package keeps its own."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Held while anything of the whole process is borrowed. To load a model, Transformers swaps out methods of its classes.
PROCESS_LOCK = threading.RLock()


@contextmanager
def overriding(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes or methods of one instance, and put back what it had."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)
        for name in attributes.keys() - before.keys():
            del own[name]


@contextmanager
def fork_torch_rng(seed: int | None = None) -> Iterator[None]:
    """What the block seeds or draws leaves no trace."""
    with PROCESS_LOCK, torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        if seed is not None:
            torch.manual_seed(seed)
        yield


@contextmanager
def fork_python_rng() -> Iterator[None]:
    with PROCESS_LOCK:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
