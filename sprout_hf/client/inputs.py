"""Check what the caller sends. Only Tinker's public methods are used, so its own objects work too."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from sprout_hf.client.types import Datum
from sprout_hf.data.encoding import Document
from sprout_hf.errors import SproutError


def token_ids(values: ArrayLike, vocab_size: int, what: str) -> np.ndarray:
    ids = np.asarray(values)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise SproutError(f"{what} must be a flat list of one or more whole numbers")
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise SproutError(f"{what} has the id {outside[0]}, outside the vocabulary of {vocab_size}")
    return ids.astype(np.int64)


def read_data(
    data: Sequence[Datum], names: Sequence[str], vocab_size: int, context: int
) -> tuple[list[Document], list[dict[str, torch.Tensor]]]:
    """Each datum as a document that is scored everywhere, and its loss inputs called `names`."""
    if not data:
        raise SproutError("data is empty")
    documents, inputs = [], []
    for index, datum in enumerate(data):
        ids = token_ids(datum.model_input.to_ints(), vocab_size, f"datum {index}: model_input")
        if len(ids) > context:
            raise SproutError(f"datum {index}: model_input has {len(ids)} tokens, beyond the context of {context}")
        arrays = {}
        for name in ("target_tokens", *names):
            if name not in datum.loss_fn_inputs:
                raise SproutError(f"datum {index}: loss_fn_inputs has no {name!r}")
            array = arrays[name] = datum.loss_fn_inputs[name].to_numpy()
            if array.shape != ids.shape:
                raise SproutError(f"datum {index}: {name} has shape {list(array.shape)}, for {len(ids)} input tokens")
            if not np.isfinite(array).all():
                raise SproutError(f"datum {index}: {name} holds NaN or infinity")
        targets = token_ids(arrays.pop("target_tokens"), vocab_size, f"datum {index}: target_tokens")
        documents.append(Document(ids, targets, np.ones(len(ids), np.float32)))
        inputs.append({name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()})
    return documents, inputs
