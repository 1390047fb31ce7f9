"""One answer, a piece of text at a time."""

import random
from collections.abc import Iterator

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from sprout_hf.engine.guiding import Guide, Required
from sprout_hf.engine.sampler import Sampling, decode, room_for
from sprout_hf.loading.models import CausalLM, stop_tokens


class Stream:
    """Iterate over it for the pieces. Without a `seed`, each answer is a new one."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        sampling: Sampling,
        seed: int | None,
        required: Required | None = None,
    ) -> None:
        self.text, self.length, self.ended = "", 0, False
        seed = random.SystemRandom().getrandbits(32) if seed is None else seed
        stops = stop_tokens(model, tokenizer)
        guide = Guide.of(tokenizer, required, stops, room_for(model, prompt, sampling))
        self._steps = decode(model, [prompt], [seed], sampling, stops, guides=[guide])
        self._backend = tokenizer.backend_tokenizer

    def __iter__(self) -> Iterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)
        for _, completion in self._steps:
            self.length, self.ended = len(completion.tokens), completion.stopped
            piece = "" if self.ended else decoder.step(self._backend, completion.tokens[-1]) or ""
            self.text += piece
            yield piece
