"""One batch as unpadded micro-batches, forward and backward, in lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from sprout_hf.data.encoding import Document
from sprout_hf.engine.forward import held_tokens, scores_from_trl, unpadded_groups, unpadded_scores
from sprout_hf.engine.head import Head, Scores, join
from sprout_hf.engine.lanes import count_lanes, in_lanes
from sprout_hf.engine.matmul import adding_to, narrowing_into

Gradients = list[Tensor | None]  # one for each parameter
# From tokens' log-probabilities and weights, to the slope of the loss in each log-probability, up to one factor.
Slopes = Callable[[Tensor, Tensor], Tensor]


@dataclass
class _Lane:
    groups: list[list[int]]  # the documents of each micro-batch
    places: list[Tensor]  # where each micro-batch's scores lie among the whole batch's
    scores: list[Scores] = field(default_factory=list)
    gradients: Gradients = field(default_factory=list)


class MicroBatches:
    """With `slopes`, each micro-batch's backward pass follows its forward pass at once, and frees its activations.

    Without, they wait for `backward`, and those beyond `held_tokens` run again then. With no `parameters`,
    nothing is differentiated. With `trls_forward`, its head is used.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        documents: Sequence[Document],
        head: Head,
        parameters: Sequence[Tensor],
        slopes: Slopes | None,
        before_each: Callable[[], None],
        trls_forward: Callable[..., ModelOutput] | None = None,
    ) -> None:
        self.trls_forward = trls_forward
        self.model, self.documents, self.head, self.parameters = model, documents, head, parameters
        self.slopes, self.before_each = slopes if parameters else None, before_each
        count = count_lanes(model)
        groups = unpadded_groups(model, documents, head.chunk_tokens, count)
        starts = [0, *accumulate(len(document.weights) for document in documents)]
        spans = [np.concatenate([np.arange(starts[i], starts[i + 1]) for i in group]) for group in groups]
        places = [torch.from_numpy(span).to(model.device) for span in spans]
        self._held = max(1, held_tokens(model) // head.chunk_tokens // count)  # micro-batches in each lane
        self._weights = torch.from_numpy(np.concatenate([document.weights for document in documents])).to(model.device)
        self._lanes = [_Lane(groups[lane::count], places[lane::count]) for lane in range(min(count, len(groups)))]

    def forward(self) -> Scores:
        """The scores of all documents, in their order."""
        copies: dict[Tensor, Tensor] = {}
        in_lanes(lambda lane: self._forward(lane, copies), self._lanes)
        order = torch.cat([places for lane in self._lanes for places in lane.places]).argsort()
        joined = join([scores for lane in self._lanes for scores in lane.scores])
        scores = {name: values.detach()[order] for name, values in joined.items()}
        self._assumed = self.slopes and self.slopes(scores["log_probs"], self._weights).clone()
        return scores

    def backward(self, slopes: Tensor) -> Gradients | None:
        """The gradients of a loss with these slopes. None if they are not the assumed ones, or on a second call."""
        lanes, self._lanes = self._lanes, []
        factor = 1.0 if self._assumed is None else _ratio(slopes, self._assumed)
        if not lanes or factor is None:
            return None
        if self._assumed is None:
            in_lanes(lambda lane: self._differentiate(lane, lane.scores, [slopes[own] for own in lane.places]), lanes)
        total, *others = (lane.gradients for lane in lanes)
        for other in others:
            total = _add(total, other)
        return total if factor == 1 else [None if own is None else own.mul_(factor) for own in total]

    def _forward(self, lane: _Lane, copies: dict[Tensor, Tensor]) -> None:
        for group, places in zip(lane.groups, lane.places, strict=True):
            self.before_each()
            with torch.set_grad_enabled(bool(self.parameters)), narrowing_into(copies):
                documents = [self.documents[i] for i in group]
                if self.parameters and not self.slopes and len(lane.scores) >= self._held:
                    alone = len(self._lanes) == 1  # lanes have no dropout, and must leave the random state alone
                    scores = checkpoint(self._score, documents, True, use_reentrant=False, preserve_rng_state=alone)
                else:
                    scores = self._score(documents, keep_probs=self.slopes is not None or not lane.scores)
            if self.slopes:
                self._differentiate(lane, [scores], [self.slopes(scores["log_probs"].detach(), self._weights[places])])
                scores = {name: values.detach() for name, values in scores.items()}
            lane.scores.append(scores)

    def _score(self, documents: list[Document], keep_probs: bool) -> Scores:
        if self.trls_forward:
            return scores_from_trl(self.trls_forward, documents, self.head, self.model.device)
        return unpadded_scores(self.model, documents, self.head, keep_probs)

    def _differentiate(self, lane: _Lane, scores: list[Scores], slopes: list[Tensor]) -> None:
        totals = {own: total for own, total in zip(self.parameters, lane.gradients, strict=False) if total is not None}
        with adding_to(totals), torch.autocast(self.model.device.type, enabled=False):  # backward is never autocast
            found = torch.autograd.grad(
                [own["log_probs"] for own in scores], self.parameters, slopes, allow_unused=True
            )
        lane.gradients = _add(lane.gradients, found) if lane.gradients else list(found)


def _add(total: Gradients, more: Sequence[Tensor | None]) -> Gradients:
    return [b if a is None else a if b is None else a.add_(b) for a, b in zip(total, more, strict=True)]


def _ratio(slopes: Tensor, assumed: Tensor) -> float | None:
    """The factor that turns `assumed` into `slopes`, if there is one. A loss that is not finite passes that on."""
    largest = assumed.abs().argmax()
    factor = slopes[largest] / assumed[largest] if assumed[largest] else slopes[largest]
    tolerance = 1e-5 * float(slopes[largest].abs())
    fits = not factor.isfinite() or torch.allclose(slopes, factor * assumed, rtol=1e-4, atol=tolerance)
    return float(factor) if fits else None
