"""The forward pass under training, evaluation and the client: no padding, and the head on scored positions only."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from sprout_hf.data.encoding import IGNORE, Document
from sprout_hf.engine.attention import Attend, WithinDocuments, backbone_inputs, enable_unpadded, flatten, hidden_states
from sprout_hf.engine.grouping import balanced_groups, sharing_groups, similar_groups
from sprout_hf.engine.head import Head, Scores, score_logits
from sprout_hf.engine.layers import scored_states
from sprout_hf.engine.llama_shape import is_llama_shaped
from sprout_hf.engine.prefixes import PrefixTree
from sprout_hf.engine.tree_attention import TreeAttention
from sprout_hf.loading.models import CausalLM, context_of, without_peft
from sprout_hf.progress import progress_bar

_HELD_BYTES = 2 << 30


def unpadded_scores(model: CausalLM, documents: Sequence[Document], head: Head, keep_probs: bool = True) -> Scores:
    """The scores of one micro-batch. The model must have passed `enable_unpadded`."""
    model, device = without_peft(model), model.device
    tree = PrefixTree(documents, share=shares_prefixes(model))
    # The model's own code refuses a row beyond its context, and knows how to checkpoint its activations.
    fits = tree.positions.max() < context_of(model.config)
    if tree.shares and fits and is_llama_shaped(model) and not model.is_activation_checkpointing:
        hidden = scored_states(model, tree)
    else:
        hidden = hidden_states(model, *_backbone_arguments(tree, device))[0, torch.from_numpy(tree.scored).to(device)]
    targets = np.resize(tree.targets[tree.scored], len(hidden))  # any will do for the filling
    scores = head(model, hidden, torch.from_numpy(targets).to(device), keep_probs)
    if not tree.shares:
        return scores
    order = torch.from_numpy(tree.score_order())
    return {name: values.index_select(0, order) for name, values in scores.items()}


def scores_from_trl(
    fused_forward: Callable[..., ModelOutput], documents: Sequence[Document], head: Head, device: torch.device
) -> Scores:
    """Like `unpadded_scores`, with TRL's head, which on CUDA is a kernel that never holds the logits."""
    tree = PrefixTree(documents, share=False)
    inputs, targets = backbone_inputs(*_backbone_arguments(tree, device)), flatten([tree.targets], device)
    output = fused_forward(**inputs, shift_labels=targets, fused_lm_head=True)
    none = torch.zeros(targets.shape, device=device)  # a reference model's head has no metrics
    places = torch.from_numpy(tree.scored).to(device)
    return {name: output.get(name, none)[0, places] for name in ("log_probs", *head.metrics)}


def shares_prefixes(model: CausalLM) -> bool:
    """Not under dropout, where each row has a mask of its own."""
    return model.device.type == "cpu" and not any(isinstance(own, nn.Dropout) and own.p for own in model.modules())


def _backbone_arguments(tree: PrefixTree, device: torch.device) -> tuple[Attend, Tensor, Tensor]:
    attend = TreeAttention(tree) if tree.shares else WithinDocuments(list(map(len, tree.paths)), device)
    return attend, flatten([tree.inputs], device), flatten([tree.positions], device)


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
        targets = flatten([own.targets[places] for own, places in zip(documents, scored, strict=True)], model.device)
        scores = score_logits(logits.float(), targets[0])
    return scores["log_probs"].split([len(document.weights) for document in documents])


def only_last_logits(model: CausalLM, count: int) -> dict[str, int]:
    takes_it = "logits_to_keep" in inspect.signature(without_peft(model).forward).parameters
    return {"logits_to_keep": count} if takes_it else {}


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


def unpadded_groups(model: CausalLM, documents: Sequence[Document], budget: int, lanes: int = 1) -> list[list[int]]:
    if shares_prefixes(model):
        return sharing_groups(documents, budget, lanes)
    return [group for group in balanced_groups(list(map(len, documents)), budget, lanes) if group]


def micro_batches_of(model: CausalLM, documents: Sequence[Document]) -> list[list[int]]:
    budget = micro_batch_tokens(model, torch.is_grad_enabled())
    if enable_unpadded(model):
        return unpadded_groups(model, documents, budget)
    return similar_groups(list(map(len, documents)), budget)


@torch.no_grad()
def score(model: CausalLM, documents: Sequence[Document], description: str = "Scoring") -> list[Tensor]:
    """`target_logprobs` for any number of documents, without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(documents), "row") as bar:
        for group in micro_batches_of(model, documents):
            results.update(zip(group, target_logprobs(model, [documents[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(documents))]
