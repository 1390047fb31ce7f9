"""A model on a server with OpenAI's API, such as llama.cpp, Ollama, vLLM or a provider."""

import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from tqdm import tqdm

from sprout_hf.data.answers import as_json, strip_reasoning
from sprout_hf.data.records import Message, Row, UnusableRecord, as_text
from sprout_hf.data.schemas import acceptor, in_schema_order
from sprout_hf.data.task import Task
from sprout_hf.data.tools import argument_schemas, arguments_grammar, calls_of, find_calls
from sprout_hf.display import progress_bar
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.inference.prompts import Answer, Prompt
from sprout_hf.storage import Json

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

logger = logging.getLogger(__name__)

BASE_URL_HELP = "The address of a server with OpenAI's API, such as http://127.0.0.1:8080/v1, which runs {}."
_KEY_VARIABLE = "SPROUT_API_KEY"  # not OPENAI_API_KEY, which must not go to whichever server is named
_REQUESTS_AT_ONCE = 4
_RETRIES = 5  # after a 429, a server's error or a lost connection; the client waits as long as `Retry-After` says
_PENALTY_NAMES = ("repetition_penalty", "repeat_penalty")  # in vLLM, and in llama.cpp
_OPTIONAL = ("logprobs", "seed", "top_k", "max_tokens")  # a server that refuses one of these is asked without it
_REFUSED_ROW = (400, 413, 422)  # the statuses for a prompt that is too long or filtered


class ServedModel:
    """The model `name` on the server at `base_url`. With `constrain`, it is asked for the task's labels or schema."""

    def __init__(self, name: str, base_url: str, task: Task, constrain: bool = True) -> None:
        if not find_spec("openai"):
            raise SproutError("--base_url needs the openai package: pip install openai")
        import openai

        self.name, self.task, self._refused = name, task, set[str]()
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        with as_sprout_error("cannot read --base_url"):
            address = urlsplit(base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise SproutError("--base_url must start with http:// or https://, as in http://127.0.0.1:8080/v1")
        self.host = address.netloc.rpartition("@")[2]  # without any password
        # The client also adds headers from OPENAI_* variables. They are meant for OpenAI, and may hold secrets.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        self._headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], openai.omit) | {
            "Authorization": f"Bearer {self._key}" if self._key else openai.omit
        }
        self._client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=_RETRIES)
        self.constrained = constrain and task.constrained and task.kind in ("labels", "json")
        self._checks_calls = constrain
        self._accepts = acceptor(task.answer_grammar()) if self.constrained else None

    def identity(self) -> list[object]:
        return [self.name, self.host, vars(self.task), self.constrained]

    def with_defaults(self, prompt: Prompt) -> Prompt:
        return prompt.for_task(self.task)

    def require_usable(self, prompt: Prompt) -> None:
        if prompt.template_kwargs.get("documents"):
            raise UnusableRecord("OpenAI's API has no place for its documents")

    def answer(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        seed: int,
        numbers: Sequence[int],
        bar: tqdm | None = None,
        keep: Callable[[int, Answer], None] = lambda number, answer: None,
    ) -> list[Answer]:
        """Ask several questions at a time. `keep` gets each answer as it arrives, even if another request fails."""
        pool, failed = ThreadPoolExecutor(sampling.batch_size or _REQUESTS_AT_ONCE), list[Exception]()

        def ask(prompt: Prompt, number: int) -> Answer:
            if failed:
                raise failed[0]
            try:
                answer = self._ask(prompt, sampling, seed + number)
                keep(number, answer)
            except Exception as error:
                failed.append(error)
                raise
            shown.update()
            return answer

        with progress_bar("Asking", len(prompts), "answer") if bar is None else nullcontext(bar) as shown:
            try:
                return list(pool.map(ask, prompts, numbers))
            finally:
                pool.shutdown(cancel_futures=True)  # after Ctrl-C too, wait only for what is already paid for

    def _ask(self, prompt: Prompt, sampling: Sampling, seed: int) -> Answer:
        request = {
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_new_tokens or DEFAULT_NEW_TOKENS,
            "seed": seed,
            "logprobs": True,
            **({"top_k": sampling.top_k, "top_p": sampling.top_p} if sampling.temperature else {}),
            **dict.fromkeys(_PENALTY_NAMES if sampling.repetition_penalty else (), sampling.repetition_penalty),
            **self._response_format(),
            **prompt.template_kwargs,
        }
        try:
            reply = self._create(list(map(self._for_api, prompt.messages)), request)
            choice, usage = reply.choices[0], reply.usage
            text, calls = choice.message.content or "", calls_of(choice.message.model_dump())
        except Exception as error:
            cause = first_line(error).replace(self._key, "***") if self._key else first_line(error)  # servers echo keys
            if getattr(error, "status_code", None) in _REFUSED_ROW:
                return Answer("", False, [seed], refusal=f"{self.host} refused it: {cause}")
            raise SproutError(f"{self.host} gave no answer to {prompt.instruction[:40]!r}: {cause}") from None
        ended = choice.finish_reason not in ("length", "content_filter")
        calls = [c | {"arguments": as_json(c["arguments"])} for c in calls]
        if not calls and ended and ("tools" in request or "<tool_call>" in text):  # a server parses only with `tools`
            calls = find_calls(strip_reasoning(text))[0]
        text = self._as_trained(strip_reasoning(text)) if self.constrained else text
        tokens = choice.logprobs and choice.logprobs.content
        return Answer(
            text,
            ended,
            [seed],
            probability=math.exp(sum(token.logprob for token in tokens)) if tokens else None,
            calls=calls,
            is_valid=self._is_valid(text, calls, request.get("tools") or []),
            usage=[usage.prompt_tokens or 0, usage.completion_tokens or 0] if usage else [],
        )

    def _create(self, messages: list, request: Json) -> "ChatCompletion":
        from openai import APIStatusError

        body = {name: value for name, value in request.items() if name not in self._refused}
        if "max_tokens" in self._refused:  # OpenAI's newer models have another name for it
            body["max_completion_tokens"] = request["max_tokens"]
        try:
            create = self._client.chat.completions.create
            return create(model=self.name, messages=messages, extra_body=body, extra_headers=self._headers)
        except APIStatusError as error:
            refused = [name for name in _OPTIONAL if name in body and name in error.message.lower()]
            if not refused or error.status_code not in (400, 403, 422):
                raise
            self._refused.update(refused)
            return self._create(messages, request)

    def _is_valid(self, text: str, calls: list[Row], tools: list[Json]) -> bool:
        if self._accepts or not (self._checks_calls and tools):
            return not self._accepts or self._accepts(text)
        schemas = argument_schemas(tools)
        for call in calls:
            if (schema := schemas.get(call["name"])) is None:
                return False
            if not acceptor(arguments_grammar(schema))(as_text(in_schema_order(call["arguments"], schema, schema))):
                return False
        return True

    def _response_format(self) -> Json:
        """Return the request's schema. OpenAI takes only an object, so a label goes inside one."""
        task = self.task
        if not self.constrained or (task.kind == "json" and task.labels):  # no schema allows both JSON and "none"
            return {}
        stated: Json = {"schema": task.schema}
        if task.kind == "labels":
            label = {"properties": {"label": {"type": "string", "enum": task.labels}}, "required": ["label"]}
            stated = {"schema": {"type": "object", **label, "additionalProperties": False}, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", **stated}}}

    def _as_trained(self, text: str) -> str:
        """Return the label in a reply, or its JSON in the task's order of keys and spacing."""
        value = as_json(text)
        if self.task.kind == "labels":
            return as_text(value["label"]) if isinstance(value, dict) and "label" in value else text
        return text if value is None else self.task.as_answer(value)

    def _for_api(self, turn: Message) -> Message:
        """Return a message as OpenAI's API takes it, where a call has an id, and its arguments as text."""
        if (
            self.constrained
            and self.task.kind == "labels"
            and turn["role"] == "assistant"
            and turn["content"] in self.task.labels
        ):
            turn = turn | {"content": as_text({"label": turn["content"]})}  # an example, in the form that is asked for
        calls = []
        for number, call in enumerate(turn.get("tool_calls", ())):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            calls.append({"id": f"call_{number}"} | call | {"function": function})
        return {key: value for key, value in turn.items() if key != "weight"} | ({"tool_calls": calls} if calls else {})
