"""The forward pass under training, evaluation and the client: no padding, and the head on scored positions only."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sprout_hf.data.encoding import IGNORE, Document
from sprout_hf.engine.attention import WithinDocuments, enable_unpadded, flatten, hidden_states
from sprout_hf.engine.head import Head, Scores, score_logits
from sprout_hf.loading.models import CausalLM
from sprout_hf.progress import progress_bar


def unpadded_scores(model: CausalLM, documents: Sequence[Document], head: Head, keep_probs: bool = True) -> Scores:
    """The scores of one micro-batch. The model must have passed `enable_unpadded`."""
    device = model.device
    ids = flatten([document.inputs for document in documents], device)
    positions = flatten([np.arange(len(own)) if own.positions is None else own.positions for own in documents], device)
    hidden = hidden_states(model, WithinDocuments([len(document) for document in documents], device), ids, positions)
    places, targets = _scored(documents, device)
    return head(model, hidden[0, places], targets, keep_probs)


def target_logprobs(model: CausalLM, documents: Sequence[Document]) -> tuple[Tensor, ...]:
    """For each document, the log-probabilities of its scored targets, from any causal model."""
    if enable_unpadded(model):
        scores = unpadded_scores(model, documents, Head(micro_batch_tokens(model)))
    else:
        # Padding on the right needs no mask, since no real token comes after it.
        ids = pad_sequence([torch.from_numpy(document.inputs) for document in documents], batch_first=True)
        padded = model(input_ids=ids.to(model.device), use_cache=False).logits
        logits = torch.cat([row[: len(document)] for row, document in zip(padded, documents, strict=True)])
        places, targets = _scored(documents, model.device)
        scores = score_logits(logits[places].float(), targets)
    return scores["log_probs"].split([len(document.weights) for document in documents])


def _scored(documents: Sequence[Document], device: torch.device) -> tuple[Tensor, Tensor]:
    """Which of the documents' positions are scored, and on which tokens."""
    targets = np.concatenate([document.targets for document in documents])
    places = np.flatnonzero(targets != IGNORE)
    return torch.from_numpy(places).to(device), torch.from_numpy(targets[places]).to(device)


def micro_batch_tokens(model: CausalLM) -> int:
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
def score(model: CausalLM, documents: Sequence[Document], description: str = "Scoring") -> list[Tensor]:
    """`target_logprobs` for any number of documents, without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(documents), "row") as bar:
        for group in balanced_groups([len(document) for document in documents], micro_batch_tokens(model)):
            results.update(zip(group, target_logprobs(model, [documents[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(documents))]
