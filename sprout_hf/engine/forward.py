"""The forward pass for training, evaluation and the client. It skips padding, and computes only scored logits."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from sprout_hf.data.tokenization import IGNORE, TokenSequence
from sprout_hf.display import progress_bar
from sprout_hf.engine.attention import (
    LLAMA_STYLE,
    Attend,
    PackedAttention,
    TreeAttention,
    backbone_inputs,
    enable_unpadded,
    flatten,
    hidden_states,
)
from sprout_hf.engine.batching import PrefixTree, balanced_groups, sharing_groups, similar_groups
from sprout_hf.engine.linear import Head, Scores, fast_matmul, linear, pad_rows, score_logits
from sprout_hf.loading.models import CausalLM, context_length, without_peft
from sprout_hf.model.modeling_sprout import rotate

_HELD_BYTES = 2 << 30  # on a CPU, the most memory for activations that wait for a backward pass


def has_llama_layers(model: Any) -> bool:
    """Return whether the engine may compute the layers itself, without calling their modules.

    They must be exactly Llama's, in float32 on a CPU, and have no hooks or patches, which would be skipped.
    """
    config, backbone = model.config, model.base_model
    if not (prefix := LLAMA_STYLE.get(config.model_type)) or getattr(config, "hidden_act", "silu") != "silu":
        return False
    suffixes = {backbone: "Model", backbone.norm: "RMSNorm"}
    for layer in backbone.layers:
        suffixes |= {layer: "DecoderLayer", layer.self_attn: "Attention", layer.mlp: "MLP"}
        suffixes |= {layer.input_layernorm: "RMSNorm", layer.post_attention_layernorm: "RMSNorm"}
    stock = all(
        type(module).__name__ == prefix + suffix and _is_untouched(module) for module, suffix in suffixes.items()
    )
    return stock and backbone.norm.weight.is_cpu and model.dtype == torch.float32


def is_plain_linear(layer: nn.Module) -> bool:
    """Return whether `layer` is an unmodified linear layer, with or without ordinary LoRA."""
    if type(layer) is not lora.Linear:
        return type(layer) is nn.Linear and _is_untouched(layer)
    special = layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return is_plain_linear(layer.base_layer) and _is_untouched(layer) and not special


def adapters_of(layer: Any) -> list[str]:
    """Return the names of the LoRA adapters that a plain linear layer applies."""
    enabled = type(layer) is lora.Linear and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if enabled else []


def embed(backbone: Any, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the embeddings, and any RoPE rotation: cosines and signed sines of shape (2, rows, 1, head_dim)."""
    hidden = backbone.embed_tokens(ids)
    if backbone.rotary_emb is None:
        return hidden + backbone.embed_positions(positions), None
    if backbone.config.model_type == "sprout":
        return hidden, backbone.rotary_emb(positions)
    cos, sin = backbone.rotary_emb(hidden, positions[:, None])
    first, second = sin.chunk(2, -1)
    return hidden, torch.stack([cos, torch.cat([-first, second], -1)])


def _is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in vars(module)


def scored_states(model: PreTrainedModel, tree: PrefixTree) -> Tensor:
    """Return a Llama-shaped model's last hidden states at `tree.scored`, padded by `pad_rows`.

    This does less work than calling the layers. The last layer computes only keys and values for unscored rows, and
    norms and LoRA make fewer passes over the activations.
    """
    backbone: Any = model.base_model
    project = partial(_project, model)
    pad = partial(pad_rows, width=backbone.config.hidden_size)
    hidden, rotation = embed(backbone, pad(tree.inputs), pad(tree.positions))
    attend, eps = TreeAttention(tree), backbone.config.rms_norm_eps

    def norm(module: Any, states: Tensor) -> Tensor:
        return _RMSNorm.apply(states, module.weight, eps)

    def heads(states: Tensor, rotary: Tensor | None) -> Tensor:
        states = states.unflatten(1, (-1, attention.head_dim))
        return (states if rotary is None else rotate(states, rotary)).transpose(0, 1)[None]

    for index, layer in enumerate(backbone.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, norm(layer.input_layernorm, hidden)
        key = heads(project(attention.k_proj, normed), rotation)
        value = heads(project(attention.v_proj, normed), None)
        if layer is backbone.layers[-1]:
            attend = TreeAttention(tree, scored_only=True)
            rows = pad(attend.rows)
            hidden, normed = hidden.index_select(0, rows), normed.index_select(0, rows)
            rotation = None if rotation is None else rotation[:, rows]
        query = heads(project(attention.q_proj, normed), rotation)
        mixed = attend(index, query, key, value, attention.head_dim**-0.5).squeeze(0).flatten(1)
        hidden = hidden + project(attention.o_proj, mixed)
        normed = norm(layer.post_attention_layernorm, hidden)
        hidden = hidden + project(mlp.down_proj, silu(project(mlp.gate_proj, normed)) * project(mlp.up_proj, normed))
    return norm(backbone.norm, hidden.index_select(0, pad(np.searchsorted(attend.rows, tree.scored))))


def _project(model: PreTrainedModel, layer: Any, inputs: Tensor) -> Tensor:
    if not is_plain_linear(layer):
        with fast_matmul(model, len(inputs)):
            return layer(inputs)
    outputs = linear(inputs, layer.weight, layer.bias)
    for name in adapters_of(layer):
        low_rank = linear(layer.lora_dropout[name](inputs), layer.lora_A[name].weight)
        outputs.addmm_(low_rank, layer.lora_B[name].weight.T.to(outputs.dtype), alpha=layer.scaling[name])
    return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: nn.Parameter, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Use LayerNorm's kernel, the only fused one on a CPU, with a mean of zero, and cancel the mean's term."""
        inputs, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        grad_inputs.add_(grad_output.mv(weight)[:, None].mul_(scale), alpha=1 / len(weight))
        return grad_inputs, grad_weight, None


def unpadded_scores(model: CausalLM, sequences: Sequence[TokenSequence], head: Head, keep_probs: bool = True) -> Scores:
    """Return the scores of one micro-batch. `enable_unpadded` must have succeeded for the model."""
    model, device = without_peft(model), model.device
    tree = PrefixTree(sequences, share=shares_prefixes(model))
    # The model's own code refuses a row beyond its context, and knows how to checkpoint its activations.
    fits = tree.positions.max() < context_length(model.config)
    if tree.shares and fits and has_llama_layers(model) and not model.is_activation_checkpointing:
        hidden = scored_states(model, tree)
    else:
        hidden = hidden_states(model, *_backbone_arguments(tree, device))[0, torch.from_numpy(tree.scored).to(device)]
    targets = np.resize(tree.targets[tree.scored], len(hidden))  # padding rows may have any target
    scores = head(model, hidden, torch.from_numpy(targets).to(device), keep_probs)
    if not tree.shares:
        return scores
    order = torch.from_numpy(tree.score_order())
    return {name: values.index_select(0, order) for name, values in scores.items()}


def scores_from_trl(
    fused_forward: Callable[..., ModelOutput], sequences: Sequence[TokenSequence], head: Head, device: torch.device
) -> Scores:
    """Score like `unpadded_scores`, but with TRL's head, which on CUDA is a kernel that never holds the logits."""
    tree = PrefixTree(sequences, share=False)
    inputs, targets = backbone_inputs(*_backbone_arguments(tree, device)), flatten([tree.targets], device)
    output = fused_forward(**inputs, shift_labels=targets, fused_lm_head=True)
    zeros = torch.zeros(targets.shape, device=device)  # a reference model's head has no metrics
    scored = torch.from_numpy(tree.scored).to(device)
    return {name: output.get(name, zeros)[0, scored] for name in ("log_probs", *head.metrics)}


def shares_prefixes(model: CausalLM) -> bool:
    """Return whether common prefixes are computed once: on a CPU, unless dropout needs a mask for each sequence."""
    dropout_rates = (module.p for module in model.modules() if isinstance(module, nn.Dropout))
    return model.device.type == "cpu" and not any(dropout_rates)


def _backbone_arguments(tree: PrefixTree, device: torch.device) -> tuple[Attend, Tensor, Tensor]:
    attend = TreeAttention(tree) if tree.shares else PackedAttention(list(map(len, tree.paths)), device)
    return attend, flatten([tree.inputs], device), flatten([tree.positions], device)


def target_logprobs(model: CausalLM, sequences: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
    """Return the log-probabilities of each sequence's scored targets. Any causal model will do."""
    if enable_unpadded(model):
        scores = unpadded_scores(model, sequences, Head(micro_batch_tokens(model)))
    else:
        # Padding on the right needs no mask, since no real token comes after it.
        ids = pad_sequence([torch.from_numpy(sequence.inputs) for sequence in sequences], batch_first=True)
        scored = [np.flatnonzero(sequence.targets != IGNORE) for sequence in sequences]
        last = ids.shape[1] - min((columns[0] for columns in scored if len(columns)), default=0)
        padded = model(input_ids=ids.to(model.device), use_cache=False, **only_last_logits(model, int(last))).logits
        logits = torch.cat([row[columns - ids.shape[1]] for row, columns in zip(padded, scored, strict=True)])
        targets = [sequence.targets[columns] for sequence, columns in zip(sequences, scored, strict=True)]
        scores = score_logits(logits.float(), flatten(targets, model.device)[0])
    return scores["log_probs"].split([len(sequence.weights) for sequence in sequences])


def only_last_logits(model: CausalLM, count: int) -> dict[str, int]:
    """Return the keyword arguments that ask for only the last `count` logits, if the model takes any."""
    supported = "logits_to_keep" in inspect.signature(without_peft(model).forward).parameters
    return {"logits_to_keep": count} if supported else {}


def micro_batch_tokens(model: CausalLM, training: bool = False) -> int:
    """Return how many tokens to run at once: few enough for a CPU's cache, or for a GPU's memory."""
    config = model.config.get_text_config()
    if model.device.type == "cpu":
        return 1024 if config.hidden_size <= 256 else 512
    bytes_per_token = _activation_bytes(model) + 12 * config.vocab_size
    memory = torch.cuda.get_device_properties(model.device).total_memory if model.device.type == "cuda" else 8 << 30
    # A trained weight also has a gradient, a micro-batch's gradient, and Adam's two moments.
    taken = sum(
        param.numel() * (20 if param.requires_grad and training else param.element_size())
        for param in model.parameters()
    )
    return int(np.clip((memory - taken) // 3 // bytes_per_token, 256, 65_536))


def held_tokens(model: CausalLM) -> int:
    """Return how many tokens' activations may wait for a backward pass: 0 on a GPU, which one micro-batch fills."""
    return _HELD_BYTES // _activation_bytes(model) if model.device.type == "cpu" else 0


def _activation_bytes(model: CausalLM) -> int:
    config = model.config.get_text_config()
    return 64 * config.hidden_size * config.num_hidden_layers


def unpadded_groups(
    model: CausalLM, sequences: Sequence[TokenSequence], budget: int, workers: int = 1
) -> list[list[int]]:
    if shares_prefixes(model):
        return sharing_groups(sequences, budget, workers)
    return [group for group in balanced_groups(list(map(len, sequences)), budget, workers) if group]


def micro_batches_of(model: CausalLM, sequences: Sequence[TokenSequence]) -> list[list[int]]:
    budget = micro_batch_tokens(model, torch.is_grad_enabled())
    if enable_unpadded(model):
        return unpadded_groups(model, sequences, budget)
    return similar_groups(list(map(len, sequences)), budget)


@torch.no_grad()
def score(model: CausalLM, sequences: Sequence[TokenSequence], description: str | None = "Scoring") -> list[Tensor]:
    """Return `target_logprobs` for any number of sequences, in micro-batches and without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(sequences), "row") as bar:
        for group in micro_batches_of(model, sequences):
            results.update(zip(group, target_logprobs(model, [sequences[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(sequences))]
