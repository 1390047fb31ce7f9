"""The sampling client, which generates and scores tokens with fixed weights."""

import secrets

import numpy as np
from transformers import PreTrainedTokenizerBase

from sprout_hf.engine.forward import score
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM, context_length, stop_tokens
from sprout_hf.tinker.client.futures import APIFuture, Created, queue_for, returns_future, returns_result
from sprout_hf.tinker.client.types import (
    ModelInput,
    SampledSequence,
    SampleResponse,
    SamplingParams,
    reject_unsupported,
    token_ids,
)
from sprout_hf.tokenization.sequences import TokenSequence


class SamplingClient(Created):
    """Generates and scores tokens with fixed weights.

    Get one from `ServiceClient.create_sampling_client` or `TrainingClient.save_weights_and_get_sampling_client`.

    Args:
        model: The model to sample from, already on its device.
        tokenizer: The model's tokenizer.
        base_model: The name that `get_base_model` returns.

    Example:
        >>> sampler = ServiceClient().create_sampling_client(base_model="sprout-nano")
        >>> prompt = ModelInput.from_text("Write a short story.", "sprout-nano", chat=True)
        >>> response = sampler.sample(prompt, 1, SamplingParams(max_tokens=40)).result()
        >>> story = sampler.get_tokenizer().decode(response.sequences[0].tokens)
    """

    def __init__(self, model: CausalLM, tokenizer: PreTrainedTokenizerBase, base_model: str = "") -> None:
        self._base_model = base_model
        self._model, self._tokenizer, self._queue = model, tokenizer, queue_for(model.device.type)

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    def get_base_model(self) -> str:
        return self._base_model

    def sample(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
        topk_prompt_logprobs: int = 0,
        topk_sample_logprobs: int = 0,
        target_prompt_logprobs: object = None,
        prompt_alt_tokens_k: int = 0,
        prompt_logprobs_last_n: int | None = None,
    ) -> APIFuture[SampleResponse]:
        """Sample completions of `prompt`. Their log-probabilities are taken before temperature, top-k and top-p."""
        reject_unsupported(topk_prompt_logprobs=topk_prompt_logprobs, topk_sample_logprobs=topk_sample_logprobs)
        reject_unsupported(target_prompt_logprobs=target_prompt_logprobs, prompt_alt_tokens_k=prompt_alt_tokens_k)

        def respond() -> SampleResponse:
            ids = self._ids(prompt)
            logprobs = self._logprobs(ids, prompt_logprobs_last_n) if include_prompt_logprobs else None
            return SampleResponse(self._sample(ids, num_samples, sampling_params), logprobs)

        return self._queue.submit(respond)

    def compute_logprobs(
        self, prompt: ModelInput, prompt_logprobs_last_n: int | None = None
    ) -> APIFuture[list[float | None]]:
        """Return each token's log-probability given the tokens before it. The first token gets None."""
        return self._queue.submit(lambda: self._logprobs(self._ids(prompt), prompt_logprobs_last_n))

    sample_async = returns_result(sample)
    get_base_model_async = returns_future(get_base_model)
    compute_logprobs_async = returns_result(compute_logprobs)

    def _ids(self, prompt: ModelInput) -> np.ndarray:
        return token_ids(prompt.to_ints(), self._model.config.vocab_size, "the prompt")

    def _logprobs(self, ids: np.ndarray, last: int | None) -> list[float | None]:
        """Score the `last` tokens, or all but the first. Unscored tokens get None."""
        context = context_length(self._model.config)
        if len(ids) > context + 1:
            raise SproutError(f"the prompt has {len(ids)} tokens, beyond the context of {context}")
        if last is not None and last < 1:
            raise SproutError("prompt_logprobs_last_n must be at least 1")
        unscored = max(1, len(ids) - (last or len(ids)))
        if unscored == len(ids):
            return [None]
        (scores,) = score(self._model, [TokenSequence.from_tokens(ids, np.arange(len(ids)) >= unscored)])
        return [None] * unscored + scores.tolist()

    def _sample(self, ids: np.ndarray, count: int, params: SamplingParams) -> list[SampledSequence]:
        if count < 1:
            raise SproutError("num_samples must be at least 1")
        stop = params.stop
        if stop is None:
            stop = stop_tokens(self._model, self._tokenizer)
        stops = [stop] if isinstance(stop, str) else stop
        texts = [item for item in stops if isinstance(item, str)]
        # A token is at least one byte, so a stop text that has just ended lies within this many tokens.
        window = max((len(text.encode()) for text in texts), default=0) + 1

        def at_stop_text(row: int, tokens: list[int]) -> bool:
            return any(text in self._tokenizer.decode(tokens[-window:]) for text in texts)

        seed = secrets.randbits(63) if params.seed is None else params.seed
        completions = sample(
            self._model,
            [ids.tolist()] * count,
            [[seed, index] for index in range(count)],
            Sampling(params.temperature, max(params.top_k, 0), params.top_p, params.max_tokens, repetition_penalty=1),
            {int(item) for item in stops if not isinstance(item, str)},
            at_stop_text,
        )
        return [SampledSequence(c.tokens, c.logprobs, "stop" if c.stopped else "length") for c in completions]
