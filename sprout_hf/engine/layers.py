"""Run a model's layers on a CPU, over tokens that lie end to end. Training and decoding share this code."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from sprout_hf.engine.attention import Attend
from sprout_hf.engine.families import family_of
from sprout_hf.engine.linear import fast_matmul, linear
from sprout_hf.engine.trainable_tokens import TokenLayer
from sprout_hf.model.modeling_sprout import rotate

_CLASS_SUFFIXES = ("Model", "TextModel", "DecoderLayer", "Attention", "MLP", "RMSNorm")


def module_states(model: PreTrainedModel, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Return the last hidden states from the model's own modules, with `attend` in place of their attention."""
    no_mask = ids.new_empty((1, 1, 0, 0), dtype=torch.bool)  # a 4-D mask stops the model from building its own
    with fast_matmul(model, len(ids)):
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": no_mask}
        return model.base_model(**inputs, attend=attend, use_cache=False).last_hidden_state[0]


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


def _is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)


class Layers:
    """The layers of Llama and its relatives, computed with fewer passes over the activations than their modules make.

    Matmuls run in autocast's dtype, or else in that of the weights. The residual stream and the norms stay in float32.
    """

    def __init__(self, model: Any) -> None:
        self.backbone, self.config = model.base_model, model.config
        self.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else model.dtype
        self.is_gemma = self.config.model_type == "gemma3_text"
        self.window = self.config.sliding_window if self.config.model_type == "mistral" else None
        self._projection = cache(lambda layer: _projection(model, layer))

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend, last: tuple[Tensor, Attend] | None = None
    ) -> Tensor:
        """Return the last hidden states.

        `last` holds the only rows whose states are wanted, and the attention for them. The last layer then computes
        only keys and values for the other rows.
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
            key, value = self._heads(attention, "k", normed, rotation), self._heads(attention, "v", normed, None)
            if last and index == len(backbone.layers) - 1:
                rows, attend = last
                hidden, normed = hidden.index_select(0, rows), normed.index_select(0, rows)
                rotation = None if rotation is None else rotation[:, rows]
            query = self._heads(attention, "q", normed, rotation)
            scale = getattr(attention, "scaling", attention.head_dim**-0.5)
            mixed = attend(index, query, key, value, scale, getattr(attention, "sliding_window", self.window))
            update = project(attention.o_proj, mixed.flatten(1).to(self.dtype))
            if self.is_gemma:  # it has a norm after each block, as well as before
                hidden = hidden + norm(layer.post_attention_layernorm, update)
                normed = norm(layer.pre_feedforward_layernorm, hidden).to(self.dtype)
            else:
                hidden = hidden + update
                normed = norm(layer.post_attention_layernorm, hidden).to(self.dtype)
            gate = getattr(mlp, "act_fn", silu)(project(mlp.gate_proj, normed))
            update = project(mlp.down_proj, gate * project(mlp.up_proj, normed))
            hidden = hidden + (norm(layer.post_feedforward_layernorm, update) if self.is_gemma else update)
        return norm(backbone.norm, hidden).to(self.dtype)

    def _project(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        return self._projection(layer)(inputs)

    def _heads(self, attention: Any, name: str, normed: Tensor, rotation: Tensor | None) -> Tensor:
        """Return the queries, keys or values, as `name` says, in the shape (rows, heads, head_dim)."""
        states = (
            self._project(getattr(attention, f"{name}_proj"), normed).float().unflatten(1, (-1, attention.head_dim))
        )
        norm = attention._modules.get(f"{name}_norm")
        if norm:
            states = self._norm(norm, states.flatten(0, 1)).view(states.shape)
        return states if rotation is None else rotate(states, rotation)

    def _norm(self, module: Any, states: Tensor) -> Tensor:
        weight = module.weight.float()
        return _RMSNorm.apply(states.float(), weight + 1 if self.is_gemma else weight, self.config.rms_norm_eps)

    def _rotation(self, positions: Tensor, layer_type: str | None) -> Tensor | None:
        """Return RoPE's cosines and signed sines, in the shape (2, rows, 1, head_dim)."""
        rotary = self.backbone.rotary_emb
        if rotary is None or self.config.model_type == "sprout":
            return None if rotary is None else rotary(positions)
        cos, sin = rotary(torch.empty(0), positions[:, None], *filter(None, [layer_type]))
        first, second = sin.chunk(2, -1)
        return torch.stack([cos, torch.cat([-first, second], -1)])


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


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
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
