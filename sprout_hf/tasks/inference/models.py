"""A model that is loaded here, and answers the prompts of a task."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from sprout_hf.engine.batching import common_prefix_length
from sprout_hf.engine.kv_cache import PreparedModel, prepare
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Processor, Sampling, tokens_left
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.inspection import CausalLM, answer_end_tokens, stop_tokens
from sprout_hf.loading.models import (
    DeviceOptions,
    load_on_device,
    require_own_tokenizer,
    row_tokenizer_of,
    weights_hash,
)
from sprout_hf.tasks.definition.grammar import Grammar
from sprout_hf.tasks.definition.stated import TaskOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import add_tools, without_defaults
from sprout_hf.tasks.inference.prompt_lookup import PromptLookup
from sprout_hf.tasks.inference.prompts import Answer, Prompt, Stream, complete
from sprout_hf.tokenization.chat import ChatFormat, calls_of, find_calls
from sprout_hf.tokenization.rows import Message, Row, UnusableRecord, message, strings_in, strip_reasoning
from sprout_hf.utils.display import progress_bar
from sprout_hf.utils.options import option

# If a token leads the next one by less than this in int8, the row is answered again in float32.
# A label is a single choice, so it has fewer chances to go wrong.
_SAFE_MARGIN, _SAFE_LABEL_MARGIN = 0.4, 0.15

CONTEXT_IS_FULL = "the context is full, so the model no longer sees the start of the conversation."


@dataclass(kw_only=True)
class AnswerOptions(TaskOptions):
    constrain: bool = option(True, "Allow only the task's labels, schema or tools in an answer.")


@dataclass
class _Draft(Processor):
    """Proposes an earlier answer for as long as the new one equals it. The `guide` has allowed those tokens before."""

    draft: list[int]
    guide: Processor | None

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        if self.guide:
            self.guide(tokens, scores)

    def proposed_tokens(self, tokens: list[int]) -> list[int]:
        return self.draft[len(tokens) : -1] if tokens == self.draft[: len(tokens)] else []


class LocalModel:
    """A loaded model, whose prompts get the defaults of `task`. With `constrain`, its answers keep to that task."""

    def __init__(self, model: CausalLM, tokenizer: PreTrainedTokenizerBase, task: Task, constrain: bool = True) -> None:
        require_own_tokenizer(model, tokenizer)
        self.model, self.tokenizer = model, tokenizer
        self.task, self.row_tokenizer = task, row_tokenizer_of(self.model, self.tokenizer)
        size, ends = self.model.config.get_text_config().vocab_size, answer_end_tokens(self.model, self.tokenizer)
        self.grammar = Grammar(task, self.tokenizer, size, ends) if constrain else None
        self.prepared: PreparedModel | None = None
        self._in_int8: PreparedModel | None = None
        self._tools_added = False

    @classmethod
    def load(cls, name: str, device_options: DeviceOptions, task: Task, constrain: bool = True) -> Self:
        # In bfloat16, several tool calls in a hundred differ from the exported model's. Far fewer labels do.
        model, tokenizer = load_on_device(name, device_options, cpu_bfloat16=task.kind != "tool_calls")
        return cls(model, tokenizer, task, constrain)

    def prepare(self, probes: Sequence[Prompt], int8: bool = False) -> None:
        """Keep ready what later answers share, with the start that the `probes` have in common.

        The weights must not change afterwards. With `int8`, `answer` first tries a rounded copy of them.
        """
        prompts = list(map(self.tokenize, probes))
        start = prompts[0][: common_prefix_length(prompts)]
        with torch.autocast("cpu", enabled=False):  # the model's dtype decides, and not an application's autocast
            self.prepared = prepare(self.model, start)
            self._in_int8 = prepare(self.model, start, int8=True) if int8 else None

    def identity(self) -> list[object]:
        """Return what decides this model's answers."""
        return [weights_hash(self.model), self.tokenizer.chat_template, self.task.identity(), bool(self.grammar)]

    def with_defaults(self, prompt: Prompt) -> Prompt:
        """Return the prompt as the model gets it. If it has tools, the chat template is given them too."""
        prompt = prompt.for_task(self.task)
        if prompt.template_kwargs.get("tools") and not self._tools_added:
            add_tools(self.tokenizer)
            self._tools_added = True
        return prompt

    def shortened(self, prompt: Prompt) -> Prompt:
        return prompt.shortened(self.task, self.row_tokenizer)

    def require_usable(self, prompt: Prompt) -> None:
        self.row_tokenizer.check("\n".join(strings_in(prompt.row())))
        prompt = self.shortened(prompt)
        length = len(self.row_tokenizer.text(self.row_tokenizer.chat.prompt(prompt.messages, prompt.template_kwargs)))
        if length >= self.row_tokenizer.max_length:
            advice = "" if self.task.rewrites else "; --max_prompt_tokens can shorten it"
            raise UnusableRecord(f"its {length:,} tokens fill the context{advice}")

    def tokenize(self, prompt: Prompt) -> list[int]:
        prompt = self.shortened(self.with_defaults(prompt))
        return self.row_tokenizer.prompt(prompt.messages, prompt.template_kwargs)

    def tokenize_choice(self, prompt: Prompt, choice: str) -> tuple[list[int], list[int]]:
        """Return the prompt's tokens and the choice's, with its stop token, exactly as training would have them."""
        tokens = self.row_tokenizer.row(self.shortened(prompt).row(completion=[message("assistant", choice)]))[-1]
        ids = tokens.ids.tolist()
        start = len(ids) - int(tokens.weights[::-1].argmin())  # after the last token that is not trained on
        return ids[:start], ids[start:]

    def require_chat(self, prompt: Prompt | None = None) -> None:
        """Refuse a model that cannot answer a message, before any time is spent on it."""
        self.tokenize(prompt or Prompt([message("user", "Hello")]))

    def is_cut(self, prompt: Prompt) -> bool:
        prompt = self.with_defaults(prompt)
        return self.shortened(prompt) is not prompt

    def within_context(self, turns: list[Message], sampling: Sampling) -> list[Message]:
        """Drop the oldest exchanges, but no system message, until the prompt and an answer fit the context."""
        context, start = self.row_tokenizer.max_length, int(turns[0]["role"] == "system")
        room = context - min(sampling.max_new_tokens or DEFAULT_NEW_TOKENS, context // 2)
        while len(turns) > start + 1 and len(self.tokenize(Prompt(turns))) > room:
            turns = turns[:start] + turns[start + 2 :]
        return turns

    def stream(self, prompt: Prompt, sampling: Sampling, seed: int | None) -> Stream:
        ids, row = self.tokenize(prompt), self.with_defaults(prompt).template_kwargs
        constraint = self.grammar.constraint(row, sampling) if self.grammar else None
        processor = constraint or (PromptLookup(ids) if self.task.rewrites else None)
        sampling = sampling_for(self.task, sampling)
        return Stream(self.model, self.tokenizer, ids, sampling, seed, prompt.guidance, processor)

    def answer(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, numbers: Sequence[int], bar: tqdm | None = None
    ) -> list[Answer]:
        """Answer prompts that have been through `with_defaults`. Each has its own seed, from `seed` and its number."""
        sampling = sampling_for(self.task, sampling)
        short = list(map(self.shortened, prompts))
        ids = [self.row_tokenizer.prompt(prompt.messages, prompt.template_kwargs) for prompt in short]
        seeds = [[seed, number, 0] for number in numbers]

        def write(
            rows: Sequence[int], guides: list[Processor | None], prepared: PreparedModel | None, bar: tqdm | None
        ) -> list[Answer]:
            own_ids, own_seeds = [ids[row] for row in rows], [seeds[row] for row in rows]
            return complete(self.model, self.tokenizer, own_ids, own_seeds, sampling, guides, bar, prepared)

        guides = [self._processor(prompt, tokens, sampling) for prompt, tokens in zip(short, ids, strict=True)]
        sampled = write(range(len(prompts)), guides, self._in_int8 or self.prepared, bar)
        safe_margin = _SAFE_LABEL_MARGIN if self.task.kind == "labels" else _SAFE_MARGIN
        doubtful = [row for row, answer in enumerate(sampled) if answer.margin < safe_margin]
        guides = [_Draft(sampled[row].ids, self._processor(short[row], ids[row], sampling)) for row in doubtful]
        for row, answer in zip(
            doubtful, write(doubtful, guides, self.prepared, progress_bar(None, 0, "")), strict=True
        ):
            sampled[row] = answer
        return [
            replace(answer, calls=self._calls(prompt, answer), input_cut=read is not prompt)
            for prompt, read, answer in zip(prompts, short, sampled, strict=True)
        ]

    def answer_all(self, prompts: Sequence[Prompt], sampling: Sampling, seed: int) -> list[Answer]:
        """Answer the prompts of a test. One that the model cannot take gets a refusal, which then counts as wrong."""
        answers = {}
        for number, prompt in enumerate(prompts):
            try:
                self.require_usable(prompt)
            except UnusableRecord as problem:
                answers[number] = Answer("", False, [seed, number, 0], probability=0.0, refusal=problem.cause)
        usable = [number for number in range(len(prompts)) if number not in answers]
        if not usable:
            raise SproutError(f"the model can answer none of the prompts (first: {answers[0].refusal})")
        written = self.answer([prompts[number] for number in usable], sampling, seed, usable)
        answers.update(zip(usable, written, strict=True))
        return [answers[number] for number in range(len(prompts))]

    def _processor(self, prompt: Prompt, ids: list[int], sampling: Sampling) -> Processor | None:
        """Return what steers the answer to a prompt with these `ids`."""
        if prompt.guidance:
            stops = stop_tokens(self.model, self.tokenizer)
            return prompt.guidance.processor(self.tokenizer, stops, tokens_left(self.model, ids, sampling))
        if self.task.rewrites and not prompt.template_kwargs.get("tools"):
            return PromptLookup(ids)
        return self.grammar.constraint(prompt.template_kwargs, sampling) if self.grammar else None

    def _calls(self, prompt: Prompt, answer: Answer) -> list[Row]:
        tools = prompt.template_kwargs.get("tools")
        if not answer.ended or not tools:
            return []
        if self._call_parser:
            with suppress(ValueError):  # a call that is malformed stays text
                return calls_of(self._call_parser.parse_response(answer.ids, prefix=self.tokenize(prompt), tools=tools))
        return find_calls(strip_reasoning(answer.text))[0]

    @cached_property
    def _call_parser(self) -> PreTrainedTokenizerBase | None:
        """Return a tokenizer that can parse calls, if the template writes them in another form than JSON."""
        if ChatFormat(self.tokenizer).call_format({}):
            return None
        from trl.chat_template_utils import add_response_schema  # TRL is slow to import, and rarely needed here

        parser = copy(self.tokenizer)
        parser.chat_template = without_defaults(parser.get_chat_template())
        with as_sprout_error(f"cannot read the tool calls of {parser.name_or_path}"):
            return parser if getattr(parser, "response_template", None) else add_response_schema(parser)


def sampling_for(task: Task, sampling: Sampling) -> Sampling:
    """Turn off the repetition penalty that an adapter's base may have, if a prompt has one right answer."""
    if task.has_one_answer and not sampling.repetition_penalty:
        return replace(sampling, repetition_penalty=1)
    return sampling
