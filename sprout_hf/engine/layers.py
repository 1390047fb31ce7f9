"""The layers of a Llama-shaped model over a `PrefixTree`, with less work than calling them does.

The last layer gives unscored rows only keys and values, and norms and LoRA make fewer passes over the activations.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from sprout_hf.engine.llama_shape import adapters_of, embed, is_plain_linear
from sprout_hf.engine.matmul import fast_matmul, filled_up, linear
from sprout_hf.engine.prefixes import PrefixTree
from sprout_hf.engine.tree_attention import TreeAttention
from sprout_hf.model.modeling_sprout import rotate


def scored_states(model: PreTrainedModel, tree: PrefixTree) -> Tensor:
    """What the head reads at `tree.scored`, `filled_up`."""
    backbone: Any = model.base_model
    project = partial(_project, model)
    fill = partial(filled_up, width=backbone.config.hidden_size)
    hidden, rotation = embed(backbone, fill(tree.inputs), fill(tree.positions))
    attend, eps = TreeAttention(tree), backbone.config.rms_norm_eps

    def norm(module: Any, states: Tensor) -> Tensor:
        return _RMSNorm.apply(states, module.weight, eps)

    def heads(states: Tensor, turn: Tensor | None) -> Tensor:
        states = states.unflatten(1, (-1, attention.head_dim))
        return (states if turn is None else rotate(states, turn)).transpose(0, 1)[None]

    for index, layer in enumerate(backbone.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, norm(layer.input_layernorm, hidden)
        key, value = (
            heads(project(attention.k_proj, normed), rotation),
            heads(project(attention.v_proj, normed), None),
        )
        if layer is backbone.layers[-1]:
            attend = TreeAttention(tree, scored_only=True)
            rows = fill(attend.rows)
            hidden, normed = hidden.index_select(0, rows), normed.index_select(0, rows)
            rotation = None if rotation is None else rotation[:, rows]
        query = heads(project(attention.q_proj, normed), rotation)
        mixed = attend(index, query, key, value, attention.head_dim**-0.5).squeeze(0).flatten(1)
        hidden = hidden + project(attention.o_proj, mixed)
        normed = norm(layer.post_attention_layernorm, hidden)
        hidden = hidden + project(mlp.down_proj, silu(project(mlp.gate_proj, normed)) * project(mlp.up_proj, normed))
    return norm(backbone.norm, hidden.index_select(0, fill(np.searchsorted(attend.rows, tree.scored))))


def _project(model: PreTrainedModel, layer: Any, inputs: Tensor) -> Tensor:
    if not is_plain_linear(layer):
        with fast_matmul(model, len(inputs)):
            return layer(inputs)
    outputs = linear(inputs, layer.weight, layer.bias)
    for name in adapters_of(layer):
        narrow = linear(layer.lora_dropout[name](inputs), layer.lora_A[name].weight)
        outputs.addmm_(narrow, layer.lora_B[name].weight.T.to(outputs.dtype), alpha=layer.scaling[name])
    return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: nn.Parameter, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """On a CPU, only LayerNorm has a fused kernel. Given a mean of zero, it differs by the mean's own term."""
        inputs, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        for_inputs, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return for_inputs.add_(gradient.mv(weight)[:, None].mul_(scale), alpha=1 / len(weight)), for_weight, None
