"""What this machine offers: its best device, bfloat16 instructions and spare memory."""

import logging
import shutil
from functools import cache

import psutil
import torch
from transformers import PreTrainedConfig

from sprout_hf.errors import SproutError

logger = logging.getLogger(__name__)


_WORTH_MPS = 100_000_000  # a model with fewer parameters gains nothing from MPS
_LARGEST_FOR_INT8 = 10**9
_MATMUL_BOUND_WIDTH = 512  # a narrower model spends too little of its time in matmuls


def best_device(config: PreTrainedConfig | None = None) -> str:
    """Return the default device. Only a large model gains from MPS, which compiles a graph for each batch's shape."""
    if torch.cuda.is_available():
        return "cuda"
    _warn_of_idle_gpu()
    return "mps" if torch.backends.mps.is_available() and not (config and _is_small(config)) else "cpu"


@cache
def _warn_of_idle_gpu() -> None:
    if torch.version.cuda is None and shutil.which("nvidia-smi"):  # on Windows, pip installs such a build
        logger.warning(
            "Note: this PyTorch cannot use the NVIDIA GPU; install a CUDA build from pytorch.org/get-started."
        )


def gpu_has_bfloat16(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def gains_from_bfloat16(config: PreTrainedConfig) -> bool:
    """Return whether this CPU runs the model clearly faster in bfloat16. Only x86 processors have been measured."""
    is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _MATMUL_BOUND_WIDTH
    return is_wide and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def spare_memory(device: torch.device) -> int:
    """Return how many bytes a cache or a micro-batch may take: a quarter of a CPU's memory, or of a GPU's free one."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 4
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 4
    return psutil.virtual_memory().total // 4  # not what is free, so that the same job always has the same batches


def require_device(name: str | None) -> None:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name is not None and str(name) not in present:
        raise SproutError(f"this machine has no device {name!r}, only: {', '.join(present)}")


def gains_from_int8(config: PreTrainedConfig) -> bool:
    """Return whether int8 is worth it on a CPU. A large model lacks room for the float32 weights beside it."""
    is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _MATMUL_BOUND_WIDTH
    return is_wide and _is_small(config, _LARGEST_FOR_INT8) and not hasattr(config, "quantization_config")


def _is_small(config: PreTrainedConfig, limit: int = _WORTH_MPS) -> bool:
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    return 0 < width * (12 * width * depth + text.vocab_size) < limit
