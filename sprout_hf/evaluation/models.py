"""The models that answer a task's prompts: one that is loaded here, or one that a server with OpenAI's API runs."""

import json
import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import cast

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.formats import message
from sprout_hf.data.recognition import as_json, strip_reasoning
from sprout_hf.data.records import Message, Row, UnusableRecord, strings_in
from sprout_hf.data.settings import TaskOptions
from sprout_hf.data.task import Task
from sprout_hf.data.templates import add_tools, without_defaults
from sprout_hf.data.tools import calls_of, find_calls
from sprout_hf.display import progress_bar
from sprout_hf.engine.grammar import Grammar
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.prompts import Answer, Prompt, Stream, sample_answers
from sprout_hf.loading.models import DeviceOptions, answer_end_tokens, load_on_device, row_tokenizer_of, weights_hash
from sprout_hf.options import option
from sprout_hf.storage import Json

logger = logging.getLogger(__name__)

BASE_URL_HELP = "The address of a server with OpenAI's API, such as http://127.0.0.1:8080/v1, which runs {}."
_KEY_VARIABLE = "SPROUT_API_KEY"  # not OPENAI_API_KEY, which must not go to whichever server is named


@dataclass(kw_only=True)
class AnswerOptions(TaskOptions):
    constrain: bool = option(True, "Allow only the task's labels, schema or tools in an answer.")


class LocalModel:
    """A loaded model, whose prompts get the defaults of `task`. With `constrain`, its answers keep to that task."""

    def __init__(self, name: str, device_options: DeviceOptions, task: Task, constrain: bool = True) -> None:
        self.model, self.tokenizer = load_on_device(name, device_options)
        self.task, self.row_tokenizer = task, row_tokenizer_of(self.model, self.tokenizer)
        size, ends = self.model.config.get_text_config().vocab_size, answer_end_tokens(self.model, self.tokenizer)
        self.grammar = Grammar(task, self.tokenizer, size, ends) if constrain else None
        self._tools_added = False

    def identity(self) -> list[object]:
        """Return what decides this model's answers."""
        return [weights_hash(self.model), self.tokenizer.chat_template, vars(self.task), bool(self.grammar)]

    def with_defaults(self, prompt: Prompt) -> Prompt:
        """Return the prompt as the model gets it. If it has tools, the chat template is given them too."""
        prompt = prompt.for_task(self.task)
        if prompt.template_kwargs.get("tools") and not self._tools_added:
            add_tools(self.tokenizer)
            self._tools_added = True
        return prompt

    def require_usable(self, prompt: Prompt) -> None:
        self.row_tokenizer.check("\n".join(strings_in(prompt.row())))
        length = len(self.row_tokenizer.text(self.row_tokenizer.chat.prompt(prompt.messages, prompt.template_kwargs)))
        if length >= self.row_tokenizer.max_length:
            raise UnusableRecord(f"its {length:,} tokens fill the context")

    def tokenize(self, prompt: Prompt) -> list[int]:
        prompt = self.with_defaults(prompt)
        return self.row_tokenizer.prompt(prompt.messages, prompt.template_kwargs)

    def require_chat(self, prompt: Prompt | None = None) -> None:
        """Refuse a model that cannot answer a message, before any time is spent on it."""
        self.tokenize(prompt or Prompt([message("user", "Hello")]))

    def stream(self, prompt: Prompt, sampling: Sampling, seed: int | None) -> Stream:
        ids, row = self.tokenize(prompt), self.with_defaults(prompt).template_kwargs
        constraint = self.grammar.constraint(row, sampling) if self.grammar else None
        return Stream(self.model, self.tokenizer, ids, sampling, seed, prompt.required, constraint)

    def answer(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, numbers: Sequence[int], bar: tqdm | None = None
    ) -> list[Answer]:
        """Answer prompts that have been through `with_defaults`. Each has its own seed, from `seed` and its number."""
        sampled = sample_answers(self.model, self.tokenizer, prompts, sampling, seed, 1, numbers, bar, self.grammar)
        pairs = zip(prompts, sampled, strict=True)
        return [replace(answer, calls=self._calls(prompt, answer)) for prompt, (answer,) in pairs]

    def _calls(self, prompt: Prompt, answer: Answer) -> list[Row]:
        if not answer.ended or not (tools := prompt.template_kwargs.get("tools")):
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


class ServedModel:
    """The model `name` on the server at `base_url`. Only a `schema` constrains its answers."""

    def __init__(self, name: str, base_url: str, task: Task, schema: Json | None = None) -> None:
        if not find_spec("openai"):
            raise SproutError("--base_url needs the openai package: pip install openai")
        import openai

        self.name, self.task, self.schema, self.base_url = name, task, schema, base_url
        with as_sprout_error(f"cannot reach a server at {base_url}"):
            self._client = openai.OpenAI(base_url=base_url, api_key=os.environ.get(_KEY_VARIABLE) or "none")
            self._client.models.list()

    def identity(self) -> list[object]:
        return [self.name, self.base_url, vars(self.task), self.schema]

    def with_defaults(self, prompt: Prompt) -> Prompt:
        return prompt.for_task(self.task)

    def require_usable(self, prompt: Prompt) -> None:
        if prompt.template_kwargs.get("documents"):
            raise UnusableRecord("OpenAI's API has no place for its documents")

    def answer(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, numbers: Sequence[int], bar: tqdm | None = None
    ) -> list[Answer]:
        """Ask one question at a time unless `--batch_size` says more, since a server's requests share its context."""
        answers, pool = [], ThreadPoolExecutor(sampling.batch_size or 1)
        try:
            with progress_bar("Asking", len(prompts), "answer") if bar is None else nullcontext(bar) as shown:
                for answer in pool.map(partial(self._ask, sampling), prompts, [seed + number for number in numbers]):
                    answers.append(answer)
                    shown.update()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after an error or Ctrl-C, nothing more is asked
        return answers

    def _ask(self, sampling: Sampling, prompt: Prompt, seed: int) -> Answer:
        extra = dict(prompt.template_kwargs)
        if sampling.temperature:
            extra |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
        if self.schema is not None:
            extra["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}}
        with as_sprout_error(f"{self.base_url} gave no answer to {prompt.instruction[:40]!r}"):
            choice = self._client.chat.completions.create(
                model=self.name,
                messages=cast(list, [_for_api(turn) for turn in prompt.messages]),
                temperature=sampling.temperature,
                max_tokens=sampling.max_new_tokens or DEFAULT_NEW_TOKENS,
                seed=seed,
                logprobs=True,
                extra_body=extra,
            ).choices[0]
        text, ended = choice.message.content or "", choice.finish_reason != "length"
        calls = calls_of(choice.message.model_dump())
        calls = [call | {"arguments": as_json(call["arguments"])} for call in calls]
        if not calls and ended and ("tools" in extra or "<tool_call>" in text):  # a server parses only with `tools`
            calls = find_calls(strip_reasoning(text))[0]
        tokens = choice.logprobs and choice.logprobs.content
        probability = math.exp(sum(token.logprob for token in tokens)) if tokens else None
        return Answer(text, ended, [seed], probability=probability, calls=calls)


def _for_api(turn: Message) -> Message:
    """Return a message as OpenAI's API takes it, where a call has an id, and its arguments as text."""
    calls = []
    for number, call in enumerate(turn.get("tool_calls", ())):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        calls.append({"id": f"call_{number}"} | call | {"function": function})
    return {key: value for key, value in turn.items() if key != "weight"} | ({"tool_calls": calls} if calls else {})
