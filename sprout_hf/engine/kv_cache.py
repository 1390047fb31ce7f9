"""The key-value caches that the sampler decodes with. Each takes the prompts, then one token for each row."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import GenerationMixin, PreTrainedConfig

from sprout_hf.engine.attention import WithinSequences, flatten, hidden_states
from sprout_hf.engine.batching import balanced_groups, common_prefix_length, similar_groups
from sprout_hf.engine.forward import (
    adapters_of,
    embed,
    is_llama_shaped,
    is_plain_linear,
    micro_batch_tokens,
    only_last_logits,
)
from sprout_hf.engine.linear import frozen_linear, logits_of
from sprout_hf.loading.models import CausalLM, without_peft

# (layer, query, key, value), each (rows, heads, head_dim), to (rows, heads * head_dim)
AttendOne = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_MOST_PARAMETERS = 500_000_000  # they are held twice
_PARAMETERS_PER_STEP = 10_000_000  # that can be copied in the time that one step saves

_GROWTH = 128  # positions, at least
_LEAST_SHARED = 16
_LONGEST_REST = 1024  # its mask grows with its square


# One decoding step of a small Llama-shaped model on a CPU, where calling its modules takes longer than its arithmetic.
#
# It works on a copy of the weights: any LoRA is merged in, each norm's scale is folded into the next matrix, and
# matrices that read the same input are joined. So the model must not change while it is in use.


def steps_before_fusing(model: Any) -> float:
    """A short job would not repay the copy. Infinite for a model that this step would not reproduce."""
    parameters = list(model.parameters())
    suits = (
        is_llama_shaped(model)
        and all(own.is_cpu and own.dtype == torch.float32 for own in parameters)
        and not torch.is_autocast_enabled("cpu")
        and all(is_plain_linear(own) for name, own in model.named_modules() if name.endswith(("_proj", "lm_head")))
    )
    count = sum(own.numel() for own in parameters)
    return count // _PARAMETERS_PER_STEP if suits and count <= _MOST_PARAMETERS else math.inf


class FusedStep:
    def __init__(self, model: Any) -> None:
        self.backbone, self.heads = model.base_model, model.config.num_attention_heads
        self.head_dim = self.backbone.layers[0].self_attn.head_dim
        width, size = model.config.hidden_size, sum(own.numel() for own in model.parameters())
        self.floor = torch.tensor(math.sqrt(width * model.config.rms_norm_eps))

        def joined(*layers: Any, after: Any = None) -> Callable[[Tensor], Tensor]:
            weight = torch.cat([_merged(own) for own in layers])
            bias = None if layers[0].bias is None else torch.cat([own.bias for own in layers])
            return frozen_linear(weight if after is None else weight.mul_(after.weight * math.sqrt(width)), bias, size)

        self.layers = [
            (
                joined(own.self_attn.q_proj, own.self_attn.k_proj, own.self_attn.v_proj, after=own.input_layernorm),
                joined(own.self_attn.o_proj),
                joined(own.mlp.gate_proj, own.mlp.up_proj, after=own.post_attention_layernorm),
                joined(own.mlp.down_proj),
            )
            for own in self.backbone.layers
        ]
        self.head = joined(model.get_output_embeddings(), after=self.backbone.norm)

    def __call__(self, ids: Tensor, positions: Tensor, attend: AttendOne) -> Tensor:
        """The logits of each row."""
        (hidden, rotation), heads = embed(self.backbone, ids, positions), self.heads
        for index, (attention_in, attention_out, mlp_in, mlp_out) in enumerate(self.layers):
            states = attention_in(self._unit(hidden)).view(len(ids), -1, self.head_dim)
            turned, value = states.tensor_split([(states.shape[1] + heads) // 2], 1)
            if rotation is not None:
                turned = (turned * rotation[0]).addcmul_(turned.roll(self.head_dim // 2, -1), rotation[1])
            query, key = turned.tensor_split([heads], 1)
            hidden = attention_out(attend(index, query, key, value)).add_(hidden)
            gate, up = mlp_in(self._unit(hidden)).chunk(2, 1)
            hidden = mlp_out(silu(gate).mul_(up)).add_(hidden)
        return self.head(self._unit(hidden))

    def _unit(self, hidden: Tensor) -> Tensor:
        return hidden / torch.linalg.vector_norm(hidden, dim=1, keepdim=True).hypot_(self.floor)


def _merged(layer: Any) -> Tensor:
    """PEFT's own merge and unmerge would round the base's weights."""
    return sum((layer.get_delta_weight(name) for name in adapters_of(layer)), layer.weight)


def cache_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Layers, key/value heads and head size."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, head_dim


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Query heads that share a key head become the rows of one matmul."""
    grouped = query.reshape(*keys.shape[:2], -1, query.shape[-1]).to(keys.dtype)
    if mask is not None and mask.shape[-2] > 1:
        mask = mask.repeat(query.shape[1] // keys.shape[1], 1)
    return scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale).reshape(query.shape)


def _shared_length(prompts: Sequence[Sequence[int]]) -> int:
    """Of a start that is worth reading once for all, such as a system prompt."""
    shared = min(common_prefix_length(prompts), min(map(len, prompts)) - 1)
    worth_it = len(prompts) > 1 and shared >= _LEAST_SHARED and max(map(len, prompts)) - shared <= _LONGEST_REST
    return shared if worth_it else 0


class BatchDecoder:
    """One growing cache for all rows. Each row starts at position 0, and the running rows are the first ones."""

    def __init__(self, model: CausalLM, longest: int) -> None:
        self.model, self.device, self.longest = model, model.device, longest
        self.lengths: list[int] = []
        self._fused: FusedStep | None = None
        self._plain_steps = steps_before_fusing(without_peft(model))

    def _allocate(self, needed: int) -> Tensor:
        layers, heads, head_dim = cache_shape(self.model.config)
        length = min(max(needed * 3 // 2, needed + _GROWTH), self.longest)
        shape = (layers, len(self.lengths), heads, length, head_dim)
        return torch.empty(shape, dtype=self.model.dtype, device=self.device)

    def _grown(self, cache: Tensor, needed: int) -> Tensor:
        larger = self._allocate(needed)
        larger[..., : cache.shape[3], :] = cache[:, : len(self.lengths)]
        return larger

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self.lengths = [len(prompt) for prompt in prompts]
        self.keys, self.values = (self._allocate(max(self.lengths)) for _ in range(2))
        # Masked places still enter the matmuls, so they must hold numbers. They are cleared as they come into reach.
        self.keys[..., : max(self.lengths), :] = 0
        self.values[..., : max(self.lengths), :] = 0
        firsts: dict[tuple[int, ...], int] = {}
        twins = [firsts.setdefault(tuple(prompt), row) for row, prompt in enumerate(prompts)]
        distinct, rows = list(firsts), list(firsts.values())
        if shared := _shared_length(distinct):
            self._prefill([distinct[0][:shared]], [0])
            for cache in (self.keys, self.values):
                cache[:, 1:, :, :shared] = cache[:, :1, :, :shared]
        logits: dict[int, Tensor] = {}
        share_out = similar_groups if shared else balanced_groups
        for group in share_out([len(prompt) - shared for prompt in distinct], micro_batch_tokens(self.model)):
            own = [rows[index] for index in group]
            logits.update(zip(own, self._prefill([distinct[index] for index in group], own, shared), strict=True))
        for row, twin in enumerate(twins):
            for cache in (self.keys, self.values) if row != twin else ():
                cache[:, row, :, shared : self.lengths[row]] = cache[:, twin, :, shared : self.lengths[row]]
        return torch.stack([logits[twin] for twin in twins])

    def _prefill(self, prompts: list[tuple[int, ...]], rows: list[int], start: int = 0) -> Tensor:
        """The cache already has their first `start` positions."""
        lengths = [len(prompt) - start for prompt in prompts]
        within, longest = WithinSequences(lengths, self.device), max(lengths)
        ids = flatten([prompt[start:] for prompt in prompts], self.device)
        positions = flatten([range(start, len(prompt)) for prompt in prompts], self.device)
        owners = flatten([[index] * length for index, length in enumerate(lengths)], self.device)[0]
        places, cached = positions[0], torch.tensor(rows, device=self.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            for cache, states in ((self.keys[layer], key), (self.values[layer], value)):
                cache[cached[owners], :, places] = states[0].transpose(0, 1).to(cache.dtype)
            if not start:
                return within(layer, query, key, value, scale)
            padded = self.keys.new_zeros(len(rows), query.shape[1], longest, query.shape[-1])
            padded[owners, :, places - start] = query[0].transpose(0, 1).to(padded.dtype)
            keys, values = (cache[layer, cached, :, : start + longest] for cache in (self.keys, self.values))
            seen = torch.ones(longest, start + longest, dtype=torch.bool, device=self.device).tril(start)
            return _attend(padded, keys, values, seen, scale)[owners, :, places - start][None]

        last = torch.tensor(list(accumulate(lengths)), device=self.device) - 1
        return logits_of(self.model, hidden_states(self.model, attend, ids, positions)[0, last])

    def step(self, tokens: list[int]) -> Tensor:
        count, reach = len(tokens), max(self.lengths) + 1
        if reach > self.keys.shape[3]:
            self.keys = self._grown(self.keys, reach)
            self.values = self._grown(self.values, reach)
        rows = torch.arange(count, device=self.device)
        positions = torch.tensor(self.lengths, device=self.device)
        self.keys[:, :count, :, reach - 1] = 0
        self.values[:, :count, :, reach - 1] = 0
        mask = None
        if min(self.lengths) + 1 < reach:
            hidden = torch.arange(reach, device=self.device) > positions[:, None, None, None]
            mask = self.keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

        keys, values = (cache[:, :count, :, :reach].unbind() for cache in (self.keys, self.values))

        def attend_one(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
            keys[layer][rows, :, positions] = key.to(self.keys.dtype)
            values[layer][rows, :, positions] = value.to(self.keys.dtype)
            return _attend(query, keys[layer], values[layer], mask, scale).flatten(1)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            return attend_one(layer, query[:, :, 0], key[:, :, 0], value[:, :, 0], scale).view(
                count, 1, -1, key.shape[-1]
            )

        self.lengths = [length + 1 for length in self.lengths]
        ids = torch.tensor(tokens, device=self.device)
        self._plain_steps -= 1
        if self._plain_steps < 0:
            self._fused = self._fused or FusedStep(without_peft(self.model))
            return self._fused(ids, positions, attend_one)
        return logits_of(self.model, hidden_states(self.model, attend, ids[:, None], positions[:, None])[:, 0])

    def remove(self, row: int) -> None:
        """The last row takes this one's place."""
        last, reach = len(self.lengths) - 1, max(self.lengths)
        if row != last:
            self.keys[:, row, :, :reach] = self.keys[:, last, :, :reach]
            self.values[:, row, :, :reach] = self.values[:, last, :, :reach]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()


class SingleDecoder:
    """One row through the model's own cache, for a model that is not Llama-style."""

    def __init__(self, model: CausalLM) -> None:
        self.model, self.cache = model, None
        self._options = {"use_cache": True, **only_last_logits(model, 1)}
        self._ids: list[int] = []

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._ids = list(prompts[0])
        return self._forward(new_tokens=None)

    def step(self, tokens: list[int]) -> Tensor:
        self._ids += tokens
        return self._forward(new_tokens=1)

    def _forward(self, new_tokens: int | None) -> Tensor:
        """The model picks its own inputs, as in `generate`: Phi-3 drops its cache where its RoPE changes."""
        ids = cast(torch.LongTensor, torch.tensor([self._ids], device=self.model.device))
        inputs = cast(GenerationMixin, without_peft(self.model)).prepare_inputs_for_generation(
            ids, next_sequence_length=new_tokens, cache=self.cache, **self._options
        )
        output = self.model(**inputs)
        self.cache = output.cache
        return output.logits[:, -1]

    def remove(self, row: int) -> None:
        self.cache = None
