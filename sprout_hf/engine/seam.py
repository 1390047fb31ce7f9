"""The call from which TRL's trainers get their log-probabilities, `model(..., fused_lm_head=True)`, answered faster.

The call is TRL's convention and not a promised API. So whatever is not known here goes to TRL's own head.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers import PreTrainedModel
from transformers.utils import is_triton_available
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.data.encoding import IGNORE
from sprout_hf.engine.attention import enable_unpadded, unsupported
from sprout_hf.engine.batches import to_documents
from sprout_hf.engine.head import Head
from sprout_hf.engine.micro_batches import Gradients, MicroBatches, Slopes
from sprout_hf.loading.models import context_of

logger = logging.getLogger(__name__)

_BATCH = ("input_ids", "labels", "attention_mask", "position_ids")
# What the packing collator adds for other kernels repeats what `position_ids` says.
_KNOWN = {*_BATCH, "fused_lm_head", "use_cache", "num_items_in_batch"}
_KNOWN |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


@dataclass
class Seam:
    """One trainer's settings, which its policy and its reference model share."""

    head: Head
    autocast: Callable[[], AbstractContextManager]
    slopes: Slopes | None = None  # where the loss is known beforehand
    token_weights: Tensor | None = None  # for `slopes`: one for each label of the next call
    before_micro_batch: Callable[[], None] = lambda: None
    uncovered: str | None = None

    def step_aside(self, reason: str) -> None:
        """Leave every later call to TRL."""
        if self.uncovered is None:
            self.uncovered = reason
            logger.warning("The fast path does not cover %s, so TRL's own code runs the model.", reason)

    @contextmanager
    def expecting(self, token_weights: Tensor | None, slopes: Slopes | None = None) -> Iterator[None]:
        """Say how the loss of the calls in this block weighs each label, and so what its gradient will be."""
        usual = self.slopes
        self.token_weights, self.slopes = token_weights, slopes or usual
        try:
            yield
        finally:
            self.token_weights, self.slopes = None, usual

    def attach(self, model: PreTrainedModel) -> None:
        """`model` must have TRL's head already."""
        if not self.uncovered and not enable_unpadded(model):
            self.step_aside(str(unsupported(model)))
        trls: Any = model.forward

        @functools.wraps(type(model).forward)  # `generate` and `Trainer` read the signature
        def forward(own: PreTrainedModel, *args: Tensor, **call: Any) -> object:
            # A deep copy of the model has this method too, and must use its own weights.
            if call.get("fused_lm_head"):
                return self._answer(own, functools.partial(trls.__func__, own, *args), call, bool(args))
            return trls(*args, **call) if own is model else type(own).forward(own, *args, **call)

        model.forward = MethodType(forward, model)

    def _answer(
        self, model: PreTrainedModel, trls: Callable[..., FusedCausalLMOutput], call: dict[str, Any], positional: bool
    ) -> FusedCausalLMOutput:
        def from_trl() -> FusedCausalLMOutput:
            self.before_micro_batch()
            with self.autocast():
                return trls(**_within_context(model, call))

        given = {name: value for name, value in call.items() if value is not None}
        if positional:
            self.step_aside("a call of the model with positional arguments")
        elif unknown := sorted(given.keys() - _KNOWN):
            self.step_aside(f"the model's argument {unknown[0]}")
        elif any(given[name].ndim != 2 for name in _BATCH if name in given):
            self.step_aside("a custom attention mask")
        if self.uncovered:
            return from_trl()
        documents = to_documents(**{name: given[name] for name in _BATCH if name in given}, weights=self.token_weights)
        if documents is None:
            self.step_aside("a label that follows padding")
        if not documents:
            return from_trl()

        parameters = [p for p in model.parameters() if p.requires_grad] if torch.is_grad_enabled() else []

        def redo(slopes: dict[str, Tensor]) -> Gradients:
            self.step_aside("this loss, which it did not expect")
            with torch.enable_grad():
                output = from_trl()
                ends = [output[name][mask] for name in slopes]
            return list(torch.autograd.grad(ends, parameters, list(slopes.values()), allow_unused=True))

        with self.autocast():
            kernel = trls if trl_has_kernel(model.device) else None
            work = MicroBatches(model, documents, self.head, parameters, self.slopes, self.before_micro_batch, kernel)
            flat = _OneNode.apply(work, redo, *parameters)
        mask = (given["labels"][:, 1:] != IGNORE).to(model.device)
        names = ("log_probs", *self.head.metrics)
        scores = {
            name: own.new_zeros(mask.shape).masked_scatter(mask, own) for name, own in zip(names, flat, strict=True)
        }
        loss = -flat[0].sum() / given.get("num_items_in_batch", len(flat[0]))
        return FusedCausalLMOutput(loss=loss, label_mask=mask, **scores)


def trl_has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and is_triton_available()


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
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        names = ("log_probs", *ctx.work.head.metrics)
        given = {name: own for name, own in zip(names, slopes, strict=True) if own is not None}
        gradients = ctx.work.backward(given["log_probs"]) if list(given) == ["log_probs"] else None
        return None, None, *(gradients or ctx.redo(given))


def _within_context(model: PreTrainedModel, call: dict[str, Any]) -> dict[str, Any]:
    """A row may have context + 1 tokens, since its last is only a target. TRL's head would give that one a position."""
    ids, positions, context = call.get("input_ids"), call.get("position_ids"), context_of(model.config)
    if ids is None or ids.shape[1] <= context:
        return call
    positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
    return (
        call | {"position_ids": positions.masked_fill(positions == context, 0)} if positions.max() == context else call
    )
