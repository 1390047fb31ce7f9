"""Linear layers on a CPU, and the language-model head, which computes log-probabilities a chunk at a time.

PyTorch's default library, MKL, uses AVX-512 only on Intel's processors. oneDNN uses it on AMD's too, and there runs
the same float32 matmuls 1.5 to 2 times as fast.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sprout_hf.engine.trainable_tokens import TokenLayer
from sprout_hf.loading.inspection import CausalLM, without_peft

Scores = dict[str, Tensor]  # `log_probs` and any metrics, under TRL's names, with a value for each scored token

_MIN_ROWS = 16  # with fewer rows, a matmul spends its time reading the weights
_MANY_WEIGHTS = 1 << 18  # oneDNN reads so large a matrix faster too, by more than its call costs
_NARROW, _ROUND_ROWS = 256, 64  # for a model up to this width, `pad_rows` pads to a multiple of this many rows

_LOGIT_SCALES = ("logit_scale", "output_multiplier", "lm_head_multiplier")  # those that TRL's own head reads
_EXACT_LOGITS = 4  # how many of a row's highest logits `with_exact_top` computes again
_LN_2 = math.log(2)
_REUSED_BYTES = 31 << 20  # glibc maps a larger tensor afresh each time, and every page of it faults
_MIN_CHUNK_TOKENS = 128  # with fewer tokens, the head spends its time reading its weights

_totals: ContextVar[Mapping[Tensor, Tensor]] = ContextVar("totals", default=MappingProxyType({}))
_copies: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("copies", default=None)


@cache
def prefers_onednn() -> bool:
    """Return whether to use oneDNN. The processor decides, not a timing, so a machine always gives the same bits."""
    return _is_amd_with("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_amd_with(instructions: str) -> bool:
    processor = torch.cpu.get_capabilities()
    return "AMD" in processor.get("cpu_name", "") and processor.get(instructions, False)


def uses_mkl_on_amd() -> bool:
    return _is_amd_with("avx2") and not prefers_onednn()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def adding_to(totals: Mapping[Tensor, Tensor]) -> AbstractContextManager:
    """Make `linear`'s backward passes in this thread add a weight's gradient to its entry in `totals`, if it has one.

    This avoids holding the model's gradient twice.
    """
    return _setting(_totals, totals)


def downcasting_into(copies: dict[Tensor, Tensor]) -> AbstractContextManager:
    """Make `linear` cache its downcast weights in `copies`, since autocast does not cache frozen ones."""
    return _setting(_copies, copies)


@contextmanager
def _setting(variable: ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _downcast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype:
        return weight
    copies = _copies.get()
    if copies is None:
        return weight.to(dtype)
    if weight not in copies:
        copies[weight] = weight.to(dtype)
    return copies[weight]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` on a CPU."""
    inputs = inputs.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else inputs
    if torch.is_grad_enabled():
        return _Linear.apply(inputs, weight, bias)
    return _times_transposed(inputs, _downcast(weight, inputs.dtype), bias)


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = bias if bias is None else bias.to(left.dtype)
    if prefers_onednn() and left.dtype == torch.float32:
        rows, width = left.shape
        if width >= _MIN_ROWS and (rows >= _MIN_ROWS or (rows and right.numel() >= _MANY_WEIGHTS)):
            return onednn_linear(left, right, bias)
    return torch.nn.functional.linear(left, right, bias)


class _Linear(torch.autograd.Function):
    """A linear layer that computes in the dtype of `inputs`, which have the shape (rows, features)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.parameter, weight = weight, _downcast(weight, inputs.dtype)
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), grad_weight = ctx.saved_tensors, None
        grad_inputs = _times_transposed(grad_output, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is not None:
            # oneDNN copies its first argument into rows, so the smaller matrix goes first.
            wide = prefers_onednn() and grad_output.dtype == torch.float32 and len(weight) > weight.shape[1]
            if wide:
                grad_weight = _times_transposed(inputs.T, grad_output.T).T
            else:
                grad_weight = _times_transposed(grad_output.T, inputs.T)
            total = _totals.get().get(ctx.parameter)
            if total is not None:
                total.add_(grad_weight)
                grad_weight = None
        return grad_inputs, grad_weight, grad_output.sum(0) if ctx.needs_input_grad[2] else None


class _FastLinearMode(TorchFunctionMode):
    """A mode that sends calls of `torch.nn.functional.linear` with float32 weights to `linear`."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is torch.nn.functional.linear and not kwargs:
            inputs, weight, *bias = args
            agree = inputs.dtype == weight.dtype or torch.is_autocast_enabled("cpu")
            if agree and weight.dtype == torch.float32 and inputs.ndim > 1:
                return linear(inputs.flatten(0, -2), weight, *bias).unflatten(0, inputs.shape[:-1])
        return func(*args, **kwargs or {})


def fast_matmul(model: PreTrainedModel, rows: int) -> AbstractContextManager:
    """Return a context that speeds up one forward pass over `rows` tokens. The backward pass may run outside it."""
    helps = rows >= _MIN_ROWS and (prefers_onednn() or torch.is_autocast_enabled("cpu")) and model.device.type == "cpu"
    # A checkpointed layer runs again outside the block, and must then save the same tensors.
    return _FastLinearMode() if helps and not model.is_activation_checkpointing else nullcontext()


def pad_rows(rows: np.ndarray, width: int) -> Tensor:
    """Repeat the last of `rows` up to a round count, where that lets oneDNN reuse a kernel.

    Compiling a kernel for a new shape takes as long as several of a narrow model's matmuls.
    """
    helps = len(rows) and width <= _NARROW and (prefers_onednn() or torch.is_autocast_enabled("cpu"))
    return torch.from_numpy(np.pad(rows, (0, -len(rows) % _ROUND_ROWS), "edge") if helps else rows)


@dataclass(frozen=True)
class Head:
    """The language-model head, which scores targets in chunks so that it never holds all the logits of a long batch."""

    chunk_tokens: int
    temperature: float = 1.0
    metrics: tuple[str, ...] = ()  # among entropy, is_top1, mean_logits and log_sum_sq_probs

    def __call__(self, model: CausalLM, hidden: Tensor, targets: Tensor, keep_probs: bool = True) -> Scores:
        """Score `targets`. The backward pass recomputes the probabilities, unless `keep_probs` and they fit a chunk."""
        count = max(1, round(len(hidden) / max(self.chunk_tokens, _MIN_CHUNK_TOKENS)))
        score = partial(self.score_chunk, model)
        head = cast(Tensor, TokenLayer(without_peft(model).get_output_embeddings()).base.weight)
        if torch.is_grad_enabled() and (count > 1 or not keep_probs):
            score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
        if not (head.requires_grad and torch.is_grad_enabled()):  # it would make a whole gradient for each piece
            count = max(count, -(-len(hidden) // max(_REUSED_BYTES // (4 * len(head)), _MIN_CHUNK_TOKENS)))
        return join(list(map(score, hidden.tensor_split(count), targets.tensor_split(count))))

    def score_chunk(self, model: CausalLM, hidden: Tensor, targets: Tensor) -> Scores:
        logits = Logits(model)(hidden)
        return score_logits(logits if self.temperature == 1 else logits / self.temperature, targets, self.metrics)


class Logits:
    """Computes a model's float32 logits, scaled and capped as its config says. Of several scales, the first applies."""

    def __init__(self, model: CausalLM) -> None:
        self.model = without_peft(model)
        self.layer = TokenLayer(self.model.get_output_embeddings())
        config = self.model.config.get_text_config()
        scales = [scale for name in _LOGIT_SCALES if (scale := getattr(config, name, None)) is not None]
        scaling = getattr(config, "logits_scaling", None)
        if scaling:
            scales.append(scaling if config.model_type == "hyperclovax" else 1 / scaling)
        self.scale, self.cap = next(iter(scales), None), getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor, exact_top: bool = False) -> Tensor:
        head = self.layer.base
        with fast_matmul(self.model, len(hidden)):
            logits = head(hidden if torch.is_autocast_enabled("cpu") else hidden.to(cast(Tensor, head.weight).dtype))
        logits = (with_exact_top(head, hidden, logits) if exact_top else logits).float()
        return self.scaled(self.layer.with_trained_logits(logits, hidden))

    def scaled(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale is None else logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


def with_exact_top(head: torch.nn.Module, hidden: Tensor, logits: Tensor) -> Tensor:
    """Compute the highest of 16-bit `logits` again in float32.

    In bfloat16, logits near 20 lie 0.125 apart. Close tokens would tie, and the one with the lower id would win.
    """
    if logits.dtype == torch.float32 or type(head) is not torch.nn.Linear or head.weight.is_meta:
        return logits
    return recompute_top(head, hidden, logits.float())


def recompute_top(head: torch.nn.Linear, hidden: Tensor, logits: Tensor) -> Tensor:
    """Overwrite the highest of these approximate `logits` with their values in float32."""
    top = logits.topk(_EXACT_LOGITS, sorted=False).indices
    # Multiply and sum, since autocast would run a matmul in 16 bits.
    exact = (head.weight[top].float() * hidden.float().unsqueeze(-2)).sum(-1)
    return logits.scatter_(-1, top, exact if head.bias is None else exact + head.bias[top])


def score_logits(logits: Tensor, targets: Tensor, metrics: tuple[str, ...] = ()) -> Scores:
    """Return the targets' log-probabilities and the `metrics`. This overwrites `logits`, which must be float32."""
    metric_values: Scores = {}
    return {"log_probs": _TargetLogprobs.apply(logits, targets, metrics, metric_values), **metric_values}


def join(pieces: Sequence[Scores]) -> Scores:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


class _TargetLogprobs(torch.autograd.Function):
    """`log_softmax` and `gather` in two vocabulary-wide tensors. It fills `metric_values`, which have no gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, metrics: tuple[str, ...], metric_values: Scores) -> Tensor:
        logits = logits.detach()
        if "mean_logits" in metrics:
            metric_values["mean_logits"] = logits.mean(1)
        if "is_top1" in metrics:
            metric_values["is_top1"] = argmax(logits) == targets
        top = logits.amax(1, keepdim=True)
        picked = (logits.gather(1, targets[:, None]) - top)[:, 0]
        # Work in base 2, since on a CPU `exp2` is several times as fast as `exp`.
        exponents = logits.sub_(top).mul_(1 / _LN_2)
        powers = exponents.exp2() if "entropy" in metrics else exponents.exp2_()
        totals = powers.sum(1)
        if "entropy" in metrics:
            metric_values["entropy"] = totals.log() - _LN_2 * exponents.mul_(powers).sum(1) / totals
        if "log_sum_sq_probs" in metrics:
            metric_values["log_sum_sq_probs"] = 2 * (torch.linalg.vector_norm(powers, dim=1) / totals).log()
        ctx.save_for_backward(powers, totals, targets)
        return picked - totals.log()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        powers, totals, targets = ctx.saved_tensors
        gradient = powers.mul_((-grad_output / totals)[:, None]).scatter_add_(1, targets[:, None], grad_output[:, None])
        return gradient, None, None, None


def argmax(logits: Tensor) -> Tensor:
    """Return each row's argmax. On a CPU, NumPy's is vectorised and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
