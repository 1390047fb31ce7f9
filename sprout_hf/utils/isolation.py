"""Change a process's state for one block, so that an application which embeds the package keeps its own."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType

import numpy as np
import psutil
import torch

# Held while global state is changed: the RNGs, or the methods that Transformers swaps out while it loads a model.
PROCESS_LOCK = threading.RLock()

_BITSANDBYTES_CHECKS = ("is_bitsandbytes_available", "is_bnb_available", "is_bnb_4bit_available")


@contextmanager
def overriding(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes or methods of one instance, and put back what it had."""
    state = vars(target)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        state.update(before)
        for name in attributes.keys() - before.keys():
            del state[name]


@contextmanager
def hiding_bitsandbytes(*modules: ModuleType) -> Iterator[None]:
    """Tell these modules that bitsandbytes is absent, since on some CPUs its import asks the Hub for a kernel."""
    with ExitStack() as stack:
        for module in modules:
            checks = [name for name in _BITSANDBYTES_CHECKS if hasattr(module, name)]
            stack.enter_context(overriding(module, **dict.fromkeys(checks, lambda: False)))
        yield


@contextmanager
def fork_torch_rng(seed: int | None = None) -> Iterator[None]:
    """Restore PyTorch's RNG state after the block, which starts from `seed` if one is given."""
    with PROCESS_LOCK, torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        if seed is not None:
            torch.manual_seed(seed)
        yield


@contextmanager
def fork_python_rng() -> Iterator[None]:
    """Restore the RNG state of Python and NumPy after the block."""
    with PROCESS_LOCK:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def accelerate_launcher() -> psutil.Process | None:
    """Return the parent process, if it is `accelerate launch`."""
    with suppress(psutil.Error, AttributeError):
        parent = psutil.Process().parent()
        command = " ".join(parent.cmdline()[:4])
        if "accelerate" in command and "launch" in command:
            return parent
    return None
