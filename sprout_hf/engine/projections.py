"""The projections of `Layers`, as plain functions. Each computes one or more `nn.Linear`s that take the same input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from sprout_hf.engine.linear import fast_matmul, linear, uses_mkl_on_amd

Projections = Callable[[Tensor], Sequence[Tensor]]
MakeProjections = Callable[[Sequence[nn.Linear]], Projections]

_FEW_ROWS = 64  # with more, MKL divides a matmul among its threads well enough


def is_untouched(module: nn.Module) -> bool:
    """Return whether `module` has no hook, and the `forward` of its class."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and is_untouched(module)


def exact_projections(model: PreTrainedModel, layers: Sequence[nn.Module]) -> Projections:
    """Compute each of the `layers` from its own weights, with any LoRA."""
    projections = [_projection(model, layer) for layer in layers]
    return lambda inputs: [project(inputs) for project in projections]


def _projection(model: PreTrainedModel, layer: Any) -> Callable[[Tensor], Tensor]:
    """Return what `layer` computes. Its module is called only if it is more than a linear layer with ordinary LoRA."""

    def through_module(inputs: Tensor) -> Tensor:
        with fast_matmul(model, len(inputs)):
            return layer(inputs)

    base = layer
    adapters: list[tuple] = []
    if type(layer) is lora.Linear:
        if layer.merged or layer.lora_variant or any(layer.lora_bias.values()) or not is_untouched(layer):
            return through_module
        base = layer.base_layer
        names = [name for name in layer.active_adapters if name in layer.lora_A and not layer.disable_adapters]
        adapters = [
            (layer.lora_dropout[n], layer.lora_A[n].weight, layer.lora_B[n].weight, layer.scaling[n]) for n in names
        ]
    if not is_plain_linear(base):
        return through_module
    through_base = _bound_linear(base.weight, base.bias)

    def project(inputs: Tensor) -> Tensor:
        outputs = through_base(inputs)
        for dropout, down, up, scaling in adapters:
            outputs.addmm_(linear(dropout(inputs), down), up.T.to(outputs.dtype), alpha=scaling)
        return outputs

    return project if adapters else through_base


def _bound_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return `linear` with these weights.

    A decoding step has few rows. On AMD's processors, MKL then gains little from its threads, unless each thread has a
    matmul of its own, on a slice of the weights. Only the sampler calls this in inference mode.
    """
    whole = partial(linear, weight=weight, bias=bias)
    is_decoding = torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")
    if not (is_decoding and uses_mkl_on_amd() and weight.dtype == torch.float32 and bias is None):
        return whole
    threads = torch.get_num_threads()
    count = next((count for count in range(threads, 4 * threads) if len(weight) % count == 0), 1)
    slices = weight.unflatten(0, (count, -1)).mT

    def in_slices(inputs: Tensor) -> Tensor:
        if inputs.shape[0] > _FEW_ROWS or torch.get_num_threads() == 1:  # a worker may have only one thread
            return whole(inputs)
        return torch.bmm(inputs.expand(count, -1, -1), slices).transpose(0, 1).flatten(1)

    return in_slices
