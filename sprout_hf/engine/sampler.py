"""The batched sampler behind generation, evaluation, preference pairs and the client."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import RepetitionPenaltyLogitsProcessor

from sprout_hf.engine.kv_cache import PaddedDecoder, PreparedModel, UnpaddedDecoder, prepare
from sprout_hf.engine.linear import argmax
from sprout_hf.errors import SproutError, if_out_of_memory
from sprout_hf.loading.inspection import CausalLM, context_length
from sprout_hf.utils.display import progress_bar
from sprout_hf.utils.options import option

DEFAULT_NEW_TOKENS = 1024
_HARMLESS_PADDING, _ROWS_OF_A_FULL_BATCH = 128, 64
_TOKENS_SHOWN = 500  # the progress bar updates its token count this often


class Processor:
    """Steers one answer."""

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        """Change the `scores` of the token that follows the answer's `tokens`."""
        raise NotImplementedError

    def forced_tokens(self, tokens: list[int]) -> Sequence[int]:
        """Return the tokens that must follow the answer's `tokens`. The model reads them in one pass."""
        return ()

    def proposed_tokens(self, tokens: list[int]) -> Sequence[int]:
        """Return a guess at the tokens that follow, which greedy decoding checks in one pass.

        The model's own scores decide, so a processor that changes them may propose only tokens that it allows.
        """
        return ()


@dataclass
class _Continuation(Processor):
    wanted: Sequence[int]

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        scores[self.wanted[len(tokens)]] = torch.inf

    def forced_tokens(self, tokens: list[int]) -> Sequence[int]:
        return self.wanted[len(tokens) : -1]  # the last token is only scored, and need not be read


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. The defaults are those of the original Sprout."""

    temperature: float = option(
        0.8,
        "How random the answers are; 0 always takes the likeliest token. By default 0.8, but 0 in `predict`, in "
        "`evaluate` unless it scores stories, and for a model that was trained on a task and not to chat.",
    )
    top_k: int = option(50, "When sampling, keep this many likeliest tokens; 0 keeps them all.")
    top_p: float = option(1.0, "When sampling, keep the likeliest tokens that add up to this probability.")
    max_new_tokens: int | None = option(None, f"The most tokens in an answer. By default {DEFAULT_NEW_TOKENS:,}.")
    batch_size: int | None = option(
        None, "Answers written at once. By default as many as fit in memory, or 4 on a server."
    )
    repetition_penalty: float | None = option(
        None, "Above 1, it lowers repeated tokens. By default the model's own, and none for a task."
    )

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < float("inf") and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise SproutError("temperature and top_k cannot be negative, and top_p must be above 0 and at most 1")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise SproutError("the number of new tokens must be at least 1")
        if self.batch_size is not None and self.batch_size < 1:
            raise SproutError("--batch_size must be at least 1")
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < float("inf"):
            raise SproutError("--repetition_penalty must be above 0")

    def greedy_by_default(self, given: Collection[str]) -> Self:
        """Return greedy settings, unless one for sampling is among those that the user has `given`."""
        return self if {"temperature", "top_k", "top_p"}.intersection(given) else replace(self, temperature=0.0)


@dataclass
class Completion:
    max_tokens: int
    tokens: list[int] = field(default_factory=list)  # with the stop token, if there was one
    logprobs: list[float] = field(default_factory=list)  # the model's own, before any processor, temperature and top-k
    stopped: bool = False
    margin: float = math.inf  # in int8, the least by which a greedy token led the next one, in log-probability

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) == self.max_tokens


@dataclass
class _Row:
    index: int
    prompt: Sequence[int]
    completion: Completion
    rng: np.random.Generator
    guide: Processor | None

    def forced_tokens(self, most: int) -> Sequence[int]:
        most = min(most, self.completion.max_tokens - len(self.completion.tokens) - 1)
        return self.guide.forced_tokens(self.completion.tokens)[:most] if self.guide and most else ()

    def proposed_tokens(self, most: int) -> Sequence[int]:
        most = min(most, self.completion.max_tokens - len(self.completion.tokens) - 1)
        return self.guide.proposed_tokens(self.completion.tokens)[:most] if self.guide and most else ()

    def write(self, token: int, logprob: float, stop_tokens: Collection[int]) -> Iterator[tuple[int, Completion]]:
        completion = self.completion
        if not completion.done:
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            completion.stopped = token in stop_tokens
            yield self.index, completion


def sample(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int | Sequence[int]],
    sampling: Sampling,
    stop_tokens: Collection[int],
    on_token: Callable[[int, list[int]], bool | None] | None = None,
    bar: tqdm | None = None,
    guides: Sequence[Processor | None] = (),
    prepared: PreparedModel | None = None,
) -> list[Completion]:
    """Complete each prompt with its own RNG, so that the result does not depend on the rest of the batch.

    `on_token` gets a row's index and its tokens so far, and can stop that row by returning True.
    """
    completions: dict[int, Completion] = {}
    with progress_bar("Sampling", len(prompts), "answer") if bar is None else nullcontext(bar) as shown:
        steps = decode(model, prompts, seeds, sampling, stop_tokens, guides, prepared)
        for count, (row, completion) in enumerate(steps, 1):
            completion.stopped |= bool(on_token and on_token(row, completion.tokens))
            if count % _TOKENS_SHOWN == 0:  # long answers all end late, so their count alone would stand still
                shown.set_postfix_str(f"{count:,} tokens")
            if completion.done:
                completions[row] = completion
                shown.set_postfix_str("", refresh=False)
                shown.update()
    return [completions[row] for row in range(len(prompts))]


def continuation_logprobs(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    batch_size: int | None,
    prepared: PreparedModel | None = None,
) -> list[float]:
    """Return each continuation's total log-probability. A prompt that several of them share is computed once."""
    sampling = Sampling(0, max_new_tokens=max(map(len, continuations), default=1), batch_size=batch_size)
    totals, guides = [0.0] * len(prompts), list(map(_Continuation, continuations))
    for row, completion in decode(model, prompts, [0] * len(prompts), sampling, (), guides, prepared):
        completion.stopped = len(completion.tokens) == len(continuations[row])
        totals[row] += completion.logprobs[-1]
    return totals


@torch.inference_mode()
def decode(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int | Sequence[int]],
    sampling: Sampling,
    stop_tokens: Collection[int],
    guides: Sequence[Processor | None] = (),
    prepared: PreparedModel | None = None,
) -> Iterator[tuple[int, Completion]]:
    """Yield a row's index and its completion after each new token. The caller may set `stopped` to end the row.

    A caller that decodes many times with the same weights can pass the model as it was `prepared` once.
    """
    context = context_length(model.config)
    for prompt in prompts:
        if not 0 < len(prompt) < context:
            raise SproutError(f"a prompt has {len(prompt)} tokens; this model can continue 1 to {context - 1}")
    if any(np.min(seed) < 0 for seed in seeds):
        raise SproutError("a seed cannot be negative")
    if not prompts:
        return
    rows = [
        _Row(index, prompt, Completion(tokens_left(model, prompt, sampling)), np.random.default_rng(seed), guide)
        for index, (prompt, seed, guide) in enumerate(zip(prompts, seeds, guides or [None] * len(prompts), strict=True))
    ]
    penalty = sampling.repetition_penalty or model.generation_config.repetition_penalty or 1
    with if_out_of_memory("lower --batch_size or --max_new_tokens" if len(rows) > 1 else "lower --max_new_tokens"):
        prepared, size = prepared or prepare(model), sampling.batch_size
        for group in _by_prompt_length(rows):
            own = [row.prompt for row in group]
            longest = max(len(row.prompt) + row.completion.max_tokens for row in group)
            decoder = UnpaddedDecoder(prepared, own, longest, size) if prepared else PaddedDecoder(model, longest, size)
            yield from _run(decoder, group, sampling, penalty, stop_tokens, bool(prepared and prepared.is_int8))


def _by_prompt_length(rows: list[_Row]) -> list[list[_Row]]:
    """Sort the rows, and keep a few very long prompts apart from many short ones, which would be padded to them.

    The longest come first, so that a cache need not grow for later ones, and their answers do not run on alone at the
    end. Repeats of a prompt come together.
    """
    groups: list[list[_Row]] = []
    for place, row in enumerate(sorted(rows, key=lambda row: (-len(row.prompt), tuple(row.prompt)))):
        is_far_shorter = groups and len(groups[-1][0].prompt) > 2 * len(row.prompt) + _HARMLESS_PADDING
        if not groups or (is_far_shorter and len(rows) - place >= _ROWS_OF_A_FULL_BATCH):
            groups.append([])
        groups[-1].append(row)
    return groups


def _run(
    decoder: UnpaddedDecoder | PaddedDecoder,
    rows: list[_Row],
    sampling: Sampling,
    penalty: float,
    stop_tokens: Collection[int],
    notes_margins: bool,
) -> Iterator[tuple[int, Completion]]:
    """Decode `rows`, each of which joins as soon as the `decoder` has room."""
    is_greedy, waiting = sampling.temperature == 0 and penalty == 1, iter(rows)
    running: list[_Row] = []
    while (joining := list(islice(waiting, decoder.room()))) or running:
        logits = []
        if running:
            new = [[row.completion.tokens[-1], *row.forced_tokens(decoder.max_forced_tokens)] for row in running]
            are_proposed = is_greedy and all(len(tokens) == 1 for tokens in new)
            if are_proposed:
                most = decoder.max_proposed_tokens()
                new = [[row.completion.tokens[-1], *row.proposed_tokens(most)] for row in running]
            next_logits, logprobs = decoder.step(new, are_proposed)
            logits.append(next_logits)
            for row, tokens, own_logprobs in zip(running, new, logprobs, strict=True):
                for token, logprob in zip(tokens[1:], own_logprobs, strict=False):  # a wrong proposal has none
                    row.rng.random()  # each token takes one draw, so that forcing it changes no later token
                    yield from row.write(token, logprob, stop_tokens)
        if joining:
            logits.append(decoder.add([row.prompt for row in joining]))
            running += joining
        chosen = _choose(torch.cat(logits) if len(logits) > 1 else logits[0], running, sampling, penalty, notes_margins)
        for row, token, logprob in zip(running, *chosen, strict=True):
            yield from row.write(token, logprob, stop_tokens)
        kept = _fill_gaps([not row.completion.done for row in running])
        decoder.keep(kept)
        running = [running[slot] for slot in kept]


def _fill_gaps(is_running: list[bool]) -> list[int]:
    """Return, for each new slot, the old slot of its row. Rows from the end fill the slots of finished rows."""
    count = sum(is_running)
    movers = (slot for slot in range(count, len(is_running)) if is_running[slot])
    return [slot if is_running[slot] else next(movers) for slot in range(count)]


def tokens_left(model: CausalLM, prompt: Sequence[int], sampling: Sampling) -> int:
    return min(context_length(model.config) - len(prompt), sampling.max_new_tokens or DEFAULT_NEW_TOKENS)


def _choose(
    logits: Tensor, rows: list[_Row], sampling: Sampling, penalty: float, notes_margins: bool
) -> tuple[list[int], list[float]]:
    """Return each row's next token, and the log-probability that the model gave it."""
    logits = logits.float()
    scores = logits.log_softmax(-1)
    log_totals = logits.amax(-1) - scores.amax(-1)
    if log_totals.isnan().any():
        raise SproutError("the model gave non-finite logits; its weights are damaged")
    for slot, row in enumerate(rows):
        if penalty != 1:
            seen = torch.tensor([[*row.prompt, *row.completion.tokens]], device=logits.device)
            scores[slot] = RepetitionPenaltyLogitsProcessor(float(penalty))(seen, logits[slot, None]).log_softmax(-1)
        if row.guide and not row.completion.done:
            row.guide(row.completion.tokens, scores[slot])
    if sampling.temperature == 0:
        tokens = argmax(scores)[:, None]
        if notes_margins:
            margins = scores.gather(1, tokens)[:, 0] - scores.scatter_(1, tokens, -torch.inf).amax(1)
            for row, margin in zip(rows, margins.tolist(), strict=True):
                row.completion.margin = min(row.completion.margin, margin)
    else:
        ranked, order = scores, None
        if sampling.top_k or sampling.top_p < 1:
            ranked, order = scores.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
        probabilities = torch.softmax((ranked - ranked.amax(-1, keepdim=True)) / sampling.temperature, -1)
        if sampling.top_p < 1:
            probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= sampling.top_p, 0)
        cumulative = probabilities.cumsum(-1)
        # Thresholds lie in (0, 1], so that the first token to reach the threshold has a probability above zero.
        thresholds = torch.tensor([1 - row.rng.random() for row in rows], device=logits.device)[:, None]
        tokens = torch.searchsorted(cumulative, thresholds * cumulative[:, -1:])
        tokens = tokens if order is None else order.gather(1, tokens)
    return tokens[:, 0].tolist(), (logits.gather(1, tokens)[:, 0] - log_totals).tolist()
