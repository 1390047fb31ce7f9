"""The forward pass for training, evaluation and the client. It computes only the logits that are scored."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from sprout_hf.engine.attention import TreeAttention, enable_unpadded
from sprout_hf.engine.batching import PrefixTree, balanced_groups, sharing_groups, similar_groups
from sprout_hf.engine.layers import Layers, has_stock_layers, module_states
from sprout_hf.engine.linear import Head, Scores, fast_matmul, pad_rows, score_logits
from sprout_hf.loading.devices import spare_memory
from sprout_hf.loading.inspection import CausalLM, context_length, without_peft
from sprout_hf.tokenization.sequences import IGNORE, TokenSequence
from sprout_hf.utils.display import progress_bar

_HELD_BYTES = 2 << 30  # the most memory for activations that wait for a backward pass


def micro_batch_scores(
    model: CausalLM, sequences: Sequence[TokenSequence], head: Head, keep_probs: bool = True
) -> Scores:
    """Return the scores of one micro-batch on a CPU. It is padded only if the model cannot keep its rows apart."""
    model = without_peft(model)
    if not enable_unpadded(model):
        inputs, scored, targets = _padded(sequences, model.device)
        with fast_matmul(model, scored.numel()):
            hidden = model.base_model(**inputs).last_hidden_state
        return head(model, hidden[scored], targets, keep_probs)
    share = shares_prefixes(model)
    tree = PrefixTree(sequences, share=share)
    hidden = _scored_states(model, tree, has_dropout=not share)
    padded_targets = np.resize(tree.targets[tree.scored], len(hidden))  # padding rows may have any target
    scores, order = head(model, hidden, torch.from_numpy(padded_targets), keep_probs), tree.score_order()
    return {name: values.index_select(0, torch.from_numpy(order)) for name, values in scores.items()}


def _scored_states(model: PreTrainedModel, tree: PrefixTree, has_dropout: bool) -> Tensor:
    """Return the last hidden states at `tree.scored`, which `pad_rows` may have padded."""
    # The model's own code refuses a row beyond its context, draws the dropout masks, and checkpoints activations.
    fits = tree.positions.max() < context_length(model.config)
    if has_dropout or not fits or not has_stock_layers(model) or model.is_activation_checkpointing:
        ids, positions = torch.from_numpy(tree.inputs), torch.from_numpy(tree.positions)
        return module_states(model, ids, positions, TreeAttention(tree))[torch.from_numpy(tree.scored)]

    def pad(rows: np.ndarray) -> Tensor:
        return pad_rows(rows, model.config.hidden_size)

    last = TreeAttention(tree, scored_only=True)
    hidden = Layers(model)(pad(tree.inputs), pad(tree.positions), TreeAttention(tree), (pad(last.rows), last))
    return hidden.index_select(0, pad(np.searchsorted(last.rows, tree.scored)))


def _padded(sequences: Sequence[TokenSequence], device: torch.device) -> tuple[dict, Tensor, Tensor]:
    """Return a model's inputs padded on the right, a mask of the scored positions, and their targets."""
    ids = pad_sequence([torch.from_numpy(sequence.inputs) for sequence in sequences], True).to(device)
    targets = pad_sequence([torch.from_numpy(sequence.targets) for sequence in sequences], True, IGNORE).to(device)
    scored = targets != IGNORE
    return {"input_ids": ids, "use_cache": False}, scored, targets[scored]  # no real token can see the padding


def shares_prefixes(model: CausalLM) -> bool:
    """Return whether common prefixes are computed once. With dropout, each sequence needs its own mask."""
    dropout_rates = (module.p for module in model.modules() if isinstance(module, nn.Dropout))
    return enable_unpadded(model) and not any(dropout_rates)


def target_logprobs(model: CausalLM, sequences: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
    """Return the log-probabilities of each sequence's scored targets, for any causal model on any device."""
    if enable_unpadded(model):
        scores = micro_batch_scores(model, sequences, Head(micro_batch_tokens(model)))
    else:
        # The model's own forward pass runs, since it may do anything to its logits. Its head sees only scored rows.
        inputs, scored, targets = _padded(sequences, model.device)
        with (
            without_peft(model)
            .get_output_embeddings()
            .register_forward_pre_hook(lambda _, states: states[0][:, -scored.shape[1] :][scored][None])
        ):
            scores = score_logits(model(**inputs).logits[0].float(), targets)
    return scores["log_probs"].split([len(sequence.weights) for sequence in sequences])


def micro_batch_tokens(model: CausalLM) -> int:
    """Return how many tokens to run at once: few enough for a CPU's cache, or for a GPU's memory."""
    config = model.config.get_text_config()
    if model.device.type == "cpu":
        return 1024 if config.hidden_size <= 256 else 512
    bytes_per_token = _activation_bytes(model) * torch.is_grad_enabled() + 12 * config.vocab_size
    return int(np.clip(spare_memory(model.device) // bytes_per_token, 256, 65_536))


def held_tokens(model: CausalLM) -> int:
    """Return how many tokens' activations may wait for a backward pass."""
    return _HELD_BYTES // _activation_bytes(model)


def _activation_bytes(model: CausalLM) -> int:
    config = model.config.get_text_config()
    return 64 * config.hidden_size * config.num_hidden_layers


def micro_batches_of(
    model: CausalLM, sequences: Sequence[TokenSequence], budget: int | None = None, workers: int = 1
) -> list[list[int]]:
    """Group the indices of `sequences` into micro-batches of about `budget` tokens."""
    budget, lengths = budget or micro_batch_tokens(model), list(map(len, sequences))
    if not enable_unpadded(model):
        return similar_groups(lengths, budget)
    if shares_prefixes(model):
        return sharing_groups(sequences, budget, workers)
    return [group for group in balanced_groups(lengths, budget, workers) if group]


@torch.no_grad()
def score(model: CausalLM, sequences: Sequence[TokenSequence], description: str | None = "Scoring") -> list[Tensor]:
    """Return `target_logprobs` for any number of sequences, in micro-batches and without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(sequences), "row") as bar:
        for group in micro_batches_of(model, sequences):
            results.update(zip(group, target_logprobs(model, [sequences[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(sequences))]
