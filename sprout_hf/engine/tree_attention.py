"""Causal attention over a `PrefixTree` on a CPU, as plain matmuls on blocks of queries.

PyTorch's kernel cannot take a shared prefix without a mask, and below 512 keys it also computes all that is masked.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sprout_hf.engine.prefixes import PrefixTree

_BLOCK = 96  # queries
_KEPT_KEYS = 512  # a block with more computes its weights again in the backward pass, so that memory stays linear


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: int  # how many of its branch's it sees; the last are its own rows


@dataclass(frozen=True)
class _Branch:
    keys: slice | Tensor
    blocks: list[_Block]


class TreeAttention:
    """An `Attend`. With `scored_only`, the queries are `rows`: those of each branch from its first scored one."""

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
        # Always in float32: in bfloat16, each new shape would compile a kernel.
        with torch.autocast("cpu", enabled=False):
            states = (own.squeeze(0).transpose(0, 1).float() for own in (query, key, value))
            return _Attention.apply(*states, scale, self.branches, torch.is_grad_enabled())[None].to(value.dtype)


class _Attention(torch.autograd.Function):
    """States are (rows, heads, head_dim). Heads that share their keys are more rows of the same matmul."""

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
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value, *kept = ctx.saved_tensors
        for_query, for_key, for_value = (
            gradient.new_zeros(gradient.shape),
            key.new_zeros(key.shape),
            key.new_zeros(key.shape),
        )
        gradients, for_queries, saved = (
            _by_key_head(gradient, key).contiguous(),
            _by_key_head(for_query, key),
            iter(kept),
        )
        for branch in ctx.branches:
            keys, values = _take(key, branch), _take(value, branch)
            for_keys, for_values = key.new_zeros((2, *keys.shape))
            for block in branch.blocks:
                own, incoming, seen = queries[:, block.queries], gradients[:, block.queries].flatten(1, 2), block.keys
                if (weights := next(saved)) is None:
                    weights = _weights(own, keys[:, :seen], ctx.scale)
                for_weights = _scaled_bmm(incoming, values[:, :seen].mT, ctx.scale)
                for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, -1, weights.dtype)
                _put(for_queries[:, block.queries], for_scores.bmm(keys[:, :seen]))
                for_keys[:, :seen].add_(for_scores.mT.bmm(own.flatten(1, 2)))
                for_values[:, :seen].add_(weights.mT.bmm(incoming))
            for total, part in ((for_key, for_keys), (for_value, for_values)):
                if isinstance(branch.keys, slice):
                    total[branch.keys].add_(part.transpose(0, 1))
                else:
                    total.index_add_(0, branch.keys, part.transpose(0, 1))
        return for_query, for_key, for_value, None, None, None


# By NumPy: torch's `triu` would start OpenMP's threads on import, and a process forked after that hangs.
_FUTURE = torch.from_numpy(np.triu(np.full((_BLOCK, _BLOCK), -np.inf, np.float32), 1))[:, None]


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    scores, count = _scaled_bmm(queries.flatten(1, 2), keys.mT, scale), queries.shape[1]
    scores.view(*queries.shape[:3], -1)[..., -count:].add_(_FUTURE[:count, :, :count])
    return scores.softmax(-1)


def _scaled_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty((*left.shape[:2], right.shape[2])).baddbmm_(left, right, beta=0, alpha=scale)


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """(key heads, rows, heads for each, head_dim)"""
    return states.unflatten(1, (key.shape[1], -1)).transpose(0, 1)


def _take(states: Tensor, branch: _Branch) -> Tensor:
    own = states[branch.keys] if isinstance(branch.keys, slice) else states.index_select(0, branch.keys)
    return own.transpose(0, 1)


def _put(place: Tensor, values: Tensor) -> None:
    place.copy_(values.view(place.shape))
