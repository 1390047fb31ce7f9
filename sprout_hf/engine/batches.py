"""A collator's batch, padded or packed, as the documents that it holds."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from sprout_hf.data.encoding import IGNORE, Document


def to_documents(
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[Document] | None:
    """Their scored targets are the batch's labels in reading order, and `weights` has one for each of those.

    None for a batch in which a label would be predicted from padding or from another document.
    """
    ids, targets = input_ids.cpu().numpy(), labels[:, 1:].cpu().numpy()
    positions = np.arange(ids.shape[1]) if position_ids is None else position_ids.cpu().numpy()
    positions = np.broadcast_to(positions, ids.shape)
    real = np.ones(ids.shape, bool) if attention_mask is None else attention_mask.cpu().numpy() != 0
    # As in Transformers, only a row without a mask can be packed: a jump in its positions starts a document.
    starts = np.diff(positions) != 1 if attention_mask is None else np.zeros(targets.shape, bool)
    scored = targets != IGNORE
    if (scored & (starts | ~real[:, :-1])).any():
        return None

    spans = []
    for row in range(len(ids)):
        for columns in np.split(np.arange(targets.shape[1]), np.flatnonzero(starts[row]) + 1):
            columns = columns[real[row, columns]]
            if len(own := np.flatnonzero(scored[row, columns])):
                spans.append((row, columns[: own[-1] + 1]))  # nothing after the last label matters
    flat = np.ones(scored.sum(), np.float32) if weights is None else weights.cpu().numpy()
    shares = np.split(flat, list(accumulate(int(scored[span].sum()) for span in spans)))[:-1]
    return [
        Document(ids[span], targets[span], share, positions[span]) for span, share in zip(spans, shares, strict=True)
    ]
