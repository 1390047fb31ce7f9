"""Linear layers on a CPU, and the language-model head, which computes log-probabilities a chunk at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sprout_hf.loading.models import CausalLM, without_peft

_MIN_ROWS = 16  # with fewer, reading the weights takes the time
_NARROW, _ROUND_ROWS = 256, 64
_PACKED_ROWS = 128
_PACKED_PARAMETERS = 10_000_000  # with fewer, a call of oneDNN takes longer than its matmul

_totals: ContextVar[Mapping[Tensor, Tensor]] = ContextVar("totals", default=MappingProxyType({}))
_copies: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("copies", default=None)

Scores = dict[str, Tensor]  # `log_probs` and any metrics, under TRL's names, with a value for each scored token

_LN_2 = math.log(2)
_REUSED_BYTES = 31 << 20  # glibc maps a larger tensor afresh each time, and every page of it faults
_MIN_CHUNK_TOKENS = 128  # with fewer, reading the head's weights takes the time


# Float32 linear layers through oneDNN, on the CPUs where PyTorch's default library is slow.
#
# MKL uses AVX-512 only on Intel's processors. On AMD's, oneDNN does, and runs the same matmuls 1.5 to 2 times as fast.


@cache
def prefers_onednn() -> bool:
    """Decided by the processor and never by a timing, so that a machine always gives the same bits."""
    return _is_amd_with("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_amd_with(instructions: str) -> bool:
    processor = torch.cpu.get_capabilities()
    return "AMD" in processor.get("cpu_name", "") and processor.get(instructions, False)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def adding_to(totals: Mapping[Tensor, Tensor]) -> AbstractContextManager:
    """In this thread's backward passes, `linear` adds a weight's gradient to its total, if it has one.

    So the model's gradient is never held twice.
    """
    return _setting(_totals, totals)


def downcasting_into(copies: dict[Tensor, Tensor]) -> AbstractContextManager:
    """Under autocast, `linear` keeps each weight's narrow copy here. Autocast itself keeps none of a frozen one."""
    return _setting(_copies, copies)


@contextmanager
def _setting(variable: ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _downcast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype or (copies := _copies.get()) is None:
        return weight.to(dtype)
    if weight not in copies:
        copies[weight] = weight.to(dtype)
    return copies[weight]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` on a CPU."""
    if torch.is_autocast_enabled("cpu"):
        return _Linear.apply(inputs.to(torch.get_autocast_dtype("cpu")), weight, bias)
    return _Linear.apply(inputs, weight, bias)


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if prefers_onednn() and left.dtype == torch.float32 and min(left.shape) >= _MIN_ROWS:
        return onednn_linear(left, right, bias)
    return left.mm(right.T) if bias is None else torch.addmm(bias, left, right.T)


class _Linear(torch.autograd.Function):
    """It computes in the type of `inputs`, which are (rows, features)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.parameter, weight = weight, _downcast(weight, inputs.dtype)
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _times_transposed(inputs, weight, bias if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), for_weight = ctx.saved_tensors, None
        for_inputs = _times_transposed(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is not None:
            # oneDNN copies its first argument into rows, so that should be the smaller.
            wide = prefers_onednn() and gradient.dtype == torch.float32 and len(weight) > weight.shape[1]
            for_weight = _times_transposed(inputs.T, gradient.T).T if wide else _times_transposed(gradient.T, inputs.T)
            if (total := _totals.get().get(ctx.parameter)) is not None:
                total.add_(for_weight)
                for_weight = None
        return for_inputs, for_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None


class _OwnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is torch.nn.functional.linear and not kwargs:
            inputs, weight, *bias = args
            agree = inputs.dtype == weight.dtype or torch.is_autocast_enabled("cpu")
            if agree and weight.dtype == torch.float32 and inputs.ndim > 1:
                return linear(inputs.flatten(0, -2), weight, *bias).unflatten(0, inputs.shape[:-1])
        return func(*args, **kwargs or {})


def frozen_linear(weight: Tensor, bias: Tensor | None, model_parameters: int) -> Callable[[Tensor], Tensor]:
    """For decoding a few rows, where rearranging the weights for each call takes as long as the matmul."""
    able = torch.cpu.get_capabilities().get("avx512_f", False) or _is_amd_with("avx2")
    if able and model_parameters >= _PACKED_PARAMETERS and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return partial(onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_ROWS), bias=bias)
    if _is_amd_with("avx2") and bias is None and len(weight) % 2 == 0:  # there, MKL is faster on a batch of halves
        halves = weight.unflatten(0, (2, -1)).mT.contiguous()
        return lambda inputs: torch.bmm(inputs.expand(2, -1, -1), halves).transpose(0, 1).flatten(1)
    columns = weight.T.contiguous()
    return partial(torch.mm, mat2=columns) if bias is None else partial(torch.addmm, bias, mat2=columns)


def fast_matmul(model: PreTrainedModel, rows: int) -> AbstractContextManager:
    """For one forward pass over `rows` tokens. Its backward pass may come after the block."""
    suits = rows >= _MIN_ROWS and model.device.type == "cpu" and (prefers_onednn() or torch.is_autocast_enabled("cpu"))
    # A checkpointed layer runs again outside the block, and must then save the same tensors.
    return _OwnLinear() if suits and not model.is_activation_checkpointing else nullcontext()


def filled_up(rows: np.ndarray, width: int) -> Tensor:
    """With the last repeated up to a round number, where that lets oneDNN use a kernel again.

    Compiling one for a new shape takes as long as several of a narrow model's matmuls.
    """
    suits = len(rows) and width <= _NARROW and (prefers_onednn() or torch.is_autocast_enabled("cpu"))
    return torch.from_numpy(np.pad(rows, (0, -len(rows) % _ROUND_ROWS), "edge") if suits else rows)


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
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        powers, totals, targets = ctx.saved_tensors
        gradient = powers.mul_((-grad_output / totals)[:, None]).scatter_add_(1, targets[:, None], grad_output[:, None])
        return gradient, None, None, None


def _argmax(logits: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
