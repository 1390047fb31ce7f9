"""Tinker's built-in losses."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from sprout_hf.errors import SproutError


# Each built-in loss sums over the tokens of one datum, and `p` holds the model's log-probabilities of the targets.
# `find_loss` reads the signatures: keyword-only parameters are settings, and the others after `p` are `loss_fn_inputs`.
def cross_entropy(p: Tensor, /, weights: Tensor) -> Tensor:
    return -(weights * p).sum()


def importance_sampling(p: Tensor, /, logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -(_ratio(p, logprobs, advantages) * advantages).sum()


def ppo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    return _clipped(_ratio(p, logprobs, advantages), advantages, clip_low_threshold, clip_high_threshold)


def gspo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    sequence_ratio_mask: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    ratio = (((p - logprobs) * sequence_ratio_mask).sum() / sequence_ratio_mask.sum().clamp(min=1)).exp()
    return _clipped(ratio, advantages, clip_low_threshold, clip_high_threshold)


def cispo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.0,
    clip_high_threshold: float = 4.0,
) -> Tensor:
    clipped = _ratio(p, logprobs, advantages).clamp(clip_low_threshold, clip_high_threshold)
    return -(clipped.detach() * p * advantages).sum()


def dro(p: Tensor, /, logprobs: Tensor, advantages: Tensor, *, beta: float = 0.05) -> Tensor:
    return -(p * advantages - beta / 2 * (p - logprobs).square()).sum()


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages).sum()


def _ratio(p: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    # Where the advantage is 0, `logprobs` is often a placeholder, whose ratio could overflow and give 0 * inf = NaN.
    return torch.where(advantages == 0, 0, p - logprobs).exp()


_LOSSES: dict[str, Callable[..., Tensor]] = {
    loss.__name__: loss for loss in (cross_entropy, importance_sampling, ppo, gspo, cispo, dro)
}


def find_loss(name: str, config: Mapping[str, float] | None) -> tuple[Callable[..., Tensor], list[str]]:
    """Return the loss with `config` applied, and the names of the `loss_fn_inputs` that it needs."""
    if name == "stable_reinforce":
        raise SproutError("stable_reinforce runs only on Tinker's own service; set loss_fn to importance_sampling")
    if not isinstance(name, str) or name not in _LOSSES:
        raise SproutError(f"unknown loss {name!r}; choose among {', '.join(_LOSSES)}, or use forward_backward_custom")
    parameters = inspect.signature(_LOSSES[name]).parameters.values()
    settings = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    for key, value in (config or {}).items():
        if key not in settings:
            raise SproutError(f"{name} has no setting {key!r}; it takes {', '.join(settings) or 'none'}")
        if not isinstance(value, int | float) or math.isnan(value):
            raise SproutError(f"{key} must be a number, not {value!r}")
    inputs = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return partial(_LOSSES[name], **config or {}), inputs
