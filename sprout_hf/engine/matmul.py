"""Float32 linear layers through oneDNN, on the CPUs where PyTorch's default library is slow.

MKL uses AVX-512 only on Intel's processors. On AMD's, oneDNN does, and runs the same matmuls 1.5 to 2 times as fast.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_MIN_ROWS = 16  # with fewer, reading the weights takes the time
_PACKED_ROWS = 128
_PACKED_PARAMETERS = 10_000_000  # with fewer, a call of oneDNN takes longer than its matmul


@cache
def prefers_onednn() -> bool:
    """Decided by the processor and never by a timing, so that a machine always gives the same bits."""
    processor = torch.cpu.get_capabilities()
    amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs = onednn_linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return for_inputs, None
        inputs, gradient = inputs.flatten(0, -2).T, gradient.flatten(0, -2).T
        # The first argument is copied into rows, so it should be the smaller.
        wide = len(gradient) > len(inputs)
        return for_inputs, onednn_linear(inputs, gradient).T if wide else onednn_linear(gradient, inputs)


class _OneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is torch.nn.functional.linear and not kwargs:
            inputs, weight, *bias = args
            if not any(map(torch.is_tensor, bias)) and inputs.dtype == weight.dtype == torch.float32 and inputs.numel():
                return _Linear.apply(inputs, weight)
        return func(*args, **kwargs or {})


def frozen_linear(weight: Tensor, bias: Tensor | None, model_parameters: int) -> Callable[[Tensor], Tensor]:
    """For decoding a few rows, where rearranging the weights for each call takes as long as the matmul."""
    able = torch.cpu.get_capabilities().get("avx512_f", False) and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    if able and model_parameters >= _PACKED_PARAMETERS:
        return partial(onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_ROWS), bias=bias)
    columns = weight.T.contiguous()
    return partial(torch.mm, mat2=columns) if bias is None else partial(torch.addmm, bias, mat2=columns)


def fast_matmul(model: PreTrainedModel, rows: int) -> AbstractContextManager:
    """For one forward pass over `rows` tokens. Its backward pass may come after the block."""
    suits = rows >= _MIN_ROWS and model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    # A checkpointed layer runs again outside the block, and must then save the same tensors.
    return _OneDNN() if suits and prefers_onednn() and not model.is_activation_checkpointing else nullcontext()
