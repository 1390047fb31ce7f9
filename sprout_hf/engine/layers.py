"""Run a model's layers on a CPU, over tokens that lie end to end. Training and decoding share this code."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from sprout_hf.engine.attention import Attend
from sprout_hf.engine.families import family_of
from sprout_hf.engine.int8 import BLOCK, has_int8_matmul
from sprout_hf.engine.linear import fast_matmul
from sprout_hf.engine.projections import MakeProjections, exact_projections, is_plain_linear, is_untouched
from sprout_hf.engine.trainable_tokens import TokenLayer
from sprout_hf.loading.inspection import CausalLM

_CLASS_SUFFIXES = ("Model", "TextModel", "DecoderLayer", "Attention", "MLP", "RMSNorm")

_Rotation = Sequence[Tensor]  # RoPE's cosines and signed sines, each in the shape (tokens, 1, head_dim)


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
    return all(type(module).__name__ in names and is_untouched(module) for module in modules)


def has_int8_form(model: CausalLM) -> bool:
    """Return whether `Layers` can compute this model in int8: that needs plain float32 matrices, in whole blocks."""
    matrices = [module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))]
    are_plain = all(is_plain_linear(own) and own.in_features % BLOCK == 0 for own in matrices)
    return has_int8_matmul() and model.dtype == torch.float32 and are_plain and has_stock_layers(model)


class Layers:
    """The layers of Llama and its relatives, computed with fewer passes over the activations than their modules make.

    Matmuls run in autocast's dtype, or else in that of the weights. The residual stream and the norms stay in float32.
    `make_projections` may replace the linear layers, such as by int8 ones. This object holds values from when it was
    built, so build it again when the weights, the adapters, autocast or inference mode change.
    """

    def __init__(self, model: Any, make_projections: MakeProjections | None = None) -> None:
        self.backbone, self.config = model.base_model, model.config
        self.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else model.dtype
        make_projections = make_projections or partial(exact_projections, model)
        self.layers = [_Layer(self.config, layer, make_projections, self.dtype) for layer in self.backbone.layers]
        self.final_norm = _norm(self.config, self.backbone.norm)

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend, last: tuple[Tensor, Attend] | None = None
    ) -> Tensor:
        """Return the last hidden states.

        `last` holds the only tokens whose states are wanted, and the attention for them. The last layer then takes the
        other tokens no further than their keys and values.
        """
        hidden = TokenLayer(self.backbone.embed_tokens).embed(ids)
        if self.backbone.rotary_emb is None:
            hidden = hidden + self.backbone.embed_positions(positions)
        rotations = cache(lambda layer_type: self._rotation(positions, layer_type))
        for index, layer in enumerate(self.layers):
            wanted, own_attend = last if last and index == len(self.layers) - 1 else (None, attend)
            rotation = rotations(layer.rope_type) if layer.uses_rope else None
            hidden = layer(hidden, rotation, partial(own_attend, index), wanted)
        return self.final_norm(hidden).to(self.dtype)

    def _rotation(self, positions: Tensor, layer_type: str | None) -> _Rotation | None:
        rotary = self.backbone.rotary_emb
        if rotary is None:
            return None
        if self.config.model_type == "sprout":
            return rotary(positions).float().unbind()
        cos, sin = rotary(torch.empty(0), positions[:, None], *filter(None, [layer_type]))
        first, second = sin.chunk(2, -1)
        return cos, torch.cat([-first, second], -1)


class _Layer:
    """One decoder layer. Its submodules are looked up once, since in a tiny model that costs as much as the math."""

    def __init__(self, config: Any, layer: Any, make: MakeProjections, dtype: torch.dtype) -> None:
        attention, mlp, is_gemma = layer.self_attn, layer.mlp, config.model_type == "gemma3_text"
        self.dtype, self.head_dim = dtype, attention.head_dim
        self.uses_rope = getattr(attention, "use_rope", True)
        self.rope_type = attention.layer_type if is_gemma else None
        self.scale = getattr(attention, "scaling", attention.head_dim**-0.5)
        window = config.sliding_window if config.model_type == "mistral" else None
        self.window = getattr(attention, "sliding_window", window)

        self.attention_in = make([attention.k_proj, attention.v_proj, attention.q_proj])
        self.attention_out = make([attention.o_proj])
        self.mlp_in, self.mlp_out = make([mlp.gate_proj, mlp.up_proj]), make([mlp.down_proj])
        self.activation = getattr(mlp, "act_fn", silu)

        norm = partial(_norm, config)
        self.norm_before_attention = norm(layer.input_layernorm)
        self.norm_before_mlp = norm(layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm)
        self.norm_after_attention = norm(layer.post_attention_layernorm if is_gemma else None)
        self.norm_after_mlp = norm(layer.post_feedforward_layernorm if is_gemma else None)
        self.query_norm, self.key_norm = (norm(getattr(attention, name, None)) for name in ("q_norm", "k_norm"))

    def __call__(
        self, hidden: Tensor, rotation: _Rotation | None, attend: Callable[..., Tensor], wanted: Tensor | None
    ) -> Tensor:
        """Return the next hidden states of all tokens, or only of those that are `wanted`."""
        key, value, query = self.attention_in(self.norm_before_attention(hidden).to(self.dtype))
        key, value = _with_rope(self.key_norm(self._heads(key)), rotation), self._heads(value)
        if wanted is not None:
            hidden, query = hidden.index_select(0, wanted), query.index_select(0, wanted)
            rotation = None if rotation is None else [part[wanted] for part in rotation]
        query = _with_rope(self.query_norm(self._heads(query)), rotation)
        mixed = attend(query, key, value, self.scale, self.window)
        (update,) = self.attention_out(mixed.flatten(1).to(self.dtype))
        hidden = hidden + self.norm_after_attention(update)
        gate, up = self.mlp_in(self.norm_before_mlp(hidden).to(self.dtype))
        (update,) = self.mlp_out(self.activation(gate) * up)
        return hidden + self.norm_after_mlp(update)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.float().view(projected.shape[0], -1, self.head_dim)


def _with_rope(heads: Tensor, rotation: _Rotation | None) -> Tensor:
    if rotation is None:
        return heads
    cos, signed_sin = rotation
    return torch.addcmul(heads * cos, heads.roll(heads.shape[2] // 2, 2), signed_sin)


def _norm(config: Any, module: Any) -> Callable[[Tensor], Tensor]:
    """Return what this RMSNorm `module` computes, in float32. Without a module, the states stay as they are."""
    if module is None:
        return lambda states: states
    weight, eps = module.weight.float(), config.rms_norm_eps
    weight = weight + 1 if config.model_type == "gemma3_text" else weight
    if not torch.is_inference_mode_enabled():
        return lambda states: _RMSNorm.apply(states.float().flatten(0, -2), weight, eps).view(states.shape)
    # For decoding, this takes only four operations: x / rms(x) = x * sqrt(n) / hypot(|x|, sqrt(n * eps)).
    floor, weight = torch.tensor(math.sqrt(len(weight) * eps)), weight * math.sqrt(len(weight))

    def norm(states: Tensor) -> Tensor:
        states = states.float()
        return states.div(torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(floor)).mul_(weight)

    return norm


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(inputs.shape[1]).add_(eps).rsqrt_()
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
