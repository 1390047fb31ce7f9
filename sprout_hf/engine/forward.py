"""The forward pass under training, evaluation and the client: no padding, and the head on scored positions only."""

import heapq
import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from sprout_hf.data.encoding import IGNORE, Document
from sprout_hf.engine.attention import Attend, WithinDocuments, backbone_inputs, enable_unpadded, flatten, hidden_states
from sprout_hf.engine.head import Head, Scores, score_logits
from sprout_hf.loading.models import CausalLM, without_peft
from sprout_hf.progress import progress_bar

_HELD_BYTES = 2 << 30


def unpadded_scores(model: CausalLM, documents: Sequence[Document], head: Head, keep_probs: bool = True) -> Scores:
    """The scores of one micro-batch. The model must have passed `enable_unpadded`."""
    places, targets = _scored(documents, model.device)
    return head(model, hidden_states(model, *_end_to_end(documents, model.device))[0, places], targets, keep_probs)


def scores_from_trl(
    fused_forward: Callable[..., ModelOutput], documents: Sequence[Document], head: Head, device: torch.device
) -> Scores:
    """Like `unpadded_scores`, with TRL's head, which on CUDA is a kernel that never holds the logits."""
    targets = flatten([document.targets for document in documents], device)
    output = fused_forward(**backbone_inputs(*_end_to_end(documents, device)), shift_labels=targets, fused_lm_head=True)
    places, _ = _scored(documents, device)
    none = torch.zeros(targets.shape, device=device)  # a reference model's head has no metrics
    return {name: output.get(name, none)[0, places] for name in ("log_probs", *head.metrics)}


def _end_to_end(documents: Sequence[Document], device: torch.device) -> tuple[Attend, Tensor, Tensor]:
    ids = flatten([document.inputs for document in documents], device)
    positions = flatten([np.arange(len(own)) if own.positions is None else own.positions for own in documents], device)
    return WithinDocuments([len(document) for document in documents], device), ids, positions


def target_logprobs(model: CausalLM, documents: Sequence[Document]) -> tuple[Tensor, ...]:
    """For each document, the log-probabilities of its scored targets, from any causal model."""
    if enable_unpadded(model):
        scores = unpadded_scores(model, documents, Head(micro_batch_tokens(model)))
    else:
        # Padding on the right needs no mask, since no real token comes after it.
        ids = pad_sequence([torch.from_numpy(document.inputs) for document in documents], batch_first=True)
        scored = [np.flatnonzero(document.targets != IGNORE) for document in documents]
        last = ids.shape[1] - min((own[0] for own in scored if len(own)), default=0)
        padded = model(input_ids=ids.to(model.device), use_cache=False, **only_last_logits(model, int(last))).logits
        logits = torch.cat([row[own - ids.shape[1]] for row, own in zip(padded, scored, strict=True)])
        scores = score_logits(logits.float(), _scored(documents, model.device)[1])
    return scores["log_probs"].split([len(document.weights) for document in documents])


def only_last_logits(model: CausalLM, count: int) -> dict[str, int]:
    takes_it = "logits_to_keep" in inspect.signature(without_peft(model).forward).parameters
    return {"logits_to_keep": count} if takes_it else {}


def _scored(documents: Sequence[Document], device: torch.device) -> tuple[Tensor, Tensor]:
    """Which of the documents' positions are scored, and on which tokens."""
    targets = np.concatenate([document.targets for document in documents])
    places = np.flatnonzero(targets != IGNORE)
    return torch.from_numpy(places).to(device), torch.from_numpy(targets[places]).to(device)


def micro_batch_tokens(model: CausalLM, training: bool = False) -> int:
    """How many tokens to run at once: few enough for a CPU's cache, and for a GPU's memory."""
    config = model.config.get_text_config()
    if model.device.type == "cpu":
        return 1024 if config.hidden_size <= 256 else 512
    bytes_per_token = _activation_bytes(model) + 12 * config.vocab_size
    memory = torch.cuda.get_device_properties(model.device).total_memory if model.device.type == "cuda" else 8 << 30
    # A trained weight also has a gradient, a micro-batch's gradient, and Adam's two moments.
    taken = sum(
        own.numel() * (20 if own.requires_grad and training else own.element_size()) for own in model.parameters()
    )
    return int(np.clip((memory - taken) // 3 // bytes_per_token, 256, 65_536))


def held_tokens(model: CausalLM) -> int:
    """How many tokens' activations may wait for a backward pass. A GPU's micro-batch is already sized to its memory."""
    return _HELD_BYTES // _activation_bytes(model) if model.device.type == "cpu" else 0


def _activation_bytes(model: CausalLM) -> int:
    config = model.config.get_text_config()
    return 64 * config.hidden_size * config.num_hidden_layers


def balanced_groups(sizes: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Share out the indices of `sizes` evenly over groups of about `budget`, as many as a multiple of `multiple`.

    Groups stay empty only where there are too few items.
    """
    count = min(-(-sum(sizes) // budget), len(sizes))
    groups: list[list[int]] = [[] for _ in range(-(-count // multiple) * multiple)]
    loads = [(0, place) for place in range(len(groups))]
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        load, lightest = loads[0]
        groups[lightest].append(index)
        heapq.heapreplace(loads, (load + sizes[index], lightest))
    return groups


def similar_groups(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """For rows that will be padded: groups of like sizes, which stay within `budget` with their padding."""
    groups: list[list[int]] = []
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        if not groups or (len(groups[-1]) + 1) * sizes[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def micro_batches_of(model: CausalLM, documents: Sequence[Document]) -> list[list[int]]:
    share_out = balanced_groups if enable_unpadded(model) else similar_groups
    return share_out([len(document) for document in documents], micro_batch_tokens(model, torch.is_grad_enabled()))


@torch.no_grad()
def score(model: CausalLM, documents: Sequence[Document], description: str = "Scoring") -> list[Tensor]:
    """`target_logprobs` for any number of documents, without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(documents), "row") as bar:
        for group in micro_batches_of(model, documents):
            results.update(zip(group, target_logprobs(model, [documents[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(documents))]
