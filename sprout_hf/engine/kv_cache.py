"""The sampler's decoders and their key-value caches. `add` reads new rows' prompts, and `step` continues every row."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, GenerationMixin, PreTrainedConfig

from sprout_hf.engine.attention import Attend, enable_unpadded, has_length_dependent_rope
from sprout_hf.engine.batching import common_prefix_length, similar_groups
from sprout_hf.engine.forward import micro_batch_tokens
from sprout_hf.engine.int8 import Int8Linear
from sprout_hf.engine.layers import Layers, has_stock_layers, module_states
from sprout_hf.engine.linear import Head, Logits, argmax, downcasting_into, recompute_top, with_exact_top
from sprout_hf.engine.projections import MakeProjections, exact_projections, is_plain_linear
from sprout_hf.engine.workers import count_workers, map_on_workers
from sprout_hf.loading.devices import spare_memory
from sprout_hf.loading.inspection import CausalLM, without_peft

TokenIds = Sequence[int]

_GROWTH = 32  # the cache grows by at least this many positions
_MIN_SHARED_PREFIX = 16  # the shortest common prefix of the prompts that is kept only once
# Each worker reads all the weights, so a split pays only from this many tokens on. int8 weights are smaller.
_MIN_TOKENS_TO_SPLIT, _MIN_INT8_TOKENS_TO_SPLIT = 128, 32
_MOST_PROPOSED_TOKENS, _TOKENS_OF_A_FULL_STEP = 12, 128
_MASKED = -1e30  # finite, since a sliding window may hide every key of the shared prefix


def cache_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Return the number of layers, the number of key-value heads, and the head size."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, head_dim


def _rows_that_fit(model: CausalLM, length: int, itemsize: int, most: int) -> int:
    layers, heads, head_dim = cache_shape(model.config.get_text_config())
    return max(1, min(most, spare_memory(model.device) // (2 * layers * heads * head_dim * length * itemsize)))


class PreparedModel:
    """What the unpadded decoders of one model share, for as long as its weights stay the same."""

    def __init__(self, model: CausalLM, int8: bool) -> None:
        self.model = model = without_peft(model)
        is_autocast = torch.is_autocast_enabled("cpu")
        # The model keeps this precision, even if it is later called under an application's own autocast.
        self.autocast = partial(torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), is_autocast)
        make_projections: MakeProjections = Int8Linear if int8 else partial(exact_projections, model)
        self.layers = Layers(model, make_projections) if has_stock_layers(model) else partial(module_states, model)
        self.budget, self.workers = micro_batch_tokens(model), count_workers(model, training=False)
        self.copies: dict[Tensor, Tensor] = {}  # of float32 weights, under autocast
        self.is_int8 = int8
        self._head, self._logits = model.get_output_embeddings(), Logits(model)
        is_plain_head = is_plain_linear(self._head) and model.dtype == torch.float32 and not is_autocast
        self._project_head = make_projections([self._head]) if is_plain_head else None
        layers, heads, head_dim = cache_shape(model.config)
        self.prefix_ids: TokenIds = ()  # how the prompts are expected to start
        self.prefix = torch.zeros(layers, 2, 1, heads, 0, head_dim)  # its keys and values

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits, of which the highest are exact even if the head is rounded."""
        if self._project_head:
            (logits,) = self._project_head(hidden)
            return self._logits.scaled(recompute_top(self._head, hidden, logits) if self.is_int8 else logits)
        with downcasting_into(self.copies):
            return self._logits(hidden, exact_top=True)


@torch.inference_mode()
def prepare(model: CausalLM, prefix_ids: TokenIds = (), int8: bool = False) -> PreparedModel | None:
    """Return the model with the keys and values of `prefix_ids`, or None if it cannot be decoded without padding.

    With `int8`, it gets a rounded copy of the weights. The prefix is still read with the exact ones.
    """
    if not enable_unpadded(model):
        return None
    exact = PreparedModel(model, int8=False)
    prepared = PreparedModel(model, int8=True) if int8 else exact
    if len(prefix_ids) >= (1 if int8 else _MIN_SHARED_PREFIX):
        prepared.prefix_ids, prepared.prefix = prefix_ids, _read_prefix(exact, prefix_ids)
    return prepared


def _read_prefix(prepared: PreparedModel, ids: TokenIds) -> Tensor:
    decoder = UnpaddedDecoder(prepared, [], len(ids), 1)
    decoder.add([ids])
    return decoder.cache


class UnpaddedDecoder:
    """Decodes on a CPU. Rows may join at any time, and read several tokens in a step.

    The prefix that all `prompts` share, such as a list of tools, is computed and cached once. No row grows beyond
    `longest` tokens, and at most `size` rows run at once.
    """

    max_forced_tokens = 7  # tokens that a step reads after the sampled one; attention pads every row to the longest

    def __init__(self, prepared: PreparedModel, prompts: Sequence[TokenIds], longest: int, size: int | None) -> None:
        self.model, self.layers, self._copies = prepared.model, prepared.layers, prepared.copies
        self._logits, self._autocast = prepared.logits, prepared.autocast
        self.budget = prepared.budget
        self.workers = min(prepared.workers, torch.get_num_threads())  # a forked process has fewer threads
        self.min_tokens_to_split = _MIN_INT8_TOKENS_TO_SPLIT if prepared.is_int8 else _MIN_TOKENS_TO_SPLIT
        # At least the last token of each prompt is left to be read, since its logits are needed.
        start = prompts[0][: min(common_prefix_length(prompts), min(map(len, prompts)) - 1)] if prompts else ()
        known = common_prefix_length([start, prepared.prefix_ids])
        # Both hold keys and values, in the shape (layers, 2, rows, heads, positions, head_dim).
        self.prefix, self.cache = prepared.prefix[..., :known, :], prepared.prefix[:, :, :0, :, :0]
        if len(prompts) > 1 and len(start) - known >= _MIN_SHARED_PREFIX:
            self.prefix = _read_prefix(prepared, start)
        self.shared = self.prefix.shape[4]
        self.groups = self.model.config.num_attention_heads // self.prefix.shape[3]  # query heads for each key head
        self.lengths: list[int] = []  # each row's positions in `cache`
        self.max_positions = longest - self.shared
        self.size = size or _rows_that_fit(self.model, self.max_positions, 4, 256)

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

        def read(share: range) -> None:
            for group in similar_groups([len(distinct[index]) for index in share], self.budget):
                tokens = [distinct[share[index]] for index in group]
                rows = [first_rows[rest] for rest in tokens]
                for start in range(0, len(tokens[0]), self.budget):  # only a row that is alone exceeds the budget
                    pieces = [rest[start : start + self.budget] for rest in tokens]
                    hidden = self._read(rows, pieces, only_last=True)
                states.update(zip(rows, hidden, strict=True))

        with self._autocast():
            map_on_workers(read, self._shares(distinct))
            self._copy_rows([*range(len(self.lengths) - len(rests)), *originals])
            return self._logits(torch.stack([states[row] for row in originals]))

    def max_proposed_tokens(self) -> int:
        """Return how many tokens to check for each row. That pays only while a step has too few to keep a CPU busy."""
        return min(_MOST_PROPOSED_TOKENS, _TOKENS_OF_A_FULL_STEP // len(self.lengths))

    def step(self, tokens: Sequence[TokenIds], are_proposed: bool = False) -> tuple[Tensor, list[list[float]]]:
        """Continue each row by its `tokens`. All but its first are forced, unless they `are_proposed`.

        Proposed tokens are kept up to the first that is not the likeliest. Return each row's next-token logits, and the
        log-probabilities of the tokens that it has kept after its first.
        """
        self._reserve(max(length + len(new) for length, new in zip(self.lengths, tokens, strict=True)))
        step = self._verify_proposals if are_proposed and max(map(len, tokens)) > 1 else self._step
        with self._autocast():
            results = map_on_workers(lambda own: step(list(own), tokens[own.start : own.stop]), self._shares(tokens))
        logits, logprobs = zip(*results, strict=True)
        return _concatenated(logits), list(chain(*logprobs))

    def _shares(self, rows: Sequence[TokenIds]) -> list[range]:
        """Split `rows` between the workers, if there are enough tokens and neither part has over twice the other's."""
        ends = np.cumsum(list(map(len, rows)))
        differences = abs(2 * ends - ends[-1])
        middle = int(differences.argmin()) + 1
        is_divided = self.workers > 1 and ends[-1] >= self.min_tokens_to_split and 3 * differences.min() <= ends[-1]
        return [range(middle), range(middle, len(rows))] if is_divided else [range(len(rows))]

    def _step(self, rows: list[int], tokens: Sequence[TokenIds]) -> tuple[Tensor, list[list[float]]]:
        hidden, forced = self._read(rows, tokens), [token for new in tokens for token in new[1:]]
        if not forced:
            return self._logits(hidden), [[] for _ in rows]
        last = _last_indices(tokens)
        before = hidden[torch.ones(len(hidden), dtype=torch.bool).index_fill_(0, last, False)]
        with downcasting_into(self._copies):
            scores = Head(self.budget)(self.model, before, torch.tensor(forced))
        logprobs = [own.tolist() for own in scores["log_probs"].split([len(new) - 1 for new in tokens])]
        return self._logits(hidden[last]), logprobs

    def _verify_proposals(self, rows: list[int], tokens: Sequence[TokenIds]) -> tuple[Tensor, list[list[float]]]:
        hidden = self._read(rows, tokens)
        logits = self._logits(hidden)
        next_logits, logprobs = [], []
        for row, new, own in zip(rows, tokens, logits.split(list(map(len, tokens))), strict=True):
            kept = common_prefix_length([new[1:], argmax(own).tolist()])
            self.lengths[row] -= len(new) - 1 - kept  # the next step writes over the keys of the others
            next_logits.append(own[kept])
            logprobs.append(own[:kept].log_softmax(1).amax(1).tolist())
        return torch.stack(next_logits), logprobs

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows, in this order."""
        self._copy_rows(rows)

    def _copy_rows(self, sources: list[int]) -> None:
        for row, source in enumerate(sources):
            if row != source:
                length = self.lengths[source]
                self.cache[:, :, row, :, :length] = self.cache[:, :, source, :, :length]
        self.lengths = [self.lengths[source] for source in sources]

    def _reserve(self, positions: int) -> None:
        """Grow the cache to hold every row, with this many positions."""
        old, (layers, _, rows, heads, length, head_dim) = self.cache, self.cache.shape
        if len(self.lengths) > rows or positions > length:
            grown = (
                length if positions <= length else min(max(positions * 5 // 4, positions + _GROWTH), self.max_positions)
            )
            # NumPy leaves it to the system to clear each page, which happens only if the page is used.
            self.cache = torch.from_numpy(np.zeros((layers, 2, len(self.lengths), heads, grown, head_dim), np.float32))
            self.cache[:, :, :rows, :, :length] = old[:, :, : len(self.lengths)]

    def _read(self, rows: list[int], tokens: Sequence[TokenIds], only_last: bool = False) -> Tensor:
        """Append `tokens` to `rows`, and return their last hidden states end to end, or only each row's last one."""
        counts, starts = np.array(list(map(len, tokens))), np.array([self.lengths[row] for row in rows])
        places = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
        slots = torch.from_numpy(np.repeat(rows, counts)), torch.from_numpy(places)
        last = None
        if only_last:
            last = _last_indices(tokens), self._attention(rows, starts + counts - 1, np.ones_like(counts), slots)
        for row, new in zip(rows, tokens, strict=True):
            self.lengths[row] += len(new)
        ids, positions = torch.tensor(list(chain(*tokens))), torch.from_numpy(places + self.shared)
        with downcasting_into(self._copies):
            return self.layers(ids, positions, self._attention(rows, starts, counts, slots), last)

    def _attention(
        self, rows: list[int], starts: np.ndarray, counts: np.ndarray, slots: tuple[Tensor, Tensor]
    ) -> Attend:
        """Return the attention for `counts` queries of each row, from `starts` on.

        It stores the new keys and values in `slots`, which are their rows and their positions.
        """
        width, groups = int(counts.max()), self.groups
        # Attention takes the queries as a padded grid of rows by `width`. `cells` are the places of the real ones.
        grid = starts[:, None] + np.arange(width)
        cells = torch.from_numpy(np.flatnonzero(np.arange(width) < counts[:, None]))
        is_padded, reach = len(cells) < grid.size, int((starts + counts).max())
        are_adjacent = rows == list(range(rows[0], rows[-1] + 1))
        # The views are made here, since that is slow for each layer apart. A layer's keys are at 2 * layer, and its
        # values follow.
        keys_and_values = self.cache.flatten(0, 1)
        by_slot = keys_and_values.transpose(2, 3).unbind()
        within_reach = keys_and_values[
            :, slice(rows[0], rows[-1] + 1) if are_adjacent else slice(None), :, :reach
        ].unbind()

        @cache
        def masks(window: int | None) -> tuple[Tensor, Tensor | None]:
            places = grid.flatten()[cells.numpy()][None] + self.shared if window and self.shared else None
            prefix_mask = None if places is None else _mask(places, self.shared, window, groups)
            return _mask(grid, reach, window, groups), prefix_mask

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            query, (row_mask, prefix_mask) = query.float(), masks(window)
            by_slot[2 * layer].index_put_(slots, key.float())
            by_slot[2 * layer + 1].index_put_(slots, value.float())
            queries = query.new_zeros(grid.size, *query.shape[1:]).index_copy_(0, cells, query) if is_padded else query
            keys, values = (own if are_adjacent else own[rows] for own in within_reach[2 * layer : 2 * layer + 2])
            output, log_total = _attend(queries, keys, values, row_mask, scale)
            if is_padded:
                output, log_total = output.index_select(0, cells), log_total.index_select(0, cells)
            if not self.shared:
                return output
            keys, values = self.prefix[layer].unbind()
            prefix_output, prefix_log_total = _attend(query, keys, values, prefix_mask, scale)
            return output.lerp_(prefix_output, (prefix_log_total - log_total).sigmoid_())

        return attend


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts]) if len(parts) > 1 else parts[0]


def _last_indices(rows: Sequence[TokenIds]) -> Tensor:
    return torch.tensor(list(accumulate(map(len, rows)))) - 1


def _mask(query_positions: np.ndarray, keys: int, window: int | None, groups: int) -> Tensor:
    distances = query_positions.repeat(groups, 1)[:, None, :, None] - np.arange(keys)
    is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
    return torch.from_numpy(is_hidden * np.float32(_MASKED))


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> list[Tensor]:
    """Return the attention's output, and the log of its softmax's denominator, by which two outputs can be joined.

    `keys` has the shape (rows, heads, positions, head_dim), and `query` has the same number of queries for each row.
    The query heads that share a key head become the rows of one matmul.
    """
    (rows, key_heads, _, head_dim), (queries, heads, _) = keys.shape, query.shape
    flash = partial(
        torch._scaled_dot_product_flash_attention_for_cpu, key=keys, value=values, attn_mask=mask, scale=scale
    )
    if queries == rows:  # with one query for each row, the heads need no transpose
        return [result.reshape(queries, heads, -1) for result in flash(query.reshape(rows, key_heads, -1, head_dim))]
    grouped = query.reshape(rows, queries // rows, key_heads, -1, head_dim).transpose(1, 2)
    results = flash(grouped.flatten(2, 3))
    return [own.view(*grouped.shape[:4], -1).transpose(1, 2).reshape(queries, heads, -1) for own in results]


class PaddedDecoder:
    """Decodes a left-padded batch through the model's own cache, as `generate` does, for any model and device."""

    max_forced_tokens = 0

    def __init__(self, model: CausalLM, longest: int, size: int | None) -> None:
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

    def max_proposed_tokens(self) -> int:
        return 0

    def step(self, tokens: Sequence[TokenIds], are_proposed: bool = False) -> tuple[Tensor, list[list[float]]]:
        new = self.ids.new_tensor(tokens)
        self.ids, self.mask = torch.cat([self.ids, new], 1), torch.cat([self.mask, torch.ones_like(new)], 1)
        return self._forward(new_tokens=1), [[] for _ in tokens]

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
