"""Attention without padding: over sequences that lie end to end, and over sequences that share a prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sprout_hf.engine.batching import PrefixTree
from sprout_hf.engine.linear import fast_matmul
from sprout_hf.loading.models import CausalLM, without_peft

# Takes (layer, query, key, value, scale), with states of shape (batch, heads, length, head_dim).
# Returns a tensor of shape (batch, length, heads, head_dim).
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# The supported model types, each of which is tested. Their tokens interact only through plain softmax attention, so
# replacing it isolates sequences. A string means that the layers are exactly Llama's, so the engine may compute them
# itself; it is the prefix of their class names, as in `Qwen2MLP`. None means that the model's own layers always run.
LLAMA_STYLE: dict[str, str | None] = {
    "sprout": "Sprout",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": None,
    "olmo2": None,
    "granite": None,
    "smollm3": None,
}

_NAME = "sprout_unpadded"
_BLOCK = 96  # the most queries in one block of `TreeAttention`
_KEPT_KEYS = 512  # a block with more keys recomputes its weights in the backward pass, so that memory stays linear
# NumPy builds this mask because torch's `triu` would start OpenMP's threads on import, and a later fork would hang.
_FUTURE = torch.from_numpy(np.triu(np.full((_BLOCK, _BLOCK), -np.inf, np.float32), 1))[:, None]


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


def unsupported_reason(model: CausalLM) -> str | None:
    """Return the reason why `model` cannot use unpadded attention, or None if it can."""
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
    """Switch `model` to unpadded attention if possible, and return whether it has it. Ordinary calls are unchanged."""
    if model.config._attn_implementation != _NAME and not unsupported_reason(model):
        model.set_attn_implementation(_NAME)
    return model.config._attn_implementation == _NAME


def hidden_states(model: CausalLM, attend: Attend, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    """Return the last hidden states, computed with `attend` in place of the model's attention."""
    model = without_peft(model)
    with fast_matmul(model, input_ids.numel()):
        return model.base_model(**backbone_inputs(attend, input_ids, position_ids), use_cache=False).last_hidden_state


def backbone_inputs(attend: Attend, input_ids: Tensor, position_ids: Tensor) -> dict[str, Tensor | Attend]:
    no_mask = input_ids.new_empty((1, 1, 0, 0), dtype=torch.bool)  # a 4-D mask stops the model from building its own
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": no_mask, "attend": attend}


def has_flash(device: torch.device) -> bool:
    """Return whether `device` can run FlashAttention. PyTorch's Windows builds lack it, whatever the GPU."""
    built_in = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built_in and torch.cuda.get_device_capability(device) >= (8, 0)


def flatten(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Tensor:
    """Concatenate `sequences` into a batch of one row."""
    return torch.from_numpy(np.concatenate(sequences)).to(device)[None]


class PackedAttention:
    """Causal attention inside each sequence. The lengths stay on the host, so nothing waits for the device."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        starts = [0, *accumulate(lengths)]
        self.bounds = torch.tensor(starts, dtype=torch.int32, device=device) if has_flash(device) else None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups, backend = query.shape[1] // key.shape[1], query.device.type
        options: dict = {"scale": scale, "enable_gqa": groups > 1}
        # Autocast's dtype comes first, because bitsandbytes returns float32 even under autocast.
        autocast = backend != "meta" and torch.is_autocast_enabled(backend)
        dtype = torch.get_autocast_dtype(backend) if autocast else value.dtype
        if self.bounds is not None and dtype != torch.float32 and query.shape[-1] in range(8, 257, 8):
            q, k, v = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
            longest = max(self.lengths)
            flat = varlen_attn(q, k, v, self.bounds, self.bounds, longest, longest, window_size=(-1, 0), **options)
            return cast(Tensor, flat)[None]
        if groups > 1 and backend != "cpu":  # without Flash, shared heads would get a kernel with quadratic memory
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            options["enable_gqa"] = False
        # Split in the projections' own layout, so that the backward pass joins the gradients with one plain copy.
        sequences = zip(*(states.transpose(1, 2).split(self.lengths, 1) for states in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, **options
            ).transpose(1, 2)
            for q, k, v in sequences
        ]
        return torch.cat(outputs, 1)


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: int  # how many of its branch's keys the block sees; the last of them belong to its queries


@dataclass(frozen=True)
class _Branch:
    keys: slice | Tensor
    blocks: list[_Block]


class TreeAttention:
    """Causal attention over a `PrefixTree` on a CPU, computed as plain matmuls on blocks of queries.

    PyTorch's kernel needs a mask for a shared prefix, and below 512 keys it also computes all that is masked.
    With `scored_only`, a branch's queries start at its first scored row. `rows` lists the tree's rows that are queries.
    """

    def __init__(self, tree: PrefixTree, scored_only: bool = False) -> None:
        self.branches: list[_Branch] = []
        rows, count = [], 0
        for path, first in tree.branches:
            if scored_only:
                scored = np.flatnonzero(np.isin(path[first:], tree.scored, assume_unique=True))
                first += int(scored[0]) if len(scored) else len(path)
            if first >= len(path):
                continue
            ends = np.linspace(0, len(path) - first, -(-(len(path) - first) // _BLOCK) + 1).astype(int).tolist()
            blocks = [_Block(slice(count + a, count + b), first + b) for a, b in pairwise(ends)]
            unbroken = path[-1] - path[0] == len(path) - 1
            self.branches.append(_Branch(slice(path[0], path[-1] + 1) if unbroken else torch.from_numpy(path), blocks))
            rows.append(path[first:])
            count += ends[-1]
        self.rows = np.concatenate(rows) if rows else np.empty(0, int)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Compute in float32, because in bfloat16 each new shape would compile a kernel.
        with torch.autocast("cpu", enabled=False):
            states = (tensor.squeeze(0).transpose(0, 1).float() for tensor in (query, key, value))
            return _Attention.apply(*states, scale, self.branches, torch.is_grad_enabled())[None].to(value.dtype)


class _Attention(torch.autograd.Function):
    """Attention over states of shape (rows, heads, head_dim). Heads that share their keys share one matmul."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, branches: list[_Branch], keep: bool
    ) -> Tensor:
        output, kept = query.new_zeros(query.shape), []
        queries, outputs = _by_key_head(query, key).contiguous(), _by_key_head(output, key)
        for branch in branches:
            keys, values = _take(key, branch), _take(value, branch)
            for block in branch.blocks:
                weights = _weights(queries[:, block.queries], keys[:, : block.keys], scale)
                _put(outputs[:, block.queries], weights.bmm(values[:, : block.keys]))
                kept.append(weights if keep and block.keys <= _KEPT_KEYS else None)
        ctx.scale, ctx.branches = scale, branches
        ctx.save_for_backward(queries, key, value, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value, *kept = ctx.saved_tensors
        grad_query = grad_output.new_zeros(grad_output.shape)
        grad_key, grad_value = key.new_zeros(key.shape), key.new_zeros(key.shape)
        grad_outputs = _by_key_head(grad_output, key).contiguous()
        grad_queries, saved = _by_key_head(grad_query, key), iter(kept)
        for branch in ctx.branches:
            keys, values = _take(key, branch), _take(value, branch)
            grad_keys, grad_values = key.new_zeros((2, *keys.shape))
            for block in branch.blocks:
                block_queries, seen = queries[:, block.queries], block.keys
                grad_block = grad_outputs[:, block.queries].flatten(1, 2)
                if (weights := next(saved)) is None:
                    weights = _weights(block_queries, keys[:, :seen], ctx.scale)
                grad_weights = _scaled_bmm(grad_block, values[:, :seen].mT, ctx.scale)
                grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                _put(grad_queries[:, block.queries], grad_scores.bmm(keys[:, :seen]))
                grad_keys[:, :seen].add_(grad_scores.mT.bmm(block_queries.flatten(1, 2)))
                grad_values[:, :seen].add_(weights.mT.bmm(grad_block))
            for total, grad_branch in ((grad_key, grad_keys), (grad_value, grad_values)):
                if isinstance(branch.keys, slice):
                    total[branch.keys].add_(grad_branch.transpose(0, 1))
                else:
                    total.index_add_(0, branch.keys, grad_branch.transpose(0, 1))
        return grad_query, grad_key, grad_value, None, None, None


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    scores, count = _scaled_bmm(queries.flatten(1, 2), keys.mT, scale), queries.shape[1]
    scores.view(*queries.shape[:3], -1)[..., -count:].add_(_FUTURE[:count, :, :count])
    return scores.softmax(-1)


def _scaled_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty((*left.shape[:2], right.shape[2])).baddbmm_(left, right, beta=0, alpha=scale)


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """View `states` as (key heads, rows, query heads per key head, head_dim)."""
    return states.unflatten(1, (key.shape[1], -1)).transpose(0, 1)


def _take(states: Tensor, branch: _Branch) -> Tensor:
    rows = states[branch.keys] if isinstance(branch.keys, slice) else states.index_select(0, branch.keys)
    return rows.transpose(0, 1)


def _put(destination: Tensor, values: Tensor) -> None:
    destination.copy_(values.view(destination.shape))
