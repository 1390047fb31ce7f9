"""Where a model runs, and in which type."""

from dataclasses import dataclass
from typing import Literal

import torch
from transformers import PreTrainedConfig

from sprout_hf.errors import SproutError
from sprout_hf.options import option

_WORTH_MPS = 100_000_000  # parameters


@dataclass(frozen=True)
class Placement:
    device: str | None = option(None, "cpu, cuda, cuda:N or mps. By default the best for this machine and model.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = option(
        None, "auto is the type of the saved weights. By default bfloat16 on a GPU that has it, and else float32."
    )

    def __post_init__(self) -> None:
        require_device(self.device)
        if self.dtype not in (None, "auto", "float32", "bfloat16", "float16"):
            raise SproutError(f"dtype is auto, float32, bfloat16 or float16, not {self.dtype!r}")


def best_device(config: PreTrainedConfig | None = None) -> str:
    """MPS compiles and keeps a graph for each new shape, and no two batches have the same. Only a large model gains."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and not (config and _is_small(config)) else "cpu"


def has_bfloat16(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def require_device(name: str | None) -> None:
    present = ["cpu", *["mps"] * torch.backends.mps.is_available()]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name is not None and str(name) not in present:
        raise SproutError(f"this machine has no device {name!r}, only: {', '.join(present)}")


def _is_small(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    return 0 < width * (12 * width * depth + text.vocab_size) < _WORTH_MPS
