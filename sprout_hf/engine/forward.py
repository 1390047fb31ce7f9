"""The one forward pass under training, evaluation and the client: no padding, and the head on scored positions only."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sprout_hf.data.encoding import IGNORE, Document
from sprout_hf.engine.attention import WithinDocuments, enable_unpadded, flatten, run_with
from sprout_hf.progress import progress_bar


class _TargetLogprobs(torch.autograd.Function):
    """`log_softmax` and `gather`, with a backward pass that reuses the one vocabulary-wide tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = torch.log_softmax(logits, -1, dtype=torch.float32)
        ctx.save_for_backward(logprobs, targets)
        return logprobs.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        logprobs, targets = ctx.saved_tensors
        return logprobs.exp_().mul_(-gradient[:, None]).scatter_add_(1, targets[:, None], gradient[:, None]), None


def target_logprobs(model: Any, documents: Sequence[Document]) -> tuple[Tensor, ...]:
    """For each document, the log-probabilities of its scored targets. `model` may be wrapped by PEFT or DDP."""
    inner = getattr(model, "module", model)
    device = inner.device
    targets = np.concatenate([document.targets for document in documents])
    scored = np.flatnonzero(targets != IGNORE)
    keep = torch.from_numpy(scored).to(device)
    if enable_unpadded(inner):
        attend = WithinDocuments([len(document) for document in documents], device)
        logits = run_with(model, attend, *flatten([document.inputs for document in documents], device), keep)[0]
    else:
        # Any other causal model. Padding on the right needs no mask, since no real token comes after it.
        ids = pad_sequence([torch.from_numpy(document.inputs) for document in documents], batch_first=True)
        padded = model(input_ids=ids.to(device), use_cache=False).logits
        logits = torch.cat([row[: len(document)] for row, document in zip(padded, documents, strict=True)])[keep]
    logprobs = _TargetLogprobs.apply(logits, torch.from_numpy(targets[scored]).to(device))
    return logprobs.split([len(document.weights) for document in documents])


def micro_batch_tokens(model: Any) -> int:
    """How many tokens to run at once: few enough for a CPU's cache, and for a GPU's memory."""
    config = model.config.get_text_config()
    if model.device.type == "cpu":
        return 1024 if config.hidden_size <= 256 else 512
    bytes_per_token = 64 * config.hidden_size * config.num_hidden_layers + 12 * config.vocab_size
    memory = torch.cuda.get_device_properties(model.device).total_memory if model.device.type == "cuda" else 8 << 30
    return int(np.clip(memory // 4 // bytes_per_token, 512, 65_536))


def balanced_groups(sizes: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Share out the indices of `sizes` evenly over groups of about `budget`, as many as a multiple of `multiple`.

    Groups stay empty only where there are too few items.
    """
    count = min(-(-sum(sizes) // budget), len(sizes))
    groups: list[list[int]] = [[] for _ in range(-(-count // multiple) * multiple)]
    loads = np.zeros(len(groups), np.int64)
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        lightest = loads.argmin()
        groups[lightest].append(index)
        loads[lightest] += sizes[index]
    return groups


@torch.no_grad()
def score(model: Any, documents: Sequence[Document], description: str = "Scoring") -> list[Tensor]:
    """`target_logprobs` for any number of documents, without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(documents), "row") as bar:
        for group in balanced_groups([len(document) for document in documents], micro_batch_tokens(model)):
            results.update(zip(group, target_logprobs(model, [documents[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(documents))]
