"""From hidden states to the log-probabilities of their targets, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sprout_hf.engine.matmul import fast_matmul
from sprout_hf.loading.models import CausalLM, without_peft

Scores = dict[str, Tensor]  # `log_probs` and any metrics, under TRL's names, with a value for each scored token

_LN_2 = math.log(2)
_REUSED_BYTES = 31 << 20  # glibc maps a larger tensor afresh each time, and every page of it faults
_MIN_CHUNK_TOKENS = 128  # with fewer, reading the head's weights takes the time


@dataclass(frozen=True)
class Head:
    chunk_tokens: int
    temperature: float = 1.0
    metrics: tuple[str, ...] = ()  # among entropy, is_top1, mean_logits and log_sum_sq_probs

    def __call__(self, model: CausalLM, hidden: Tensor, targets: Tensor, keep_probs: bool = True) -> Scores:
        """The backward pass needs a vocabulary-wide tensor. It is kept for at most one chunk, and else recomputed."""
        count = max(1, round(len(hidden) / max(self.chunk_tokens, _MIN_CHUNK_TOKENS)))
        score, head = partial(self._chunk, model), without_peft(model).get_output_embeddings().weight
        if torch.is_grad_enabled() and (count > 1 or not keep_probs):
            score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
        if hidden.is_cpu and not head.requires_grad:  # a trained head would make a whole gradient for each piece
            count = max(count, -(-len(hidden) // max(_REUSED_BYTES // (4 * len(head)), _MIN_CHUNK_TOKENS)))
        return join(list(map(score, hidden.tensor_split(count), targets.tensor_split(count))))

    def _chunk(self, model: CausalLM, hidden: Tensor, targets: Tensor) -> Scores:
        logits = logits_of(model, hidden).float()
        return score_logits(logits if self.temperature == 1 else logits / self.temperature, targets, self.metrics)


def logits_of(model: CausalLM, hidden: Tensor) -> Tensor:
    model = without_peft(model)
    with fast_matmul(model, len(hidden)):
        logits = model.get_output_embeddings()(hidden)
    return logits / model.config.logits_scaling if model.config.model_type == "granite" else logits


def score_logits(logits: Tensor, targets: Tensor, metrics: tuple[str, ...] = ()) -> Scores:
    """It overwrites `logits`, which are float32."""
    found: Scores = {}
    return {"log_probs": _TargetLogprobs.apply(logits, targets, metrics, found), **found}


def join(pieces: Sequence[Scores]) -> Scores:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


class _TargetLogprobs(torch.autograd.Function):
    """`log_softmax` and `gather`, in two vocabulary-wide tensors. The metrics go into `found`, without a gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, metrics: tuple[str, ...], found: Scores) -> Tensor:
        logits = logits.detach()
        if "mean_logits" in metrics:
            found["mean_logits"] = logits.mean(1)
        if "is_top1" in metrics:
            found["is_top1"] = _argmax(logits) == targets
        top = logits.amax(1, keepdim=True)
        picked = (logits.gather(1, targets[:, None]) - top)[:, 0]
        # In base 2, since on a CPU `exp2` is several times as fast as `exp`.
        exponents = logits.sub_(top).mul_(1 / _LN_2)
        powers = exponents.exp2() if "entropy" in metrics else exponents.exp2_()
        totals = powers.sum(1)
        if "entropy" in metrics:
            found["entropy"] = totals.log() - _LN_2 * exponents.mul_(powers).sum(1) / totals
        if "log_sum_sq_probs" in metrics:
            found["log_sum_sq_probs"] = 2 * (torch.linalg.vector_norm(powers, dim=1) / totals).log()
        ctx.save_for_backward(powers, totals, targets)
        return picked - totals.log()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None, None]:
        powers, totals, targets = ctx.saved_tensors
        gradient = powers.mul_((-slopes / totals)[:, None]).scatter_add_(1, targets[:, None], slopes[:, None])
        return gradient, None, None, None


def _argmax(logits: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
