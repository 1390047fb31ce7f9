"""The sampler's decoders and their key-value caches. `start` reads the prompts, and `step` one token for each row."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import GenerationMixin, PreTrainedConfig

from sprout_hf.engine.attention import PackedAttention, flatten, hidden_states
from sprout_hf.engine.batching import balanced_groups, common_prefix_length, similar_groups
from sprout_hf.engine.forward import (
    adapters_of,
    embed,
    has_llama_layers,
    is_plain_linear,
    micro_batch_tokens,
    only_last_logits,
)
from sprout_hf.engine.linear import frozen_linear, logits_of
from sprout_hf.loading.models import CausalLM, without_peft

# Maps (layer, query, key, value), with states of shape (rows, heads, head_dim), to (rows, heads * head_dim).
AttendOne = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_MOST_PARAMETERS = 500_000_000  # `FusedStep` holds a second copy of them
_PARAMETERS_PER_STEP = 10_000_000  # this many can be copied in the time that one fused step saves

_GROWTH = 128  # the cache grows by at least this many positions
_LEAST_SHARED = 16  # the shortest common prefix of the prompts that is computed only once
_LONGEST_REST = 1024  # the most tokens after that prefix, since their mask grows with the square of their number


def steps_before_fusing(model: CausalLM) -> float:
    """Return how many steps to decode before copying the weights into a `FusedStep`, or infinity for never.

    A short job would not repay the copy, and some models are too large or would not be reproduced by it.
    """
    parameters = list(model.parameters())
    projections = (module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head")))
    supported = (
        has_llama_layers(model)
        and all(param.is_cpu and param.dtype == torch.float32 for param in parameters)
        and not torch.is_autocast_enabled("cpu")
        and all(map(is_plain_linear, projections))
    )
    count = sum(param.numel() for param in parameters)
    return count // _PARAMETERS_PER_STEP if supported and count <= _MOST_PARAMETERS else math.inf


class FusedStep:
    """A decoding step for a small Llama-shaped model on a CPU, where calling modules takes longer than the arithmetic.

    It works on a copy of the weights: any LoRA is merged in, each norm's scale is folded into the next matrix, and
    matrices that read the same input are joined. So the model must not change while this is in use.
    """

    def __init__(self, model: Any) -> None:
        self.backbone, self.heads = model.base_model, model.config.num_attention_heads
        self.head_dim = self.backbone.layers[0].self_attn.head_dim
        width, size = model.config.hidden_size, sum(param.numel() for param in model.parameters())
        self.floor = torch.tensor(math.sqrt(width * model.config.rms_norm_eps))

        def joined(*layers: Any, after: Any = None) -> Callable[[Tensor], Tensor]:
            weight = torch.cat([_merged(layer) for layer in layers])
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            return frozen_linear(weight if after is None else weight.mul_(after.weight * math.sqrt(width)), bias, size)

        self.layers = []
        for layer in self.backbone.layers:
            attention, mlp = layer.self_attn, layer.mlp
            attention_in = joined(attention.q_proj, attention.k_proj, attention.v_proj, after=layer.input_layernorm)
            attention_out = joined(attention.o_proj)
            mlp_in = joined(mlp.gate_proj, mlp.up_proj, after=layer.post_attention_layernorm)
            self.layers.append((attention_in, attention_out, mlp_in, joined(mlp.down_proj)))
        self.head = joined(model.get_output_embeddings(), after=self.backbone.norm)

    def __call__(self, ids: Tensor, positions: Tensor, attend: AttendOne) -> Tensor:
        """Return each row's next-token logits."""
        hidden, rotation = embed(self.backbone, ids, positions)
        for index, (attention_in, attention_out, mlp_in, mlp_out) in enumerate(self.layers):
            states = attention_in(self._unit(hidden)).view(len(ids), -1, self.head_dim)
            query_key, value = states.tensor_split([(states.shape[1] + self.heads) // 2], 1)
            if rotation is not None:
                query_key = (query_key * rotation[0]).addcmul_(query_key.roll(self.head_dim // 2, -1), rotation[1])
            query, key = query_key.tensor_split([self.heads], 1)
            hidden = attention_out(attend(index, query, key, value)).add_(hidden)
            gate, up = mlp_in(self._unit(hidden)).chunk(2, 1)
            hidden = mlp_out(silu(gate).mul_(up)).add_(hidden)
        return self.head(self._unit(hidden))

    def _unit(self, hidden: Tensor) -> Tensor:
        return hidden / torch.linalg.vector_norm(hidden, dim=1, keepdim=True).hypot_(self.floor)


def _merged(layer: Any) -> Tensor:
    """Return the weight with its LoRA added. PEFT's merge and unmerge would leave rounding errors in the base."""
    return sum((layer.get_delta_weight(name) for name in adapters_of(layer)), layer.weight)


def cache_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Return the number of layers, the number of key-value heads, and the head size."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, head_dim


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Compute attention, with the query heads that share a key head as the rows of one matmul."""
    grouped = query.reshape(*keys.shape[:2], -1, query.shape[-1]).to(keys.dtype)
    if mask is not None and mask.shape[-2] > 1:
        mask = mask.repeat(query.shape[1] // keys.shape[1], 1)
    return scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale).reshape(query.shape)


def _shared_length(prompts: Sequence[Sequence[int]]) -> int:
    """Return the length of a common prefix that is worth computing only once, such as a system prompt, or 0."""
    shared = min(common_prefix_length(prompts), min(map(len, prompts)) - 1)
    worth_it = len(prompts) > 1 and shared >= _LEAST_SHARED and max(map(len, prompts)) - shared <= _LONGEST_REST
    return shared if worth_it else 0


class BatchDecoder:
    """A decoder with one growing cache for all rows. Each row starts at position 0, and running rows come first."""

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
        # Masked positions still enter the matmuls, so they must be finite. `step` zeroes each further position.
        self.keys[..., : max(self.lengths), :] = 0
        self.values[..., : max(self.lengths), :] = 0
        first_rows: dict[tuple[int, ...], int] = {}
        originals = [first_rows.setdefault(tuple(prompt), row) for row, prompt in enumerate(prompts)]
        distinct, rows = list(first_rows), list(first_rows.values())
        if shared := _shared_length(distinct):
            self._prefill([distinct[0][:shared]], [0])
            for cache in (self.keys, self.values):
                cache[:, 1:, :, :shared] = cache[:, :1, :, :shared]
        logits: dict[int, Tensor] = {}
        make_groups = similar_groups if shared else balanced_groups
        for group in make_groups([len(prompt) - shared for prompt in distinct], micro_batch_tokens(self.model)):
            group_rows = [rows[index] for index in group]
            group_logits = self._prefill([distinct[index] for index in group], group_rows, shared)
            logits.update(zip(group_rows, group_logits, strict=True))
        for row, original in enumerate(originals):
            if row != original:
                for cache in (self.keys, self.values):
                    cache[:, row, :, shared : self.lengths[row]] = cache[:, original, :, shared : self.lengths[row]]
        return torch.stack([logits[original] for original in originals])

    def _prefill(self, prompts: list[tuple[int, ...]], rows: list[int], start: int = 0) -> Tensor:
        """Cache the prompts after their first `start` positions, which are cached, and return next-token logits."""
        lengths = [len(prompt) - start for prompt in prompts]
        within, longest = PackedAttention(lengths, self.device), max(lengths)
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
            masked = torch.arange(reach, device=self.device) > positions[:, None, None, None]
            mask = self.keys.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)

        keys, values = (cache[:, :count, :, :reach].unbind() for cache in (self.keys, self.values))

        def attend_one(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
            keys[layer][rows, :, positions] = key.to(self.keys.dtype)
            values[layer][rows, :, positions] = value.to(self.keys.dtype)
            return _attend(query, keys[layer], values[layer], mask, scale).flatten(1)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            output = attend_one(layer, query[:, :, 0], key[:, :, 0], value[:, :, 0], scale)
            return output.view(count, 1, -1, key.shape[-1])

        self.lengths = [length + 1 for length in self.lengths]
        ids = torch.tensor(tokens, device=self.device)
        self._plain_steps -= 1
        if self._plain_steps < 0:
            self._fused = self._fused or FusedStep(without_peft(self.model))
            return self._fused(ids, positions, attend_one)
        return logits_of(self.model, hidden_states(self.model, attend, ids[:, None], positions[:, None])[:, 0])

    def remove(self, row: int) -> None:
        """Drop a row, and move the last row into its place."""
        last, reach = len(self.lengths) - 1, max(self.lengths)
        if row != last:
            self.keys[:, row, :, :reach] = self.keys[:, last, :, :reach]
            self.values[:, row, :, :reach] = self.values[:, last, :, :reach]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()


class SingleDecoder:
    """A decoder of one row through the model's own cache, for a model that cannot use unpadded attention."""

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
        """Let the model prepare its inputs, as `generate` does, since Phi-3 drops its cache when its RoPE changes."""
        ids = cast(torch.LongTensor, torch.tensor([self._ids], device=self.model.device))
        inputs = cast(GenerationMixin, without_peft(self.model)).prepare_inputs_for_generation(
            ids, next_sequence_length=new_tokens, cache=self.cache, **self._options
        )
        output = self.model(**inputs)
        self.cache = output.cache
        return output.logits[:, -1]

    def remove(self, row: int) -> None:
        self.cache = None
