"""Recognise a model whose layers are exactly Llama's, so that the engine may run their parts itself."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_FAMILIES = {"sprout": "Sprout", "llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}


def is_llama_shaped(model: Any) -> bool:
    """On a CPU, in float32, and with nothing hooked or patched into the modules that would be passed over."""
    config, backbone = model.config, model.base_model
    if not (family := _FAMILIES.get(config.model_type)) or getattr(config, "hidden_act", "silu") != "silu":
        return False
    parts = {backbone: "Model", backbone.norm: "RMSNorm"}
    for layer in backbone.layers:
        parts |= {layer: "DecoderLayer", layer.self_attn: "Attention", layer.mlp: "MLP"}
        parts |= {layer.input_layernorm: "RMSNorm", layer.post_attention_layernorm: "RMSNorm"}
    stock = all(type(own).__name__ == family + kind and _is_untouched(own) for own, kind in parts.items())
    return stock and backbone.norm.weight.is_cpu and model.dtype == torch.float32


def is_plain_linear(layer: nn.Module) -> bool:
    """A linear layer, with or without ordinary LoRA."""
    if type(layer) is not lora.Linear:
        return type(layer) is nn.Linear and _is_untouched(layer)
    special = layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return is_plain_linear(layer.base_layer) and _is_untouched(layer) and not special


def adapters_of(layer: Any) -> list[str]:
    """Those that a plain linear layer applies."""
    enabled = type(layer) is lora.Linear and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if enabled else []


def embed(backbone: Any, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    """The first hidden states of these rows, and their rotation: cosines and signed sines, (2, rows, 1, head_dim)."""
    hidden = backbone.embed_tokens(ids)
    if backbone.rotary_emb is None:
        return hidden + backbone.embed_positions(positions), None
    if backbone.config.model_type == "sprout":
        return hidden, backbone.rotary_emb(positions)
    cos, sin = backbone.rotary_emb(hidden, positions[:, None])
    first, second = sin.chunk(2, -1)
    return hidden, torch.stack([cos, torch.cat([-first, second], -1)])


def _is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)
