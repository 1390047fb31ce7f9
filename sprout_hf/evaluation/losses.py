"""A model's loss on text and on answers, in nats for each token."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from sprout_hf.data.encoding import Encoder, Tokens
from sprout_hf.data.records import Unusable
from sprout_hf.evaluation.intervals import Estimate, mean
from sprout_hf.evaluation.prompts import Prompt
from sprout_hf.inference.forward import score
from sprout_hf.inference.loading import context_of

_LONGEST_WINDOW = 2048  # a longer context would only cost memory on stories


def _encoder(model: Any, tokenizer: Any) -> Encoder:
    return Encoder(tokenizer, min(context_of(model.config), _LONGEST_WINDOW) + 1)


def _total(model: Any, sequences: Sequence[Tokens], description: str) -> tuple[float, int]:
    logprobs = torch.cat(score(model, [sequence.document() for sequence in sequences], description)).cpu()
    return -logprobs.double().sum().item(), len(logprobs)


def base_loss(model: Any, tokenizer: Any, stories: Sequence[str]) -> dict[str, float]:
    """The original's measure: stories, each followed by the separator, in consecutive context-sized windows."""
    windows = list(_encoder(model, tokenizer).windows(stories))
    nats, targets = _total(model, windows, "Base loss")
    # Separators count no bytes, and nor does the first token, which is no target.
    first = tokenizer.convert_ids_to_tokens(int(windows[0].ids[0]))
    byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)  # there, a token has a character a byte
    first_bytes = len(first) if byte_level else len(tokenizer.convert_tokens_to_string([first]).encode())
    size = sum(len(story.encode()) for story in stories) - first_bytes
    return {"base_loss": nats / targets, "bits_per_byte": nats / math.log(2) / max(size, 1)}


def instruction_loss(model: Any, tokenizer: Any, prompts: Sequence[Prompt]) -> dict[str, float]:
    """The loss on the data's own answers and their stop tokens, for the rows that fit the context."""
    encoder = _encoder(model, tokenizer)
    rows: list[Tokens] = []
    for prompt in prompts:
        if prompt.answer:
            with suppress(Unusable):
                rows += encoder.row({"prompt": prompt.messages, "completion": prompt.answer})
    if not rows:
        return {}
    nats, targets = _total(model, rows, "Instruction loss")
    return {"instruction_loss": nats / targets, "instruction_rows": len(rows)}


def judge_loss(judge: Any, tokenizer: Any, stories: Sequence[str]) -> Estimate | None:
    """The mean over stories of another model's loss on each, read as a new document."""
    encoder = _encoder(judge, tokenizer)
    rows = [np.array([encoder.separator, *encoder.text(story)])[: encoder.max_length] for story in stories if story]
    documents = [Tokens(ids, np.ones(len(ids))).document() for ids in rows]
    return mean(-logprobs.mean().item() for logprobs in score(judge, documents, "Judging"))
