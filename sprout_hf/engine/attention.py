"""Attention over documents that lie end to end, plugged into any Llama-style model through Transformers' interface."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sprout_hf.engine.matmul import fast_matmul
from sprout_hf.loading.models import CausalLM, without_peft

# (layer, query, key, value, scale), each (batch, heads, length, head_dim), to (batch, length, heads, head_dim)
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

_NAME = "sprout_unpadded"
# In these, tokens meet only in plain softmax attention, so replacing it isolates documents. Each one is tested.
LLAMA_STYLE = ("sprout", "llama", "mistral", "qwen2", "qwen3", "olmo2", "granite", "smollm3")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    attend: Attend | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attend is None:  # an ordinary call, such as `generate`
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    return attend(module.layer_idx, query, key, value, kwargs["scaling"]), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def unsupported(model: CausalLM) -> str | None:
    """Why `model` cannot take this attention, if it cannot."""
    config = model.config
    if config.model_type not in LLAMA_STYLE:
        return f"the architecture {config.model_type}"
    if config._attn_implementation not in (_NAME, "sdpa"):
        return f"the attention implementation {config._attn_implementation}"
    if getattr(config, "sliding_window", None):
        return "sliding-window attention"
    if getattr(config, "attention_dropout", 0):
        return "attention dropout"
    if (rope := (getattr(config, "rope_parameters", None) or {}).get("rope_type")) in ("dynamic", "longrope"):
        return f"{rope} RoPE, which depends on the longest row of a batch"
    return None


def enable_unpadded(model: CausalLM) -> bool:
    """Switch `model` to this attention if it can take it, and say whether it has it. Ordinary calls are unchanged."""
    if model.config._attn_implementation != _NAME and not unsupported(model):
        model.set_attn_implementation(_NAME)
    return model.config._attn_implementation == _NAME


def hidden_states(model: CausalLM, attend: Attend, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    """What the head reads, with `attend` in place of the model's attention."""
    model = without_peft(model)
    no_mask = input_ids.new_empty((1, 1, 0, 0), dtype=torch.bool)  # a 4-D mask stops the model from building its own
    with fast_matmul(model, input_ids.numel()):
        return model.base_model(
            input_ids=input_ids, position_ids=position_ids, attention_mask=no_mask, use_cache=False, attend=attend
        ).last_hidden_state


def flatten(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Tensor:
    """`sequences` end to end, as a batch of one."""
    return torch.from_numpy(np.concatenate(sequences)).to(device)[None]


class WithinDocuments:
    """Causal attention inside each document. The lengths stay on the host, so nothing waits for the device."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        has_flash = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device) if has_flash else None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        options: dict = {"scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
        if self.bounds is not None and value.dtype != torch.float32 and query.shape[-1] % 8 == 0:
            q, k, v = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
            longest = max(self.lengths)
            flat = varlen_attn(q, k, v, self.bounds, self.bounds, longest, longest, window_size=(-1, 0), **options)
            return cast(Tensor, flat)[None]
        # Split in the projections' own layout, so that the backward pass joins the gradients with one plain copy.
        documents = zip(*(states.transpose(1, 2).split(self.lengths, 1) for states in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, **options
            ).transpose(1, 2)
            for q, k, v in documents
        ]
        return torch.cat(outputs, 1)
