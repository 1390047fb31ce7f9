"""A prompt and its answers: sample them from a model, in batches or as a stream."""

import logging
import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from tokenizers.decoders import DecodeStream
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.records import as_text
from sprout_hf.engine.kv_cache import PreparedModel
from sprout_hf.engine.sampler import Processor, Sampling, decode, sample, tokens_left
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM, answer_end_tokens, stop_tokens
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.tasks.definition.shortening import shortened
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS, Message, Row, strip_reasoning
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.utils.display import counted

logger = logging.getLogger(__name__)

INPUT_WAS_CUT = "the middle of the input is cut out, to fit --max_prompt_tokens"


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
    own_columns: dict[str, str] = field(default_factory=dict)  # such as an id, which the model does not read

    def shortened(self, task: Task, row_tokenizer: RowTokenizer) -> "Prompt":
        """Return the prompt within the task's `max_prompt_tokens`, which is this very one if it fits."""
        messages = shortened(self.row(), task, row_tokenizer)["prompt"]
        return self if messages is self.messages else replace(self, messages=messages)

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
    input_cut: bool = False  # its prompt was shortened
    margin: float = math.inf  # as for a `Completion`

    @property
    def prediction(self) -> str:
        return as_text(self.calls) if self.calls else strip_reasoning(self.text)


def as_prompt(row: Row) -> Prompt:
    template_kwargs = {key: row[key] for key in TEMPLATE_COLUMNS if key in row}
    answer = row.get("completion") or row.get("chosen")
    return Prompt(row["prompt"], answer, template_kwargs, row.get("rejected"), Example.of(row))


def warn_of_refusals_and_cuts(answers: Sequence[Answer]) -> None:
    """Say how many rows got no answer, and how many got one only after their prompt was shortened."""
    cut = sum(answer.input_cut for answer in answers)
    if cut:
        logger.warning("Note: %s: %s", counted(cut, "row"), INPUT_WAS_CUT)
    refusals = [answer.refusal for answer in answers if answer.refusal]
    if refusals:
        logger.warning(
            "Note: %s got no answer, which counts as wrong (first: %s)", counted(len(refusals), "row"), refusals[0]
        )


def fitting(
    prompts: Sequence[Prompt], model: CausalLM, tokenizer: PreTrainedTokenizerBase, task: Task | None = None
) -> list[Prompt]:
    """Return the prompts that fit the model's context, once any `task` has shortened them, and warn of the others."""
    row_tokenizer, kept = row_tokenizer_of(model, tokenizer), []
    for prompt in prompts:
        short = prompt.shortened(task or Task(), row_tokenizer)
        if len(row_tokenizer.prompt(short.messages, short.template_kwargs)) < row_tokenizer.max_length:
            kept.append(prompt)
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
) -> list[list[Answer]]:
    """Sample `each` answers for every prompt, without a task. Answer j of prompt i has the seed `[seed, i, j]`."""
    row_tokenizer, stops = row_tokenizer_of(model, tokenizer), stop_tokens(model, tokenizer)
    ids: list[list[int]] = []
    guides: list[Processor | None] = []
    for prompt in prompts:
        tokens = row_tokenizer.prompt(prompt.messages, prompt.template_kwargs)
        max_tokens = tokens_left(model, tokens, sampling)
        ids += [tokens] * each
        guides += [prompt.guidance.processor(tokenizer, stops, max_tokens) if prompt.guidance else None] * each
    seeds = [[seed, number, draw] for number in range(len(prompts)) for draw in range(each)]
    answers = complete(model, tokenizer, ids, seeds, sampling, guides)
    return [answers[start : start + each] for start in range(0, len(answers), each)]


def complete(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    seeds: Sequence[list[int]],
    sampling: Sampling,
    guides: Sequence[Processor | None],
    bar: tqdm | None = None,
    prepared: PreparedModel | None = None,
) -> list[Answer]:
    """Sample an answer for each of the tokenized `prompts`."""
    stops, ends = stop_tokens(model, tokenizer), answer_end_tokens(model, tokenizer)
    completions = sample(model, prompts, seeds, sampling, stops, bar=bar, guides=guides, prepared=prepared)
    answers = []
    for completion, seed in zip(completions, seeds, strict=True):
        tokens = completion.tokens
        text = str(tokenizer.decode(tokens[:-1] if completion.stopped else tokens))
        probability = math.exp(sum(completion.logprobs))
        answers.append(
            Answer(text, tokens[-1] in ends, seed, tokens, completion.stopped, probability, margin=completion.margin)
        )
    return answers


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
