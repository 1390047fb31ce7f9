"""The sampler's decoders and their key-value caches. `add` reads new rows' prompts, and `step` continues every row."""

import inspect
from bisect import bisect
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, GenerationMixin, PreTrainedConfig

from sprout_hf.engine.attention import has_length_dependent_rope
from sprout_hf.engine.batching import common_prefix_length, similar_groups
from sprout_hf.engine.forward import micro_batch_tokens
from sprout_hf.engine.layers import Layers, has_stock_layers, module_states
from sprout_hf.engine.linear import Head, downcasting_into, logits_of, with_exact_top
from sprout_hf.engine.workers import count_workers, map_on_workers
from sprout_hf.loading.devices import spare_memory
from sprout_hf.loading.inspection import CausalLM, without_peft

TokenIds = Sequence[int]

_GROWTH = 32  # the cache grows by at least this many positions
_MIN_SHARED_PREFIX = 16  # the shortest common prefix of the prompts that is kept only once
_MIN_TOKENS_TO_SPLIT = 128  # a step with fewer tokens is not divided among the workers, which each read all weights
_MASKED = -1e30  # finite, since a sliding window may hide every key of the shared prefix


def cache_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Return the number of layers, the number of key-value heads, and the head size."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, head_dim


def _rows_that_fit(model: CausalLM, length: int, itemsize: int, most: int) -> int:
    layers, heads, head_dim = cache_shape(model.config.get_text_config())
    return max(1, min(most, spare_memory(model.device) // (2 * layers * heads * head_dim * length * itemsize)))


class UnpaddedDecoder:
    """Decodes on a CPU. Rows may join at any time, and read several tokens in a step.

    The prefix that all `prompts` share, such as a list of tools, is computed and cached once. No row grows beyond
    `longest` tokens, and at most `size` rows run at once.
    """

    max_forced_tokens = 7  # tokens that a step reads after the sampled one; attention pads every row to the longest

    def __init__(self, model: CausalLM, prompts: Sequence[TokenIds], longest: int, size: int | None) -> None:
        self.model = model = without_peft(model)
        self.layers = Layers(model) if has_stock_layers(model) else partial(module_states, model)
        self.budget, self.workers = micro_batch_tokens(model), count_workers(model, training=False)
        self._copies: dict[Tensor, Tensor] = {}  # of float32 weights, under autocast
        layers, heads, head_dim = cache_shape(model.config)
        # Both hold keys and values, in the shape (layers, 2, rows, positions, heads, head_dim).
        self.cache = self.prefix = empty = torch.zeros(layers, 2, 0, 0, heads, head_dim)
        self.lengths: list[int] = []  # each row's positions in `cache`
        shared = min(common_prefix_length(prompts), min(map(len, prompts)) - 1)
        self.shared, self.max_positions = 0, shared
        if len(prompts) > 1 and shared >= _MIN_SHARED_PREFIX:
            self.add([prompts[0][:shared]])
            self.shared, self.prefix, self.cache, self.lengths = shared, self.cache, empty, []
        self.max_positions = longest - self.shared
        self.size = size or _rows_that_fit(model, self.max_positions, 4, 256)

    def room(self) -> int:
        """Return the number of free slots, or 0 until a quarter of them are free, so that each pass has enough work."""
        free = self.size - len(self.lengths)
        return free if 4 * free >= self.size else 0

    def add(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Add a row for each prompt, and return its next-token logits. A repeated prompt is read once."""
        rests = [tuple(prompt[self.shared :]) for prompt in prompts]
        first_rows: dict[TokenIds, int] = {}
        originals = [first_rows.setdefault(rest, row) for row, rest in enumerate(rests, len(self.lengths))]
        distinct = list(first_rows)
        states: dict[int, Tensor] = {}
        self.lengths += [0] * len(rests)
        self._reserve(max(map(len, rests)))

        def read(groups: list[list[int]]) -> None:
            for group in groups:
                tokens = [distinct[index] for index in group]
                rows = [first_rows[rest] for rest in tokens]
                for start in range(0, len(tokens[0]), self.budget):  # only a row that is alone exceeds the budget
                    pieces = [rest[start : start + self.budget] for rest in tokens]
                    hidden = self._read(rows, pieces)
                states.update(zip(rows, hidden[_last_indices(pieces)], strict=True))

        groups = similar_groups(list(map(len, distinct)), self.budget)
        map_on_workers(read, [groups[worker :: self.workers] for worker in range(min(self.workers, len(groups)))])
        self._copy_rows([*range(len(self.lengths) - len(rests)), *originals])
        with downcasting_into(self._copies):
            return logits_of(self.model, torch.stack([states[row] for row in originals]), exact_top=True)

    def step(self, tokens: Sequence[TokenIds]) -> tuple[Tensor, list[float]]:
        """Continue each row by its `tokens`. All but its first are forced.

        Return each row's next-token logits, and the log-probabilities of the forced tokens.
        """
        self._reserve(max(length + len(new) for length, new in zip(self.lengths, tokens, strict=True)))
        ends = list(accumulate(map(len, tokens)))
        middle = bisect(ends, ends[-1] // 2)
        is_divided = self.workers > 1 and ends[-1] >= _MIN_TOKENS_TO_SPLIT and middle > 0
        shares = [range(middle), range(middle, len(tokens))] if is_divided else [range(len(tokens))]
        logits, logprobs = zip(*map_on_workers(lambda rows: self._step(rows, tokens), shares), strict=True)
        return torch.cat(logits), list(chain(*logprobs))

    def _step(self, rows: range, tokens: Sequence[TokenIds]) -> tuple[Tensor, list[float]]:
        tokens = tokens[rows.start : rows.stop]
        hidden, last = self._read(list(rows), tokens), _last_indices(tokens)
        with downcasting_into(self._copies):
            forced = [token for new in tokens for token in new[1:]]
            if not forced:
                return logits_of(self.model, hidden, exact_top=True), []
            before = hidden[torch.ones(len(hidden), dtype=torch.bool).index_fill_(0, last, False)]
            scores = Head(self.budget)(self.model, before, torch.tensor(forced))
            return logits_of(self.model, hidden[last], exact_top=True), scores["log_probs"].tolist()

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows, in this order."""
        self._copy_rows(rows)

    def _copy_rows(self, sources: list[int]) -> None:
        for row, source in enumerate(sources):
            if row != source:
                self.cache[:, :, row, : self.lengths[source]] = self.cache[:, :, source, : self.lengths[source]]
        self.lengths = [self.lengths[source] for source in sources]

    def _reserve(self, positions: int) -> None:
        """Grow the cache to hold every row, with this many positions."""
        old, (layers, _, rows, length, *head_shape) = self.cache, self.cache.shape
        if len(self.lengths) > rows or positions > length:
            grown = (
                length if positions <= length else min(max(positions * 5 // 4, positions + _GROWTH), self.max_positions)
            )
            self.cache = old.new_zeros(layers, 2, len(self.lengths), grown, *head_shape)
            self.cache[:, :, :rows, :length] = old[:, :, : len(self.lengths)]

    def _read(self, rows: list[int], tokens: Sequence[TokenIds]) -> Tensor:
        """Append `tokens` to `rows`, and return their last hidden states, end to end."""
        counts, starts = torch.tensor(list(map(len, tokens))), torch.tensor([self.lengths[row] for row in rows])
        width, groups = int(counts.max()), self.model.config.num_attention_heads // self.cache.shape[4]
        # Attention takes the queries as a padded grid of rows by `width`. `cells` are the places of the real ones.
        grid = starts[:, None] + torch.arange(width)
        cells = (torch.arange(width) < counts[:, None]).flatten().nonzero()[:, 0]
        places, is_padded = grid.flatten()[cells], len(cells) < grid.numel()
        slots = torch.tensor(rows).repeat_interleave(counts) * self.cache.shape[3] + places
        reach = int(places.max()) + 1
        batch = slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[-1] + 1)) else rows

        @cache
        def masks(window: int | None) -> tuple[Tensor, Tensor | None]:
            prefix = _mask(places[None] + self.shared, self.shared, window, groups) if window and self.shared else None
            return _mask(grid, reach, window, groups), prefix

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            query, (keys, values) = query.float(), self.cache[layer]
            keys.flatten(0, 1).index_copy_(0, slots, key.float())
            values.flatten(0, 1).index_copy_(0, slots, value.float())
            queries = (
                query.new_zeros(grid.numel(), *query.shape[1:]).index_copy_(0, cells, query) if is_padded else query
            )
            row_mask, prefix_mask = masks(window)
            results = _attend(queries, keys[batch, :reach], values[batch, :reach], row_mask, scale)
            output, log_total = (result.index_select(0, cells) if is_padded else result for result in results)
            if not self.shared:
                return output
            keys, values = self.prefix[layer]
            prefix_output, prefix_log_total = _attend(query, keys, values, prefix_mask, scale)
            return output.lerp_(prefix_output, (prefix_log_total - log_total).sigmoid_())

        for row, new in zip(rows, tokens, strict=True):
            self.lengths[row] += len(new)
        with downcasting_into(self._copies):
            return self.layers(torch.tensor(list(chain(*tokens))), places + self.shared, attend)


def _last_indices(rows: Sequence[TokenIds]) -> Tensor:
    return torch.tensor(list(accumulate(map(len, rows)))) - 1


def _mask(query_positions: Tensor, keys: int, window: int | None, groups: int) -> Tensor:
    distances = query_positions.repeat_interleave(groups, 1)[:, None, :, None] - torch.arange(keys)
    return torch.where((distances < 0) | (distances >= window) if window else distances < 0, _MASKED, 0.0)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> list[Tensor]:
    """Return the attention's output, and the log of its softmax's denominator, by which two outputs can be joined.

    `keys` has the shape (rows, positions, heads, head_dim), and `query` has the same number of queries for each row.
    The query heads that share a key head become the rows of one matmul.
    """
    rows, _, key_heads, head_dim = keys.shape
    grouped = query.reshape(rows, len(query) // rows, key_heads, -1, head_dim).transpose(1, 2)
    results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        grouped.flatten(2, 3), keys.transpose(1, 2), values.transpose(1, 2), attn_mask=mask, scale=scale
    )
    return [result.unflatten(2, grouped.shape[2:4]).transpose(1, 2).reshape(*query.shape[:2], -1) for result in results]


class PaddedDecoder:
    """Decodes a left-padded batch through the model's own cache, as `generate` does, for any model and device."""

    max_forced_tokens = 0

    def __init__(self, model: CausalLM, prompts: Sequence[TokenIds], longest: int, size: int | None) -> None:
        accepted = inspect.signature(without_peft(model).forward).parameters
        self.model, self._options = model, {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # Otherwise padding, or a longer neighbour, would change a row's answer.
        self._batches = "position_ids" in accepted and not has_length_dependent_rope(model.config)
        self.size = (size or _rows_that_fit(model, longest, model.dtype.itemsize, 64)) if self._batches else 1
        self.cache: Cache | None = None

    def room(self) -> int:
        return self.size if self.cache is None else 0

    def add(self, prompts: Sequence[TokenIds]) -> Tensor:
        rows = [torch.tensor(prompt) for prompt in prompts]
        self.ids, self.mask = (
            pad_sequence(values, batch_first=True, padding_side="left").to(self.model.device)
            for values in (rows, list(map(torch.ones_like, rows)))
        )
        return self._forward(new_tokens=None)

    def step(self, tokens: Sequence[TokenIds]) -> tuple[Tensor, list[float]]:
        new = self.ids.new_tensor(tokens)
        self.ids, self.mask = torch.cat([self.ids, new], 1), torch.cat([self.mask, torch.ones_like(new)], 1)
        return self._forward(new_tokens=1), []

    def keep(self, rows: list[int]) -> None:
        if not rows:
            self.cache = None
        elif self.cache is not None and len(rows) < len(self.ids):
            kept = cast(torch.LongTensor, self.ids.new_tensor(rows))
            self.ids, self.mask = self.ids[kept], self.mask[kept]
            self.cache.reorder_cache(kept)

    def _forward(self, new_tokens: int | None) -> Tensor:
        """Let the model prepare its inputs, since Phi-3 drops its cache when its RoPE changes."""
        padding = {"attention_mask": self.mask, "position_ids": (self.mask.cumsum(1) - 1).clamp(min=0)}
        options: dict = {"cache": self.cache, "use_cache": True, **self._options, **(padding if self._batches else {})}
        inputs = cast(GenerationMixin, without_peft(self.model)).prepare_inputs_for_generation(
            cast(torch.LongTensor, self.ids), next_sequence_length=new_tokens, **options
        )
        head = without_peft(self.model).get_output_embeddings()
        with head.register_forward_hook(lambda _, args, logits: with_exact_top(head, args[0][:, -1:], logits[:, -1:])):
            output = self.model(**inputs)
        self.cache = output.cache
        return output.logits[:, -1]
