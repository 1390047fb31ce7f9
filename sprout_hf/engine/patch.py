"""Patch `model(..., fused_lm_head=True)`, the one call from which TRL's trainers get their log-probabilities.

The patch runs the batch faster on a CPU, as micro-batches. The call is TRL's convention and not a promised API, so
anything that is not known here falls back to TRL's own head.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import accumulate
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.engine.forward import held_tokens, micro_batch_scores, micro_batches_of
from sprout_hf.engine.linear import Head, Scores, adding_to, downcasting_into, join
from sprout_hf.engine.workers import count_workers, map_on_workers
from sprout_hf.loading.inspection import context_length
from sprout_hf.tokenization.sequences import IGNORE, TokenSequence

logger = logging.getLogger(__name__)

Gradients = list[Tensor | None]  # one for each parameter
# Maps the tokens' log-probabilities and weights to the loss's gradient in each log-probability, up to a common factor.
GradOutputFunction = Callable[[Tensor, Tensor], Tensor]

_BATCH = ("input_ids", "labels", "attention_mask", "position_ids")
# The packing collator adds these for other kernels. They only repeat what `position_ids` says.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_KNOWN = {*_BATCH, *_PACKING, "fused_lm_head", "use_cache", "num_items_in_batch"}


def to_sequences(
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[TokenSequence] | None:
    """Split a batch into sequences. Return None if a label would be predicted from padding or another sequence.

    The scored targets are the batch's labels in reading order, and `weights` has a value for each of them.
    """
    ids, targets = input_ids.cpu().numpy(), labels[:, 1:].cpu().numpy()
    positions = np.arange(ids.shape[1]) if position_ids is None else position_ids.cpu().numpy()
    positions = np.broadcast_to(positions, ids.shape)
    real = np.ones(ids.shape, bool) if attention_mask is None else attention_mask.cpu().numpy() != 0
    # As in Transformers, only a row without a mask can be packed: a jump in its positions starts a sequence.
    starts = np.diff(positions) != 1 if attention_mask is None else np.zeros(targets.shape, bool)
    scored = targets != IGNORE
    if (scored & (starts | ~real[:, :-1])).any():
        return None

    spans = []
    for row in range(len(ids)):
        for columns in np.split(np.arange(targets.shape[1]), np.flatnonzero(starts[row]) + 1):
            columns = columns[real[row, columns]]
            labelled = np.flatnonzero(scored[row, columns])
            if len(labelled):
                spans.append((row, columns[: labelled[-1] + 1]))  # nothing after the last label matters
    flat = np.ones(scored.sum(), np.float32) if weights is None else weights.cpu().numpy()
    span_weights = np.split(flat, list(accumulate(int(scored[span].sum()) for span in spans)))[:-1]
    return [
        TokenSequence(ids[span], targets[span], span_weight, positions[span])
        for span, span_weight in zip(spans, span_weights, strict=True)
    ]


@dataclass
class _Worker:
    groups: list[list[int]]  # the indices of the sequences in each micro-batch
    places: list[Tensor]  # where each micro-batch's scores lie among the whole batch's
    scores: list[Scores] = field(default_factory=list)
    gradients: Gradients = field(default_factory=list)


class MicroBatches:
    """The forward and backward passes of one batch, run as micro-batches.

    With `grad_output`, each micro-batch's backward pass directly follows its forward pass, and frees its activations.
    Otherwise the activations wait for `backward`, which recomputes those beyond `held_tokens`. With no `parameters`,
    nothing is differentiated.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequence[TokenSequence],
        head: Head,
        parameters: Sequence[Tensor],
        grad_output: GradOutputFunction | None,
        before_each: Callable[[], None],
    ) -> None:
        self.before_each = before_each
        self.model, self.sequences, self.head, self.parameters = model, sequences, head, parameters
        self.grad_output = grad_output if parameters else None
        count = count_workers(model, training=bool(parameters))
        groups = micro_batches_of(model, sequences, head.chunk_tokens, count)
        starts = [0, *accumulate(len(sequence.weights) for sequence in sequences)]
        spans = [np.concatenate([np.arange(starts[i], starts[i + 1]) for i in group]) for group in groups]
        places = [torch.from_numpy(span) for span in spans]
        self._held = max(1, held_tokens(model) // head.chunk_tokens // count)  # micro-batches for each worker
        self._weights = torch.from_numpy(np.concatenate([sequence.weights for sequence in sequences]))
        self._workers = [
            _Worker(groups[worker::count], places[worker::count]) for worker in range(min(count, len(groups)))
        ]

    def forward(self) -> Scores:
        """Return the scores of all sequences, in their order."""
        copies: dict[Tensor, Tensor] = {}
        map_on_workers(lambda worker: self._forward(worker, copies), self._workers)
        order = torch.cat([places for worker in self._workers for places in worker.places]).argsort()
        joined = join([scores for worker in self._workers for scores in worker.scores])
        scores = {name: values.detach()[order] for name, values in joined.items()}
        self._assumed = self.grad_output and self.grad_output(scores["log_probs"], self._weights).clone()
        return scores

    def backward(self, grad_output: Tensor) -> Gradients | None:
        """Return the parameters' gradients, or None on a second call or if `grad_output` is not the assumed one."""
        workers, self._workers = self._workers, []
        factor = 1.0 if self._assumed is None else _ratio(grad_output, self._assumed)
        if not workers or factor is None:
            return None

        def differentiate(worker: _Worker) -> None:
            self._differentiate(worker, worker.scores, [grad_output[places] for places in worker.places])

        if self._assumed is None:
            map_on_workers(differentiate, workers)
        total, *others = (worker.gradients for worker in workers)
        for other in others:
            total = _add(total, other)
        return total if factor == 1 else [None if grad is None else grad.mul_(factor) for grad in total]

    def _forward(self, worker: _Worker, copies: dict[Tensor, Tensor]) -> None:
        for group, places in zip(worker.groups, worker.places, strict=True):
            self.before_each()
            with torch.set_grad_enabled(bool(self.parameters)), downcasting_into(copies):
                sequences = [self.sequences[i] for i in group]
                if self.parameters and not self.grad_output and len(worker.scores) >= self._held:
                    alone = len(self._workers) == 1  # parallel workers have no dropout, and must not touch the RNG
                    scores = checkpoint(self._score, sequences, True, use_reentrant=False, preserve_rng_state=alone)
                else:
                    scores = self._score(sequences, keep_probs=self.grad_output is not None or not worker.scores)
            if self.grad_output:
                grad_output = self.grad_output(scores["log_probs"].detach(), self._weights[places])
                self._differentiate(worker, [scores], [grad_output])
                scores = {name: values.detach() for name, values in scores.items()}
            worker.scores.append(scores)

    def _score(self, sequences: list[TokenSequence], keep_probs: bool) -> Scores:
        return micro_batch_scores(self.model, sequences, self.head, keep_probs)

    def _differentiate(self, worker: _Worker, scores: list[Scores], grad_output: list[Tensor]) -> None:
        pairs = zip(self.parameters, worker.gradients, strict=False)
        totals = {param: total for param, total in pairs if total is not None}
        outputs = [micro_batch["log_probs"] for micro_batch in scores]
        with adding_to(totals), torch.autocast("cpu", enabled=False):  # backward is never autocast
            gradients = torch.autograd.grad(outputs, self.parameters, grad_output, allow_unused=True)
        worker.gradients = _add(worker.gradients, gradients) if worker.gradients else list(gradients)


def _add(total: Gradients, more: Sequence[Tensor | None]) -> Gradients:
    sums = []
    for so_far, added in zip(total, more, strict=True):
        if so_far is not None and added is not None:
            so_far.add_(added)
        sums.append(added if so_far is None else so_far)
    return sums


def _ratio(grad_output: Tensor, assumed: Tensor) -> float | None:
    """Return the factor that turns `assumed` into `grad_output`, if any. A non-finite factor is passed on as it is."""
    largest = assumed.abs().argmax()
    factor = grad_output[largest] / assumed[largest] if assumed[largest] else grad_output[largest]
    tolerance = 1e-5 * float(grad_output[largest].abs())
    fits = not factor.isfinite() or torch.allclose(grad_output, factor * assumed, rtol=1e-4, atol=tolerance)
    return float(factor) if fits else None


@dataclass
class ForwardPatch:
    """One trainer's patch and its settings, which the policy and the reference model share."""

    head: Head
    autocast: Callable[[], AbstractContextManager]
    grad_output: GradOutputFunction | None = None  # set if the loss is known before the forward pass
    token_weights: Tensor | None = None  # for `grad_output`: one for each label of the next call
    before_micro_batch: Callable[[], None] = lambda: None
    fallback_reason: str | None = None

    def fall_back(self, reason: str) -> None:
        """Leave every later call to TRL."""
        if self.fallback_reason is None:
            self.fallback_reason = reason
            logger.warning("The fast path does not cover %s, so TRL's own code runs the model.", reason)

    @contextmanager
    def expecting(self, token_weights: Tensor | None, grad_output: GradOutputFunction | None = None) -> Iterator[None]:
        """Declare how the loss weighs each label in this block's calls, so that its gradient is known in advance."""
        usual = self.grad_output
        self.token_weights, self.grad_output = token_weights, grad_output or usual
        try:
            yield
        finally:
            self.token_weights, self.grad_output = None, usual

    def attach(self, model: PreTrainedModel) -> None:
        """Patch the `forward` of `model`, which must already have TRL's head."""
        trl_forward: Any = model.forward

        @wraps(type(model).forward)  # `generate` and `Trainer` read the signature
        def forward(module: PreTrainedModel, *args: Tensor, **call: Any) -> object:
            # A deep copy of the model has this method too, and must use its own weights.
            if call.get("fused_lm_head"):
                bound = partial(trl_forward.__func__, module, *args)
                return self._fused_forward(module, bound, call, bool(args))
            return trl_forward(*args, **call) if module is model else type(module).forward(module, *args, **call)

        model.forward = MethodType(forward, model)

    def _fused_forward(
        self,
        model: PreTrainedModel,
        trl_forward: Callable[..., FusedCausalLMOutput],
        call: dict[str, Any],
        positional: bool,
    ) -> FusedCausalLMOutput:
        def from_trl() -> FusedCausalLMOutput:
            self.before_micro_batch()
            with self.autocast():
                return trl_forward(**_within_context(model, call))

        given = {name: value for name, value in call.items() if value is not None}
        unknown = given.keys() - _KNOWN
        if positional:
            self.fall_back("a call of the model with positional arguments")
        elif unknown:
            self.fall_back(f"the model's argument {min(unknown)}")
        elif any(given[name].ndim != 2 for name in _BATCH if name in given):
            self.fall_back("a custom attention mask")
        if self.fallback_reason:
            return from_trl()
        sequences = to_sequences(**{name: given[name] for name in _BATCH if name in given}, weights=self.token_weights)
        if sequences is None:
            self.fall_back("a label that follows padding")
        if not sequences:
            return from_trl()

        parameters = [p for p in model.parameters() if p.requires_grad] if torch.is_grad_enabled() else []

        def redo(grad_output: dict[str, Tensor]) -> Gradients:
            self.fall_back("this loss, which it did not expect")
            with torch.enable_grad():
                output = from_trl()
                outputs = [output[name][mask] for name in grad_output]
            return list(torch.autograd.grad(outputs, parameters, list(grad_output.values()), allow_unused=True))

        with self.autocast():
            work = MicroBatches(model, sequences, self.head, parameters, self.grad_output, self.before_micro_batch)
            flat = _OneNode.apply(work, redo, *parameters)
        mask = given["labels"][:, 1:] != IGNORE
        names = ("log_probs", *self.head.metrics)
        scores = {
            name: values.new_zeros(mask.shape).masked_scatter(mask, values)
            for name, values in zip(names, flat, strict=True)
        }
        loss = -flat[0].sum() / given.get("num_items_in_batch", len(flat[0]))
        return FusedCausalLMOutput(loss=loss, label_mask=mask, **scores)


class _OneNode(torch.autograd.Function):
    """All micro-batches as one node of the trainer's graph, so that each parameter gets its gradient once."""

    @staticmethod
    def forward(ctx: Any, work: MicroBatches, redo: Callable, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.work, ctx.redo = work, redo
        ctx.set_materialize_grads(False)
        scores = work.forward()
        # As in TRL's head, the entropy can be differentiated. Only `redo` knows how.
        ctx.mark_non_differentiable(*(scores[name] for name in work.head.metrics if name != "entropy"))
        return scores["log_probs"], *(scores[name] for name in work.head.metrics)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        names = ("log_probs", *ctx.work.head.metrics)
        given = {name: grad for name, grad in zip(names, grad_output, strict=True) if grad is not None}
        gradients = ctx.work.backward(given["log_probs"]) if list(given) == ["log_probs"] else None
        return None, None, *(gradients or ctx.redo(given))


def _within_context(model: PreTrainedModel, call: dict[str, Any]) -> dict[str, Any]:
    """Reset the position of a token just past the context to 0, since TRL's head would run the model on it.

    A row may have context + 1 tokens, because its last token is only a target.
    """
    ids, positions, context = call.get("input_ids"), call.get("position_ids"), context_length(model.config)
    if ids is None or ids.shape[1] <= context:
        return call
    positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
    if positions.max() != context:
        return call
    return call | {"position_ids": positions.masked_fill(positions == context, 0)}
