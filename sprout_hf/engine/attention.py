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
    with fast_matmul(model, input_ids.numel()):
        return model.base_model(**backbone_inputs(attend, input_ids, position_ids), use_cache=False).last_hidden_state


def backbone_inputs(attend: Attend, input_ids: Tensor, position_ids: Tensor) -> dict[str, Tensor | Attend]:
    no_mask = input_ids.new_empty((1, 1, 0, 0), dtype=torch.bool)  # a 4-D mask stops the model from building its own
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": no_mask, "attend": attend}


def has_flash(device: torch.device) -> bool:
    """Windows' builds have none, whatever the GPU."""
    built_in = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built_in and torch.cuda.get_device_capability(device) >= (8, 0)


def flatten(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Tensor:
    """`sequences` end to end, as a batch of one."""
    return torch.from_numpy(np.concatenate(sequences)).to(device)[None]


class WithinDocuments:
    """Causal attention inside each document. The lengths stay on the host, so nothing waits for the device."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        starts = [0, *accumulate(lengths)]
        self.bounds = torch.tensor(starts, dtype=torch.int32, device=device) if has_flash(device) else None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups, kind = query.shape[1] // key.shape[1], query.device.type
        options: dict = {"scale": scale, "enable_gqa": groups > 1}
        # Not the states' own type: bitsandbytes returns float32 under autocast too.
        dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else value.dtype
        if self.bounds is not None and dtype != torch.float32 and query.shape[-1] in range(8, 257, 8):
            q, k, v = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
            longest = max(self.lengths)
            flat = varlen_attn(q, k, v, self.bounds, self.bounds, longest, longest, window_size=(-1, 0), **options)
            return cast(Tensor, flat)[None]
        if groups > 1 and kind != "cpu":  # without Flash, shared heads would get the kernel whose memory is quadratic
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            options["enable_gqa"] = False
        # Split in the projections' own layout, so that the backward pass joins the gradients with one plain copy.
        documents = zip(*(states.transpose(1, 2).split(self.lengths, 1) for states in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, **options
            ).transpose(1, 2)
            for q, k, v in documents
        ]
        return torch.cat(outputs, 1)
