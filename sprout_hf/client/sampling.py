"""Sample from weights that no longer change."""

import secrets

import numpy as np
from transformers import PreTrainedTokenizerBase

from sprout_hf.client.futures import APIFuture, queue_for, returns_result
from sprout_hf.client.inputs import token_ids
from sprout_hf.client.types import ModelInput, SampledSequence, SampleResponse, SamplingParams
from sprout_hf.data.encoding import Document
from sprout_hf.engine.forward import score
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import CausalLM, context_of, stop_tokens


class SamplingClient:
    """Get one from `ServiceClient.create_sampling_client` or `save_weights_and_get_sampling_client`."""

    def __init__(self, model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer, self._queue = model, tokenizer, queue_for(model.device.type)

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    def sample(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
    ) -> APIFuture[SampleResponse]:
        """Log-probabilities are the model's own, before temperature, top-k and top-p."""
        return self._queue.submit(lambda: self._sample(prompt, num_samples, sampling_params, include_prompt_logprobs))

    def compute_logprobs(self, prompt: ModelInput) -> APIFuture[list[float | None]]:
        """Each token's log-probability given those before it, so None for the first."""
        return self._queue.submit(lambda: self._logprobs(self._ids(prompt)))

    sample_async = returns_result(sample)
    compute_logprobs_async = returns_result(compute_logprobs)

    def _ids(self, prompt: ModelInput) -> np.ndarray:
        return token_ids(prompt.to_ints(), self._model.config.vocab_size, "the prompt")

    def _logprobs(self, ids: np.ndarray) -> list[float | None]:
        if len(ids) > (context := context_of(self._model.config)) + 1:
            raise SproutError(f"the prompt has {len(ids)} tokens, beyond the context of {context}")
        if len(ids) == 1:
            return [None]
        return [None, *score(self._model, [Document.from_tokens(ids, np.ones(len(ids)))])[0].tolist()]

    def _sample(self, prompt: ModelInput, count: int, params: SamplingParams, with_prompt: bool) -> SampleResponse:
        if count < 1:
            raise SproutError("num_samples must be at least 1")
        ids, stop = self._ids(prompt), params.stop
        stops = stop_tokens(self._model, self._tokenizer) if stop is None else [stop] if isinstance(stop, str) else stop
        texts = [item for item in stops if isinstance(item, str)]
        reach = max((len(text.encode()) for text in texts), default=0) + 1  # a token is at least one byte

        def at_stop_text(row: int, tokens: list[int]) -> bool:
            return any(text in self._tokenizer.decode(tokens[-reach:]) for text in texts)

        seed = secrets.randbits(63) if params.seed is None else params.seed
        completions = sample(
            self._model,
            [ids.tolist()] * count,
            [[seed, index] for index in range(count)],
            Sampling(params.temperature, max(params.top_k, 0), params.top_p, params.max_tokens),
            {int(item) for item in stops if not isinstance(item, str)},
            at_stop_text,
        )
        sequences = [SampledSequence(c.tokens, c.logprobs, "stop" if c.stopped else "length") for c in completions]
        return SampleResponse(sequences, self._logprobs(ids) if with_prompt else None)
