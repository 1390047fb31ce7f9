"""The batched sampler behind generation, evaluation, preference pairs and the client."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sprout_hf.display import progress_bar
from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.engine.kv_cache import BatchDecoder, SingleDecoder, cache_shape
from sprout_hf.errors import SproutError, if_out_of_memory
from sprout_hf.loading.models import CausalLM, context_length
from sprout_hf.options import option

DEFAULT_NEW_TOKENS = 1024
_CACHE_BYTES = 2 << 30  # the default batch size keeps the key-value cache within this
_MAX_ROWS = 256
_TOKENS_SHOWN = 500  # the progress bar updates its token count this often

Processor = Callable[[list[int], Tensor], None]  # takes an answer's tokens, and changes the scores of its next one


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. The defaults are those of the original Sprout."""

    temperature: float = option(0.8, "0 is greedy, the default of `predict`, and of `evaluate` but for stories.")
    top_k: int = option(50, "Sample among this many likeliest tokens; 0 keeps them all.")
    top_p: float = option(1.0, "Sample among the likeliest tokens that add up to this probability.")
    max_new_tokens: int | None = option(None, f"By default {DEFAULT_NEW_TOKENS:,}, or up to the end of the context.")
    batch_size: int | None = option(
        None, "Answers written at once. By default as many as fit in 2 GB, or 4 on a server."
    )

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < float("inf") and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise SproutError("temperature and top_k cannot be negative, and top_p must be above 0 and at most 1")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise SproutError("the number of new tokens must be at least 1")
        if self.batch_size is not None and self.batch_size < 1:
            raise SproutError("--batch_size must be at least 1")

    def greedy_by_default(self, given: Collection[str]) -> Self:
        """Return greedy settings, unless one for sampling is among those that the user has `given`."""
        return self if {"temperature", "top_k", "top_p"}.intersection(given) else replace(self, temperature=0.0)


@dataclass
class Completion:
    max_tokens: int
    tokens: list[int] = field(default_factory=list)  # with the stop token, if there was one
    logprobs: list[float] = field(default_factory=list)  # the model's own, before any processor, temperature and top-k
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) == self.max_tokens


def sample(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int | Sequence[int]],
    sampling: Sampling,
    stop_tokens: Collection[int],
    on_token: Callable[[int, list[int]], bool | None] | None = None,
    bar: tqdm | None = None,
    guides: Sequence[Processor | None] = (),
) -> list[Completion]:
    """Complete each prompt with its own RNG, so that the result does not depend on the rest of the batch.

    `on_token` gets a row's index and its tokens so far, and can stop that row by returning True.
    """
    completions: dict[int, Completion] = {}
    with progress_bar("Sampling", len(prompts), "answer") if bar is None else nullcontext(bar) as shown:
        steps = decode(model, prompts, seeds, sampling, stop_tokens, guides=guides)
        for count, (row, completion) in enumerate(steps, 1):
            completion.stopped |= bool(on_token and on_token(row, completion.tokens))
            if count % _TOKENS_SHOWN == 0:  # long answers all end late, so their count alone would stand still
                shown.set_postfix_str(f"{count:,} tokens")
            if completion.done:
                completions[row] = completion
                shown.update()
    return [completions[row] for row in range(len(prompts))]


def continuation_logprobs(
    model: CausalLM, prompts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]], batch_size: int | None
) -> list[float]:
    """Return each continuation's total log-probability. A prompt that several of them share is computed once."""
    steps = decode(model, prompts, [0] * len(prompts), Sampling(batch_size=batch_size), (), continuations)
    totals = {row: sum(completion.logprobs) for row, completion in steps if completion.done}
    return [totals[row] for row in range(len(prompts))]


@torch.inference_mode()
def decode(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int | Sequence[int]],
    sampling: Sampling,
    stop_tokens: Collection[int],
    forced: Sequence[Sequence[int]] | None = None,
    guides: Sequence[Processor | None] = (),
) -> Iterator[tuple[int, Completion]]:
    """Yield a row's index and its completion after each new token. The caller may set `stopped` to end the row.

    With `forced`, each row takes the given tokens instead of sampling.
    """
    context = context_length(model.config)
    for prompt in prompts:
        if not 0 < len(prompt) < context:
            raise SproutError(f"a prompt has {len(prompt)} tokens; this model can continue 1 to {context - 1}")
    if any(np.min(seed) < 0 for seed in seeds):
        raise SproutError("a seed cannot be negative")
    limits = [tokens_left(model, prompt, sampling) for prompt in prompts]
    completions = list(map(Completion, map(len, forced) if forced else limits))
    pairs = zip(prompts, completions, strict=True)
    length = max((len(prompt) + completion.max_tokens for prompt, completion in pairs), default=1)
    batched = enable_unpadded(model)
    size = (sampling.batch_size or _batch_size(model, length)) if batched else 1
    streams = [np.random.default_rng(seed) for seed in seeds]
    by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    at_once = min(size, len(prompts))
    with if_out_of_memory(f"lower --batch_size, now {at_once}" if at_once > 1 else "lower --max_new_tokens"):
        decoder = BatchDecoder(model, length) if batched else SingleDecoder(model)
        for first in range(0, len(prompts), size):
            running = by_length[first : first + size]
            logits = decoder.start([prompts[row] for row in running])
            while running:
                given = [forced[row][len(completions[row].tokens)] for row in running] if forced else None
                guided = [(guides[row], completions[row].tokens) for row in running] if any(guides) else []
                tokens, logprobs = _choose(logits, sampling, [streams[row].random() for row in running], given, guided)
                for slot in reversed(range(len(running))):
                    completion = completions[running[slot]]
                    completion.tokens.append(tokens[slot])
                    completion.logprobs.append(logprobs[slot])
                    completion.stopped = tokens[slot] in stop_tokens
                    yield running[slot], completion
                    if completion.done:
                        decoder.remove(slot)
                        running[slot] = running[-1]
                        running.pop()
                if running:
                    logits = decoder.step([completions[row].tokens[-1] for row in running])


def tokens_left(model: CausalLM, prompt: Sequence[int], sampling: Sampling) -> int:
    return min(context_length(model.config) - len(prompt), sampling.max_new_tokens or DEFAULT_NEW_TOKENS)


def _batch_size(model: CausalLM, length: int) -> int:
    row_bytes = 2 * int(np.prod(cache_shape(model.config))) * length * model.dtype.itemsize
    return int(np.clip(_CACHE_BYTES // row_bytes, 1, _MAX_ROWS))


def _choose(
    logits: Tensor,
    sampling: Sampling,
    uniforms: list[float],
    given: list[int] | None,
    guided: Sequence[tuple[Processor | None, list[int]]] = (),
) -> tuple[list[int], list[float]]:
    """Return each row's next token and its log-probability. Sampling looks up `uniforms` in the cumulative sums."""
    logprobs = torch.log_softmax(logits, -1, dtype=torch.float32)
    if logprobs[:, 0].isnan().any():
        raise SproutError("the model gave non-finite logits; its weights are damaged")
    scores = logprobs.clone() if guided else logprobs
    for row, (guide, written) in enumerate(guided):
        if guide:
            guide(written, scores[row])
    if given:
        tokens = torch.tensor(given, device=logits.device)[:, None]
    elif sampling.temperature == 0:
        tokens = (scores if guided else logits).argmax(-1, keepdim=True)
    else:
        ranked, order = scores, None
        if sampling.top_k or sampling.top_p < 1:
            ranked, order = scores.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
        probabilities = torch.softmax((ranked - ranked.amax(-1, keepdim=True)) / sampling.temperature, -1)
        if sampling.top_p < 1:
            probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= sampling.top_p, 0)
        cumulative = probabilities.cumsum(-1)
        # Thresholds lie in (0, 1], so that the first token to reach the threshold has a probability above zero.
        thresholds = torch.tensor([1 - uniform for uniform in uniforms], device=logits.device)[:, None]
        tokens = torch.searchsorted(cumulative, thresholds * cumulative[:, -1:])
        tokens = tokens if order is None else order.gather(1, tokens)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
