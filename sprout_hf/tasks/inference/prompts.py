"""A prompt and its answers: sample them from a model, in batches or as a stream."""

import logging
import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from tokenizers.decoders import DecodeStream
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.records import as_text
from sprout_hf.engine.sampler import Processor, Sampling, decode, sample, tokens_left
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM, answer_end_tokens, stop_tokens
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.tasks.definition.grammar import Grammar
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS, Message, Row, message, strip_reasoning
from sprout_hf.trainers.rewards import Attempt
from sprout_hf.utils.display import counted

logger = logging.getLogger(__name__)


class Guidance(Protocol):
    """What a prompt may carry to steer the decoding of its answer. It takes the place of the task's grammar."""

    def processor(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int], max_tokens: int) -> Processor:
        """Return a processor for an answer of at most `max_tokens`. Several answers to one prompt may share it."""


@dataclass(frozen=True)
class Prompt:
    """The messages to answer, with whatever else their row of the dataset holds."""

    messages: list[Message]
    answer: list[Message] | None = None  # the reference answer, if the data has one
    template_kwargs: Row = field(default_factory=dict)  # its tools, documents and `chat_template_kwargs`
    rejected: list[Message] | None = None
    example: Example = field(default_factory=Example)
    guidance: Guidance | None = None

    def for_task(self, task: Task) -> "Prompt":
        """Return the prompt with the task's system message and tools, where it has none of its own."""
        row = task.with_defaults(self.row())
        return replace(self, messages=row.pop("prompt"), template_kwargs=row)

    def after(self, examples: Sequence[Message]) -> "Prompt":
        """Return the prompt with these earlier turns, which follow its system message."""
        start = int(self.messages[0]["role"] == "system")
        return replace(self, messages=[*self.messages[:start], *examples, *self.messages[start:]])

    def row(self, **answers: list[Message]) -> Row:
        return {"prompt": self.messages, **answers, **self.template_kwargs}

    @property
    def row_with_answer(self) -> Row:
        """The row with its reference answer as the `completion`, which is empty if there is none."""
        return self.row(completion=self.answer or [])

    @property
    def instruction(self) -> str:
        return self.messages[-1]["content"]


@dataclass(frozen=True)
class Answer:
    """A sampled completion."""

    text: str
    ended: bool  # it stopped at a token that ends an answer
    seed: list[int]
    ids: list[int] = field(default_factory=list)
    stopped: bool = False  # it stopped at any stop token, such as a base model's <|endoftext|>
    probability: float | None = None  # that the model gave the whole answer, before any constraint
    calls: list[Row] = field(default_factory=list)  # the name and arguments of each tool that it calls
    is_valid: bool = True  # a server may ignore the labels or the schema that it was asked for
    refusal: str = ""  # why the model or its server gave no answer to this prompt
    usage: list[int] = field(default_factory=list)  # the tokens that a server counted, in the prompt and the answer

    @property
    def prediction(self) -> str:
        return as_text(self.calls) if self.calls else strip_reasoning(self.text)


def as_prompt(row: Row) -> Prompt:
    template_kwargs = {key: row[key] for key in TEMPLATE_COLUMNS if key in row}
    answer = row.get("completion") or row.get("chosen")
    return Prompt(row["prompt"], answer, template_kwargs, row.get("rejected"), Example.of(row))


def warn_of_refusals(answers: Sequence[Answer]) -> None:
    refusals = [answer.refusal for answer in answers if answer.refusal]
    if refusals:
        logger.warning(
            "Note: %s got no answer, which counts as wrong (first: %s)", counted(len(refusals), "row"), refusals[0]
        )


def as_attempt(prompt: Prompt, answer: Answer, tokenizer: PreTrainedTokenizerBase) -> Attempt:
    """Return the answer as the rewards take it. As in TRL, its text has no special tokens."""
    text = str(tokenizer.decode(answer.ids, skip_special_tokens=True))
    whole = partial(ChatFormat(tokenizer).with_reasoning, prompt.messages, prompt.template_kwargs, answer.ids)
    return Attempt(prompt.messages, [message("assistant", text)], answer.ids, answer.ended, prompt.example, whole)


def fitting(prompts: Sequence[Prompt], model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> list[Prompt]:
    """Return the prompts that are shorter than the model's context, and warn of the others."""
    row_tokenizer = row_tokenizer_of(model, tokenizer)
    kept = [
        prompt
        for prompt in prompts
        if len(row_tokenizer.prompt(prompt.messages, prompt.template_kwargs)) < row_tokenizer.max_length
    ]
    if not kept:
        raise SproutError(
            f"no prompt fits the context of {row_tokenizer.max_length} tokens; "
            "shorten them, or use a model with a longer context"
        )
    if len(kept) < len(prompts):
        logger.warning(
            "Dropped: %d prompts that fill the context of %d tokens", len(prompts) - len(kept), row_tokenizer.max_length
        )
    return kept


def sample_answers(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    seed: int,
    each: int = 1,
    numbers: Sequence[int] | None = None,
    bar: tqdm | None = None,
    grammar: Grammar | None = None,
) -> list[list[Answer]]:
    """Sample `each` answers for every prompt. Answer j of prompt i has the seed `[seed, numbers[i], j]`."""
    row_tokenizer, stops = row_tokenizer_of(model, tokenizer), stop_tokens(model, tokenizer)
    prompt_ids = [row_tokenizer.prompt(prompt.messages, prompt.template_kwargs) for prompt in prompts]
    ids: list[list[int]] = []
    guides: list[Processor | None] = []
    for prompt, tokens in zip(prompts, prompt_ids, strict=True):
        ids += [tokens] * each
        if prompt.guidance:
            guides += [prompt.guidance.processor(tokenizer, stops, tokens_left(model, tokens, sampling))] * each
        elif grammar:
            guides += [grammar.constraint(prompt.template_kwargs, sampling) for _ in range(each)]
        else:
            guides += [None] * each
    seeds = [[seed, number, draw] for number in numbers or range(len(prompts)) for draw in range(each)]
    completions = sample(model, ids, seeds, sampling, stops, bar=bar, guides=guides)
    answers, ends = [], answer_end_tokens(model, tokenizer)
    for completion, answer_seed in zip(completions, seeds, strict=True):
        tokens = completion.tokens
        text = str(tokenizer.decode(tokens[:-1] if completion.stopped else tokens))
        probability = math.exp(sum(completion.logprobs))
        answers.append(Answer(text, tokens[-1] in ends, answer_seed, tokens, completion.stopped, probability))
    return [answers[start : start + each] for start in range(0, len(answers), each)]


class Stream:
    """One answer, whose text is yielded piece by piece as it is sampled. Without a `seed`, a random one is drawn."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        sampling: Sampling,
        seed: int | None,
        guidance: Guidance | None = None,
        constraint: Processor | None = None,
    ) -> None:
        self.text, self.length, self.ended = "", 0, False
        seed = random.SystemRandom().getrandbits(32) if seed is None else seed
        stops = stop_tokens(model, tokenizer)
        max_tokens = tokens_left(model, prompt, sampling)
        guide = guidance.processor(tokenizer, stops, max_tokens) if guidance else constraint
        self._steps = decode(model, [prompt], [seed], sampling, stops, guides=[guide])
        self._backend = tokenizer.backend_tokenizer

    def __iter__(self) -> Iterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)
        for _, completion in self._steps:
            self.length, self.ended = len(completion.tokens), completion.stopped
            piece = "" if self.ended else decoder.step(self._backend, completion.tokens[-1]) or ""
            self.text += piece
            yield piece
