"""Attention without padding: over sequences that lie end to end, and over sequences that share a prefix."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sprout_hf.engine.batching import PrefixTree
from sprout_hf.engine.families import family_of, untested_library
from sprout_hf.loading.inspection import CausalLM

# Takes (layer, query, key, value, scale, sliding window). States and the result have the shape (rows, heads, head_dim).
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]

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
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    output = attend(module.layer_idx, query, key, value, kwargs["scaling"], kwargs.get("sliding_window"))
    return output[None].to(value.dtype), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def has_length_dependent_rope(config: PreTrainedConfig) -> bool:
    """Return whether the longest row of a batch changes the positions of all its rows."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return any(rope.get("rope_type") in ("dynamic", "longrope") for rope in (parameters, *by_layer_type))


def enable_unpadded(model: CausalLM) -> bool:
    """Switch `model` to unpadded attention if possible, and return whether it has it. Ordinary calls are unchanged."""
    config = model.config
    possible = (
        family_of(config.model_type).unpadded
        and model.device.type == "cpu"
        and config._attn_implementation in (_NAME, "sdpa")
        and not getattr(config, "attention_dropout", 0)
        and not getattr(config, "use_bidirectional_attention", False)
        and not has_length_dependent_rope(config)
        and not untested_library()
    )
    if possible and config._attn_implementation != _NAME:
        model.set_attn_implementation(_NAME)
    return possible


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

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # Compute in float32, because in bfloat16 each new shape would compile a kernel.
        with torch.autocast("cpu", enabled=False):
            states = (tensor.float() for tensor in (query, key, value))
            return _Attention.apply(*states, scale, window, self.branches, torch.is_grad_enabled())


class _Attention(torch.autograd.Function):
    """Attention over states of shape (rows, heads, head_dim). Heads that share their keys share one matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        branches: list[_Branch],
        keep: bool,
    ) -> Tensor:
        output, kept = query.new_zeros(query.shape), []
        queries, outputs = _by_key_head(query, key).contiguous(), _by_key_head(output, key)
        for branch in branches:
            keys, values = _take(key, branch), _take(value, branch)
            for block in branch.blocks:
                weights = _weights(queries[:, block.queries], keys[:, : block.keys], scale, window)
                _put(outputs[:, block.queries], weights.bmm(values[:, : block.keys]))
                kept.append(weights if keep and block.keys <= _KEPT_KEYS else None)
        ctx.scale, ctx.window, ctx.branches = scale, window, branches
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
                weights = next(saved)
                if weights is None:
                    weights = _weights(block_queries, keys[:, :seen], ctx.scale, ctx.window)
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
        return grad_query, grad_key, grad_value, None, None, None, None


def _weights(queries: Tensor, keys: Tensor, scale: float, window: int | None) -> Tensor:
    scores, count, seen = _scaled_bmm(queries.flatten(1, 2), keys.mT, scale), queries.shape[1], keys.shape[1]
    by_query = scores.view(*queries.shape[:3], -1)
    by_query[..., -count:].add_(_FUTURE[:count, :, :count])
    if window and seen > window:
        by_query.masked_fill_(
            torch.arange(seen - count, seen)[:, None, None] - torch.arange(seen) >= window, -torch.inf
        )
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
