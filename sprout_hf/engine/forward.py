"""The forward pass under training, evaluation and the client: no padding, and logits only where they are scored."""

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
    Attend,
    TreeAttention,
    WithinSequences,
    backbone_inputs,
    enable_unpadded,
    flatten,
    hidden_states,
)
from sprout_hf.engine.batching import PrefixTree, balanced_groups, sharing_groups, similar_groups
from sprout_hf.engine.linear import Head, Scores, fast_matmul, filled_up, linear, score_logits
from sprout_hf.loading.models import CausalLM, context_of, without_peft
from sprout_hf.model.modeling_sprout import rotate

_FAMILIES = {"sprout": "Sprout", "llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}

_HELD_BYTES = 2 << 30


def is_llama_shaped(model: Any) -> bool:
    """On a CPU, in float32, and with nothing hooked or patched into the modules that would be passed over."""
    config, backbone = model.config, model.base_model
    if not (family := _FAMILIES.get(config.model_type)) or getattr(config, "hidden_act", "silu") != "silu":
        return False
    parts = {backbone: "Model", backbone.norm: "RMSNorm"}
    for layer in backbone.layers:
        parts |= {layer: "DecoderLayer", layer.self_attn: "Attention", layer.mlp: "MLP"}
        parts |= {layer.input_layernorm: "RMSNorm", layer.post_attention_layernorm: "RMSNorm"}
    stock = all(type(own).__name__ == family + kind and _is_untouched(own) for own, kind in parts.items())
    return stock and backbone.norm.weight.is_cpu and model.dtype == torch.float32


def is_plain_linear(layer: nn.Module) -> bool:
    """A linear layer, with or without ordinary LoRA."""
    if type(layer) is not lora.Linear:
        return type(layer) is nn.Linear and _is_untouched(layer)
    special = layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return is_plain_linear(layer.base_layer) and _is_untouched(layer) and not special


def adapters_of(layer: Any) -> list[str]:
    """Those that a plain linear layer applies."""
    enabled = type(layer) is lora.Linear and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if enabled else []


def embed(backbone: Any, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    """The first hidden states of these rows, and their rotation: cosines and signed sines, (2, rows, 1, head_dim)."""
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


# The layers of a Llama-shaped model over a `PrefixTree`, with less work than calling them does.
#
# The last layer gives unscored rows only keys and values, and norms and LoRA make fewer passes over the activations.


def scored_states(model: PreTrainedModel, tree: PrefixTree) -> Tensor:
    """What the head reads at `tree.scored`, `filled_up`."""
    backbone: Any = model.base_model
    project = partial(_project, model)
    fill = partial(filled_up, width=backbone.config.hidden_size)
    hidden, rotation = embed(backbone, fill(tree.inputs), fill(tree.positions))
    attend, eps = TreeAttention(tree), backbone.config.rms_norm_eps

    def norm(module: Any, states: Tensor) -> Tensor:
        return _RMSNorm.apply(states, module.weight, eps)

    def heads(states: Tensor, turn: Tensor | None) -> Tensor:
        states = states.unflatten(1, (-1, attention.head_dim))
        return (states if turn is None else rotate(states, turn)).transpose(0, 1)[None]

    for index, layer in enumerate(backbone.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, norm(layer.input_layernorm, hidden)
        key, value = (
            heads(project(attention.k_proj, normed), rotation),
            heads(project(attention.v_proj, normed), None),
        )
        if layer is backbone.layers[-1]:
            attend = TreeAttention(tree, scored_only=True)
            rows = fill(attend.rows)
            hidden, normed = hidden.index_select(0, rows), normed.index_select(0, rows)
            rotation = None if rotation is None else rotation[:, rows]
        query = heads(project(attention.q_proj, normed), rotation)
        mixed = attend(index, query, key, value, attention.head_dim**-0.5).squeeze(0).flatten(1)
        hidden = hidden + project(attention.o_proj, mixed)
        normed = norm(layer.post_attention_layernorm, hidden)
        hidden = hidden + project(mlp.down_proj, silu(project(mlp.gate_proj, normed)) * project(mlp.up_proj, normed))
    return norm(backbone.norm, hidden.index_select(0, fill(np.searchsorted(attend.rows, tree.scored))))


def _project(model: PreTrainedModel, layer: Any, inputs: Tensor) -> Tensor:
    if not is_plain_linear(layer):
        with fast_matmul(model, len(inputs)):
            return layer(inputs)
    outputs = linear(inputs, layer.weight, layer.bias)
    for name in adapters_of(layer):
        narrow = linear(layer.lora_dropout[name](inputs), layer.lora_A[name].weight)
        outputs.addmm_(narrow, layer.lora_B[name].weight.T.to(outputs.dtype), alpha=layer.scaling[name])
    return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: nn.Parameter, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """On a CPU, only LayerNorm has a fused kernel. Given a mean of zero, it differs by the mean's own term."""
        inputs, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        for_inputs, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return for_inputs.add_(gradient.mv(weight)[:, None].mul_(scale), alpha=1 / len(weight)), for_weight, None


def unpadded_scores(model: CausalLM, sequences: Sequence[TokenSequence], head: Head, keep_probs: bool = True) -> Scores:
    """The scores of one micro-batch. The model must have passed `enable_unpadded`."""
    model, device = without_peft(model), model.device
    tree = PrefixTree(sequences, share=shares_prefixes(model))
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
    fused_forward: Callable[..., ModelOutput], sequences: Sequence[TokenSequence], head: Head, device: torch.device
) -> Scores:
    """Like `unpadded_scores`, with TRL's head, which on CUDA is a kernel that never holds the logits."""
    tree = PrefixTree(sequences, share=False)
    inputs, targets = backbone_inputs(*_backbone_arguments(tree, device)), flatten([tree.targets], device)
    output = fused_forward(**inputs, shift_labels=targets, fused_lm_head=True)
    none = torch.zeros(targets.shape, device=device)  # a reference model's head has no metrics
    places = torch.from_numpy(tree.scored).to(device)
    return {name: output.get(name, none)[0, places] for name in ("log_probs", *head.metrics)}


def shares_prefixes(model: CausalLM) -> bool:
    """Not under dropout, where each row has a mask of its own."""
    return model.device.type == "cpu" and not any(isinstance(own, nn.Dropout) and own.p for own in model.modules())


def _backbone_arguments(tree: PrefixTree, device: torch.device) -> tuple[Attend, Tensor, Tensor]:
    attend = TreeAttention(tree) if tree.shares else WithinSequences(list(map(len, tree.paths)), device)
    return attend, flatten([tree.inputs], device), flatten([tree.positions], device)


def target_logprobs(model: CausalLM, sequences: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
    """For each document, the log-probabilities of its scored targets, from any causal model."""
    if enable_unpadded(model):
        scores = unpadded_scores(model, sequences, Head(micro_batch_tokens(model)))
    else:
        # Padding on the right needs no mask, since no real token comes after it.
        ids = pad_sequence([torch.from_numpy(sequence.inputs) for sequence in sequences], batch_first=True)
        scored = [np.flatnonzero(sequence.targets != IGNORE) for sequence in sequences]
        last = ids.shape[1] - min((own[0] for own in scored if len(own)), default=0)
        padded = model(input_ids=ids.to(model.device), use_cache=False, **only_last_logits(model, int(last))).logits
        logits = torch.cat([row[own - ids.shape[1]] for row, own in zip(padded, scored, strict=True)])
        targets = flatten([own.targets[places] for own, places in zip(sequences, scored, strict=True)], model.device)
        scores = score_logits(logits.float(), targets[0])
    return scores["log_probs"].split([len(sequence.weights) for sequence in sequences])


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
def score(model: CausalLM, sequences: Sequence[TokenSequence], description: str = "Scoring") -> list[Tensor]:
    """`target_logprobs` for any number of documents, without gradients."""
    results: dict[int, Tensor] = {}
    with progress_bar(description, len(sequences), "row") as bar:
        for group in micro_batches_of(model, sequences):
            results.update(zip(group, target_logprobs(model, [sequences[index] for index in group]), strict=True))
            bar.update(len(group))
    return [results[index] for index in range(len(sequences))]
