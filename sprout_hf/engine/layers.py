"""Run a model's layers on a CPU, over tokens that lie end to end. Training and decoding share this code."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from sprout_hf.engine.attention import Attend
from sprout_hf.engine.families import family_of
from sprout_hf.engine.int8 import BLOCK, Int8Linear, has_int8_matmul
from sprout_hf.engine.linear import fast_matmul, linear
from sprout_hf.engine.trainable_tokens import TokenLayer
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.model.modeling_sprout import rotate

_CLASS_SUFFIXES = ("Model", "TextModel", "DecoderLayer", "Attention", "MLP", "RMSNorm")


def module_states(
    model: PreTrainedModel, ids: Tensor, positions: Tensor, attend: Attend, last: tuple[Tensor, Attend] | None = None
) -> Tensor:
    """Return the last hidden states from the model's own modules, with `attend` in place of their attention."""
    no_mask = ids.new_empty((1, 1, 0, 0), dtype=torch.bool)  # a 4-D mask stops the model from building its own
    with fast_matmul(model, len(ids)):
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": no_mask}
        states = model.base_model(**inputs, attend=attend, use_cache=False).last_hidden_state[0]
    return states if last is None else states[last[0]]


def has_stock_layers(model: Any) -> bool:
    """Return whether `Layers` computes this model. It does not if a module is replaced, hooked or patched."""
    prefix = family_of(model.config.model_type).class_prefix
    if not prefix:
        return False
    backbone, names = model.base_model, {prefix + suffix for suffix in _CLASS_SUFFIXES}
    modules = [backbone, backbone.norm]
    for layer in backbone.layers:
        norms = (module for name, module in layer.self_attn.named_children() if name.endswith("norm"))
        modules += [layer, *layer.children(), *norms]
    return all(type(module).__name__ in names and _is_untouched(module) for module in modules)


def has_int8_form(model: CausalLM) -> bool:
    """Return whether `Layers` can compute this model in int8: that needs plain float32 matrices, in whole blocks."""
    matrices = [module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))]
    are_plain = all(type(own) is nn.Linear and own.in_features % BLOCK == 0 for own in matrices)
    return has_int8_matmul() and model.dtype == torch.float32 and are_plain and has_stock_layers(model)


def _is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)


class Layers:
    """The layers of Llama and its relatives, computed with fewer passes over the activations than their modules make.

    Matmuls run in autocast's dtype, or else in that of the weights. The residual stream and the norms stay in float32.
    With `int8`, they run on rounded copies of the weights, and have no gradient.
    """

    def __init__(self, model: Any, int8: bool = False) -> None:
        self.backbone, self.config = model.base_model, model.config
        self.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else model.dtype
        self._eps = self.config.rms_norm_eps
        self.is_gemma = self.config.model_type == "gemma3_text"
        self.window = self.config.sliding_window if self.config.model_type == "mistral" else None
        self._projections = cache(lambda layers: Int8Linear(layers) if int8 else _projections(model, layers))

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend, last: tuple[Tensor, Attend] | None = None
    ) -> Tensor:
        """Return the last hidden states.

        `last` holds the only rows whose states are wanted, and the attention for them. The last layer then takes the
        other rows no further than their keys and values.
        """
        backbone, norm, project = self.backbone, self._norm, self._project
        hidden = TokenLayer(backbone.embed_tokens).embed(ids)
        if backbone.rotary_emb is None:
            hidden = hidden + backbone.embed_positions(positions)
        rotations = cache(lambda layer_type: self._rotation(positions, layer_type))
        for index, layer in enumerate(backbone.layers):
            attention, mlp = layer.self_attn, layer.mlp
            rotation = rotations(attention.layer_type if self.is_gemma else None)
            rotation = rotation if getattr(attention, "use_rope", True) else None
            normed = norm(layer.input_layernorm, hidden).to(self.dtype)
            key, value, query = project(normed, attention.k_proj, attention.v_proj, attention.q_proj)
            key, value = self._heads(attention, "k", key, rotation), self._heads(attention, "v", value, None)
            if last and index == len(backbone.layers) - 1:
                rows, attend = last
                hidden, query = hidden.index_select(0, rows), query.index_select(0, rows)
                rotation = None if rotation is None else rotation[:, rows]
            query = self._heads(attention, "q", query, rotation)
            scale = getattr(attention, "scaling", attention.head_dim**-0.5)
            mixed = attend(index, query, key, value, scale, getattr(attention, "sliding_window", self.window))
            (update,) = project(mixed.flatten(1).to(self.dtype), attention.o_proj)
            if self.is_gemma:  # it has a norm after each block, as well as before
                hidden = hidden + norm(layer.post_attention_layernorm, update)
                normed = norm(layer.pre_feedforward_layernorm, hidden).to(self.dtype)
            else:
                hidden = hidden + update
                normed = norm(layer.post_attention_layernorm, hidden).to(self.dtype)
            gate, up = project(normed, mlp.gate_proj, mlp.up_proj)
            (update,) = project(getattr(mlp, "act_fn", silu)(gate) * up, mlp.down_proj)
            hidden = hidden + (norm(layer.post_feedforward_layernorm, update) if self.is_gemma else update)
        return norm(backbone.norm, hidden).to(self.dtype)

    def _project(self, inputs: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
        return self._projections(layers)(inputs)

    def _heads(self, attention: Any, name: str, projected: Tensor, rotation: Tensor | None) -> Tensor:
        """Return the queries, keys or values, as `name` says, in the shape (rows, heads, head_dim)."""
        states = projected.float().view(len(projected), -1, attention.head_dim)
        norm = attention._modules.get(f"{name}_norm")
        if norm:
            states = self._norm(norm, states.flatten(0, 1)).view(states.shape)
        return states if rotation is None else rotate(states, rotation)

    def _norm(self, module: Any, states: Tensor) -> Tensor:
        weight = module.weight.float()
        norm: Callable[[Tensor, Tensor, float], Tensor] = _RMSNorm.apply if torch.is_grad_enabled() else _rms_norm
        return norm(states.float(), weight + 1 if self.is_gemma else weight, self._eps)

    def _rotation(self, positions: Tensor, layer_type: str | None) -> Tensor | None:
        """Return RoPE's cosines and signed sines, in the shape (2, rows, 1, head_dim)."""
        rotary = self.backbone.rotary_emb
        if rotary is None or self.config.model_type == "sprout":
            return None if rotary is None else rotary(positions)
        cos, sin = rotary(torch.empty(0), positions[:, None], *filter(None, [layer_type]))
        first, second = sin.chunk(2, -1)
        return torch.stack([cos, torch.cat([-first, second], -1)])


def _projections(model: PreTrainedModel, layers: Sequence[nn.Module]) -> Callable[[Tensor], Sequence[Tensor]]:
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
        if layer.merged or layer.lora_variant or any(layer.lora_bias.values()) or not _is_untouched(layer):
            return through_module
        base = layer.base_layer
        names = [name for name in layer.active_adapters if name in layer.lora_A and not layer.disable_adapters]
        adapters = [
            (layer.lora_dropout[n], layer.lora_A[n].weight, layer.lora_B[n].weight, layer.scaling[n]) for n in names
        ]
    if type(base) is not nn.Linear or not _is_untouched(base):
        return through_module
    weight, bias = base.weight, base.bias

    def project(inputs: Tensor) -> Tensor:
        outputs = linear(inputs, weight, bias)
        for dropout, down, up, scaling in adapters:
            outputs.addmm_(linear(dropout(inputs), down), up.T.to(outputs.dtype), alpha=scaling)
        return outputs

    return project


def _rms_scale(inputs: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(inputs.shape[1]).add_(eps).rsqrt_()


def _rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (inputs * _rms_scale(inputs, eps)).mul_(weight)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _rms_scale(inputs, eps)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Use LayerNorm's kernel, the only fused one on a CPU, with a mean of zero, and cancel the mean's term."""
        inputs, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        grad_inputs.add_(grad_output.mv(weight)[:, None].mul_(scale), alpha=1 / len(weight))
        return grad_inputs, grad_weight, None
