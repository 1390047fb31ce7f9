"""Prompts from any file that the reader takes, and a model's answers to them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.cases import Case
from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.messages import message
from sprout_hf.data.records import Message, Row
from sprout_hf.data.shapes import TEMPLATE_COLUMNS
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.guiding import Guide, Required
from sprout_hf.engine.sampler import Sampling, room_for, sample
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import CausalLM, answer_ends, encoder_of, stop_tokens
from sprout_hf.rewards.calling import Attempt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    answer: list[Message] | None = None  # the data's own, if it has one
    for_template: Row = field(default_factory=dict)  # its tools, documents and `chat_template_kwargs`
    rejected: list[Message] | None = None
    case: Case = field(default_factory=Case)
    required: Required | None = None  # of a guided answer

    def row(self, **answers: list[Message]) -> Row:
        return {"prompt": self.messages, **answers, **self.for_template}

    @property
    def instruction(self) -> str:
        return self.messages[-1]["content"]


@dataclass(frozen=True)
class Answer:
    text: str
    ended: bool
    seed: list[int]
    ids: list[int] = field(default_factory=list)
    stopped: bool = False  # at any stop token, also one that ends a document and no answer


def read_rows(corpus: Corpus, split: str) -> Iterator[Row]:
    """The rows of `split` where the data has it, and otherwise all of them."""
    split = split if corpus.sources[split] else next(other for other in SPLITS if corpus.sources[other])
    try:
        yield from corpus.rows(split)
    finally:
        for line in corpus.tallies[split].describe_drops():
            logger.warning("Dropped: %s", line)
        for line in corpus.notes.lines():
            logger.warning("Note: %s", line)
    if not corpus.tallies[split].kept:
        raise corpus.nothing_usable(split)


def as_prompt(row: Row) -> Prompt:
    for_template = {key: row[key] for key in TEMPLATE_COLUMNS if key in row}
    answer = row.get("completion") or row.get("chosen")
    return Prompt(row["prompt"], answer, for_template, row.get("rejected"), Case.of(row))


def as_attempt(prompt: Prompt, answer: Answer, tokenizer: PreTrainedTokenizerBase) -> Attempt:
    """As in TRL, a reward sees no special tokens."""
    text = str(tokenizer.decode(answer.ids, skip_special_tokens=True))
    whole = partial(ChatFormat(tokenizer).with_reasoning, prompt.messages, prompt.for_template, answer.ids)
    return Attempt(prompt.messages, [message("assistant", text)], answer.ids, answer.ended, prompt.case, whole)


def fitting(prompts: Sequence[Prompt], model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> list[Prompt]:
    """The prompts that leave this model room to answer."""
    encoder = encoder_of(model, tokenizer)
    kept = [
        prompt for prompt in prompts if len(encoder.prompt(prompt.messages, prompt.for_template)) < encoder.max_length
    ]
    if not kept:
        raise SproutError(f"no prompt fits the context of {encoder.max_length} tokens")
    if len(kept) < len(prompts):
        logger.warning(
            "Dropped: %d prompts that fill the context of %d tokens", len(prompts) - len(kept), encoder.max_length
        )
    return kept


def write_answers(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    seed: int,
    each: int = 1,
    numbers: Sequence[int] | None = None,
    bar: tqdm | None = None,
) -> list[list[Answer]]:
    """`each` answers for every prompt. Answer j of prompt i has the seed `[seed, numbers[i], j]`."""
    encoder, stops = encoder_of(model, tokenizer), stop_tokens(model, tokenizer)
    ids = [tokens for prompt in prompts for tokens in [encoder.prompt(prompt.messages, prompt.for_template)] * each]
    seeds = [[seed, number, draw] for number in numbers or range(len(prompts)) for draw in range(each)]
    rooms = (room_for(model, tokens, sampling) for tokens in ids[::each])
    guides = [Guide.of(tokenizer, own.required, stops, room) for own, room in zip(prompts, rooms, strict=True)]
    completions = sample(
        model, ids, seeds, sampling, stops, bar=bar, guides=[own for own in guides for _ in range(each)]
    )
    answers, ends = [], answer_ends(model, tokenizer)
    for completion, own_seed in zip(completions, seeds, strict=True):
        text = tokenizer.decode(completion.tokens[:-1] if completion.stopped else completion.tokens)
        answers.append(
            Answer(str(text), completion.tokens[-1] in ends, own_seed, completion.tokens, completion.stopped)
        )
    return [answers[start : start + each] for start in range(0, len(answers), each)]
