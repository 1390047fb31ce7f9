"""Linear layers with int8 weights and inputs, for inference on an x86 CPU. oneDNN does the matmul.

A few channels of a language model's activations are far larger than the others, and would use up int8's range. So the
inputs and the weights are both rotated by a block Hadamard matrix, which spreads those channels and keeps the product.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from sprout_hf.engine.linear import linear

BLOCK = 32  # a larger block rounds a little better, and its rotation takes longer in proportion
_MANY_BLOCKS = 2048  # for fewer, calling oneDNN takes longer than the rotation
_ZERO = 128  # oneDNN takes unsigned inputs


def has_int8_matmul() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and hasattr(torch.ops.onednn, "qlinear_pointwise")


class Int8Linear:
    """Computes several `layers` that take the same input, in one matmul. Each row of the input has its own scale."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.sizes = [layer.out_features for layer in layers]
        weight = _rotated(torch.cat([layer.weight.detach() for layer in layers]))
        self.scales = _largest(weight)[:, 0] / _largest_weight()
        self.weight = torch.ops.onednn.qlinear_prepack(weight.div_(self.scales[:, None]).round_().to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        self.bias = torch.cat([*biases]) if any(layer.bias is not None for layer in layers) else None

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        rotated = _rotated(inputs)
        largest = _largest(rotated)
        # The cast rounds down. NumPy's is vectorised, and PyTorch's is not.
        rounded = torch.from_numpy(rotated.div_(largest / 127).add_(_ZERO + 0.5).numpy().astype(np.uint8))
        outputs = _matmul(rounded, self.weight, self.scales, self.zeros).mul_(largest)
        return (outputs if self.bias is None else outputs.add_(self.bias)).split_with_sizes(self.sizes, 1)


def _matmul(inputs: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise.default(
        inputs, 1 / 127, _ZERO, weight, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-20)


def _rotated(rows: Tensor) -> Tensor:
    blocks = rows.reshape(-1, BLOCK)
    return (linear(blocks, _hadamard()) if blocks.shape[0] >= _MANY_BLOCKS else blocks.mm(_hadamard())).view(rows.shape)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
    return torch.tensor(signs) / math.sqrt(BLOCK)


@cache
def _largest_weight() -> int:
    """Without VNNI, oneDNN adds two products in 16 bits. That saturates unless the weights keep to 7 bits."""
    weight = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    inputs = torch.full((64, 64), _ZERO + 127, dtype=torch.uint8)
    product = _matmul(inputs, weight, torch.ones(64), torch.zeros(64, dtype=torch.int64))
    return 127 if torch.allclose(product, torch.tensor(64 * 127.0)) else 63
