"""A model's losses on plain text, on reference answers, on preference pairs, and as a judge."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from sprout_hf.engine.forward import score
from sprout_hf.loading.inspection import CausalLM, context_length
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.storage import Json
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tasks.scoring.intervals import Estimate, mean
from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.tokenization.sequences import RowTokenizer, Tokens

logger = logging.getLogger(__name__)

_LONGEST_WINDOW = 2048  # for the base loss, a longer context would only cost memory


def _row_tokenizer(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> RowTokenizer:
    return row_tokenizer_of(model, tokenizer, context_length(model.config) + 1)


def _total(model: CausalLM, sequences: Sequence[Tokens], description: str) -> tuple[float, int]:
    """Return the summed loss in nats, and the number of target tokens."""
    logprobs = torch.cat(score(model, [sequence.sequence() for sequence in sequences], description)).cpu()
    return -logprobs.double().sum().item(), len(logprobs)


def base_loss(model: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> dict[str, float]:
    """Return the loss on plain text as the original Sprout measures it: joined by separators, and cut into windows."""
    row_tokenizer = _row_tokenizer(model, tokenizer)
    length = min(row_tokenizer.max_length, _LONGEST_WINDOW + 1)
    windows = list(row_tokenizer.windows(map(row_tokenizer.text, texts), length))
    nats, targets = _total(model, windows, "Base loss")
    # Separators count no bytes, and nor does the first token, which is no target.
    first = str(tokenizer.convert_ids_to_tokens(int(windows[0].ids[0])))
    byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)  # then each character is one byte
    first_bytes = len(first) if byte_level else len(tokenizer.convert_tokens_to_string([first]).encode())
    size = sum(len(text.encode()) for text in texts) - first_bytes * (row_tokenizer.bos is None)
    return {"base_loss": nats / targets, "bits_per_byte": nats / math.log(2) / max(size, 1)}


def instruction_loss(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]
) -> dict[str, float]:
    """Return the loss on the reference answers and their stop tokens, for the rows that fit the context.

    It is divided by the tokens of the answers as they are spelt out, so that a model with answer tokens and its base
    have the same unit.
    """
    row_tokenizer, spelling = _row_tokenizer(model, tokenizer), _row_tokenizer(model, tokenizer)
    spelling.answer_tokens = {}
    rows: list[Tokens] = []
    targets = 0
    causes = []
    for prompt in prompts:
        if not prompt.answer:
            continue
        row = prompt.row(completion=prompt.answer)
        try:
            targets += sum(int(np.count_nonzero(sequence.weights)) for sequence in spelling.row(row))
            rows += row_tokenizer.row(row)
        except UnusableRecord as problem:
            causes.append(problem.cause)
    if causes:
        logger.warning("Dropped from the loss on answers: %d rows (first: %s)", len(causes), causes[0])
    if not rows:
        return {}
    nats, _ = _total(model, rows, "Instruction loss")
    return {"instruction_loss": nats / targets, "instruction_rows": len(rows)}


def chosen_wins(model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]) -> list[Json]:
    """Return for each prompt whether its chosen answer is likelier than its rejected one, in total and per token."""
    row_tokenizer, sides = _row_tokenizer(model, tokenizer), {}
    for index, prompt in enumerate(prompts):
        if prompt.answer and prompt.rejected:
            with suppress(UnusableRecord):
                sides[index] = row_tokenizer.row(prompt.row(chosen=prompt.answer, rejected=prompt.rejected))
    dropped = sum(bool(prompt.rejected) for prompt in prompts) - len(sides)
    if dropped:
        logger.warning("Note: this model cannot take %d of the pairs, which count as lost.", dropped)
    scores = score(model, [side.sequence() for pair in sides.values() for side in pair], "Pairs") if sides else []
    wins = {
        index: {"chosen_wins": bool(a.sum() > b.sum()), "chosen_wins_per_token": bool(a.mean() > b.mean())}
        for index, a, b in zip(sides, scores[::2], scores[1::2], strict=True)
    }
    lost = {"chosen_wins": False, "chosen_wins_per_token": False}
    return [wins.get(index, lost if prompt.rejected else {}) for index, prompt in enumerate(prompts)]


def judge_loss(judge: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Estimate | None:
    """Return the mean over texts of the judge's loss on each, scored as a sequence of its own."""
    row_tokenizer = _row_tokenizer(judge, tokenizer)
    rows = [np.array(row_tokenizer.sequence(text))[: row_tokenizer.max_length] for text in texts if text]
    sequences = [Tokens(ids, np.ones(len(ids))).sequence() for ids in rows]
    return mean(-logprobs.mean().item() for logprobs in score(judge, sequences, "Judging"))
