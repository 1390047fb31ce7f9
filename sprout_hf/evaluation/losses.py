"""A model's loss on text and on answers, in nats for each token."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.encoding import Encoder, Tokens
from sprout_hf.data.records import Unusable
from sprout_hf.engine.forward import score
from sprout_hf.evaluation.intervals import Estimate, mean
from sprout_hf.evaluation.prompts import Prompt
from sprout_hf.loading.models import CausalLM, context_of, encoder_of
from sprout_hf.storage import Json

logger = logging.getLogger(__name__)

_LONGEST_WINDOW = 2048  # a longer context would only cost memory


def _encoder(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> Encoder:
    return encoder_of(model, tokenizer, context_of(model.config) + 1)


def _total(model: CausalLM, sequences: Sequence[Tokens], description: str) -> tuple[float, int]:
    logprobs = torch.cat(score(model, [sequence.document() for sequence in sequences], description)).cpu()
    return -logprobs.double().sum().item(), len(logprobs)


def base_loss(model: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> dict[str, float]:
    """The original's measure: texts, each followed by the separator, in consecutive context-sized windows."""
    encoder = _encoder(model, tokenizer)
    windows = list(encoder.windows(map(encoder.text, texts), min(encoder.max_length, _LONGEST_WINDOW + 1)))
    nats, targets = _total(model, windows, "Base loss")
    # Separators count no bytes, and nor does the first token, which is no target.
    first = str(tokenizer.convert_ids_to_tokens(int(windows[0].ids[0])))
    byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)  # there, a token has a character a byte
    first_bytes = len(first) if byte_level else len(tokenizer.convert_tokens_to_string([first]).encode())
    size = sum(len(text.encode()) for text in texts) - first_bytes * (encoder.bos is None)
    return {"base_loss": nats / targets, "bits_per_byte": nats / math.log(2) / max(size, 1)}


def instruction_loss(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]
) -> dict[str, float]:
    """The loss on the data's own answers and their stop tokens, for the rows that fit the context."""
    encoder = _encoder(model, tokenizer)
    rows: list[Tokens] = []
    causes = []
    for prompt in prompts:
        try:
            rows += encoder.row(prompt.row(completion=prompt.answer)) if prompt.answer else ()
        except Unusable as problem:
            causes.append(problem.cause)
    if causes:
        logger.warning("Dropped from the loss on answers: %d rows (first: %s)", len(causes), causes[0])
    if not rows:
        return {}
    nats, targets = _total(model, rows, "Instruction loss")
    return {"instruction_loss": nats / targets, "instruction_rows": len(rows)}


def chosen_wins(model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]) -> list[Json]:
    """For each pair, whether its chosen answer is the likelier one: in all, and for each token."""
    encoder, sides = _encoder(model, tokenizer), {}
    for index, prompt in enumerate(prompts):
        if prompt.answer and prompt.rejected:
            with suppress(Unusable):
                sides[index] = encoder.row(prompt.row(chosen=prompt.answer, rejected=prompt.rejected))
    if dropped := sum(bool(prompt.rejected) for prompt in prompts) - len(sides):
        logger.warning("Dropped from the pairs: %d that this model cannot take", dropped)
    scores = score(model, [side.document() for pair in sides.values() for side in pair], "Pairs") if sides else []
    wins = {
        index: {"chosen_wins": bool(a.sum() > b.sum()), "chosen_wins_per_token": bool(a.mean() > b.mean())}
        for index, a, b in zip(sides, scores[::2], scores[1::2], strict=True)
    }
    return [wins.get(index, {}) for index in range(len(prompts))]


def judge_loss(judge: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Estimate | None:
    """The mean over texts of another model's loss on each, read as a new document."""
    encoder = _encoder(judge, tokenizer)
    rows = [np.array(encoder.document(text))[: encoder.max_length] for text in texts if text]
    documents = [Tokens(ids, np.ones(len(ids))).document() for ids in rows]
    return mean(-logprobs.mean().item() for logprobs in score(judge, documents, "Judging"))
