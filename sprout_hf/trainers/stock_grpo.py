"""TRL's `GRPOTrainer`, imported without bitsandbytes, whose import on some CPUs asks the Hub for a kernel."""

from importlib import import_module

import transformers

from sprout_hf.overriding import overriding

with overriding(transformers, is_bitsandbytes_available=lambda: False):
    from trl import GRPOTrainer
    from trl.generation import vllm_generation

__all__ = ["GRPOTrainer"]


def _import_if_available() -> bool:
    if available := transformers.is_bitsandbytes_available():
        vllm_generation.bnb = import_module("bitsandbytes")
    return available


vllm_generation.is_bitsandbytes_available = _import_if_available  # its code for vLLM asks before each use
