"""A model on a server with OpenAI's API, such as llama.cpp, Ollama, vLLM or a provider."""

import json
import re
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count

from tqdm import tqdm

from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import fits
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.inference.endpoint import Endpoint, RequestFailed
from sprout_hf.tasks.inference.in_flight import run_requests
from sprout_hf.tasks.inference.prompts import Answer, Prompt
from sprout_hf.tasks.inference.replies import read_reply, read_usage
from sprout_hf.tasks.inference.response_format import ResponseFormat
from sprout_hf.tasks.inference.truncation import TruncationCheck
from sprout_hf.tokenization.chat import find_calls
from sprout_hf.tokenization.rows import Message, Row, UnusableRecord, strip_reasoning
from sprout_hf.utils.display import progress_bar

BASE_URL_HELP = "The address of a server with OpenAI's API, such as http://127.0.0.1:8080/v1, which runs {}."
REASONING_EFFORT_HELP = "How long the model at --base_url may think, such as none, low or high. By default its own."
_REQUESTS_AT_ONCE = 4
_RETRIES = 5  # after a 429, a server's error, a lost connection or a reply that is no chat completion
_FEW_REFUSALS = 10  # if more consecutive rows get no answer, the fault is not theirs
_WEIGHT_OF_RETRIES = 3  # a row that has used up its retries counts as this many, since it may have taken an hour
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can hold half of an emoji, but no table can


class ServedModel:
    """The model `name` on the server at `base_url`. With `constrain`, it is asked for the task's labels or schema."""

    def __init__(
        self,
        name: str,
        base_url: str,
        task: Task,
        constrain: bool = True,
        reasoning_effort: str | None = None,
    ) -> None:
        if task.max_prompt_tokens:
            raise SproutError("--max_prompt_tokens counts a model's tokens, so it needs a local model; leave it out")
        self.name, self.task, self.reasoning_effort = name, task, reasoning_effort
        self._endpoint = Endpoint(base_url, _RETRIES)
        self.host = self._endpoint.host
        self.constrained = constrain and task.constrained and task.has_fixed_form
        self._format = ResponseFormat(task) if self.constrained else None
        self._checks_calls = constrain
        self._truncation = TruncationCheck(self._endpoint)

    def identity(self) -> list[object]:
        return [self.name, self.host, self.task.identity(), self.constrained]

    def with_defaults(self, prompt: Prompt) -> Prompt:
        return prompt.for_task(self.task)

    def require_usable(self, prompt: Prompt) -> None:
        if prompt.template_kwargs.get("documents"):
            raise UnusableRecord("OpenAI's API has no place for its documents")

    def answer(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, numbers: Sequence[int], bar: tqdm | None = None
    ) -> list[Answer]:
        """Return an answer for each prompt. Some may have a `refusal`, but if all do, that is an error."""
        answers: dict[int, Answer] = {}
        with progress_bar("Asking", len(prompts), "answer") if bar is None else nullcontext(bar) as shown:

            def keep(number: int, answer: Answer) -> None:
                answers[number] = answer
                shown.update()

            self.ask_all(dict(zip(numbers, prompts, strict=True)), sampling, seed, keep)
        if answers and all(answer.refusal for answer in answers.values()):
            raise SproutError(f"{self.host} answered no row: {answers[numbers[0]].refusal}")
        return [answers[number] for number in numbers]

    def ask_all(
        self,
        prompts: Mapping[int, Prompt],
        sampling: Sampling,
        seed: int,
        keep: Callable[[int, Answer], None],
        refused_before: Container[int] = (),
    ) -> None:
        """Ask several of the numbered `prompts` at a time. `keep` gets each answer or refusal as it arrives.

        Many refusals of consecutive rows end the job. Those `refused_before` do not count, so a resume gets past them.
        """
        places = {number: place for place, number in enumerate(n for n in prompts if n not in refused_before)}
        weights: dict[int, int] = {}  # of each refused row, by its place
        jobs = {number: partial(self._ask, prompt, sampling, seed + number) for number, prompt in prompts.items()}

        def receive(number: int, outcome: Answer | RequestFailed) -> None:
            weight = 1
            if isinstance(outcome, RequestFailed):
                weight = _WEIGHT_OF_RETRIES if outcome.is_temporary else 1
                outcome = self._refusal(outcome, seed + number)
            keep(number, outcome)
            if outcome.refusal and number in places:
                weights[places[number]] = weight
                streak = _streak_around(places[number], weights)
                if sum(streak) > _FEW_REFUSALS:
                    raise SproutError(f"{self.host} answered none of {len(streak)} consecutive rows: {outcome.refusal}")

        run_requests(jobs, sampling.batch_size or _REQUESTS_AT_ONCE, receive)

    def _ask(self, prompt: Prompt, sampling: Sampling, seed: int, stop: threading.Event) -> Answer:
        request = self._request(prompt, sampling, seed)
        completion = self._endpoint.complete(request, stop)
        reply, usage = read_reply(completion), read_usage(completion)
        if self._truncation.was_cut(request, completion, stop):
            advice = "start Ollama with a larger OLLAMA_CONTEXT_LENGTH, or lower --max_examples"
            return self._refusal(f"the server cut the prompt to {usage[0]:,} tokens; {advice}", seed, usage)
        if reply.problem:
            return self._refusal(reply.problem, seed, usage)

        text, calls, tools = reply.text, reply.calls, request.get("tools")
        if not calls and reply.ended and (tools or "<tool_call>" in text):  # a server parses only with `tools`
            calls = find_calls(strip_reasoning(text))[0]
        if self._format:
            as_trained = self._format.read(strip_reasoning(text))
            text, is_valid = as_trained or text, as_trained is not None
        else:
            is_valid = all(self._is_valid_call(call, tools) for call in calls)
        answer = Answer(
            text, reply.ended, [seed], probability=reply.probability, calls=calls, is_valid=is_valid, usage=usage
        )
        if _HALF_A_CHARACTER.search(answer.prediction):
            return self._refusal("the answer is not valid Unicode", seed, usage)
        return answer

    def _refusal(self, cause: object, seed: int, usage: Sequence[int] = ()) -> Answer:
        return Answer("", False, [seed], refusal=self._endpoint.printable(cause), usage=list(usage))

    def _request(self, prompt: Prompt, sampling: Sampling, seed: int) -> Json:
        request: Json = {
            "model": self.name,
            "messages": [self._for_api(turn) for turn in _with_call_ids(prompt.messages)],
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_new_tokens or DEFAULT_NEW_TOKENS,
            "seed": seed,
            "logprobs": True,
            **prompt.template_kwargs,
        }
        if sampling.temperature:
            request |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
        if sampling.repetition_penalty:  # vLLM knows the first name, and llama.cpp the second
            request |= dict.fromkeys(["repetition_penalty", "repeat_penalty"], sampling.repetition_penalty)
        if self._format:
            request |= self._format.request
        if self.reasoning_effort:
            request["reasoning_effort"] = self.reasoning_effort
            # llama.cpp ignores that parameter, and leaves reasoning to the variables of the chat template.
            is_off = self.reasoning_effort == "none"
            variables = {"enable_thinking": False} if is_off else {"reasoning_effort": self.reasoning_effort}
            request["chat_template_kwargs"] = request.get("chat_template_kwargs", {}) | variables
        return request

    def _for_api(self, turn: Message) -> Message:
        """Return a message as OpenAI's API takes it, where a call has its arguments as text."""
        turn = {key: value for key, value in turn.items() if key != "weight"}
        if self._format and turn["role"] == "assistant":
            turn["content"] = self._format.as_example(turn["content"])
        calls = []
        for call in turn.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            calls.append(call | {"function": function})
        return turn | {"tool_calls": calls} if calls else turn

    def _is_valid_call(self, call: Row, tools: list[Json] | None) -> bool:
        if not isinstance(call["arguments"], dict):
            return False
        if not self._checks_calls or not tools:
            return True
        schema = argument_schemas(tools).get(call["name"])
        with suppress(SproutError):
            return schema is not None and fits(call["arguments"], schema)
        return True  # as on this machine, a tool whose schema is broken takes any object


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Give every call an id, and every result the id of its call: the one with its name, or else the earliest."""
    new_ids = (f"call{number:05}" for number in count())  # Mistral takes only nine letters and digits
    paired: list[Message] = []
    unanswered: list[Json] = []
    for turn in messages:
        if turn.get("tool_calls"):
            unanswered = [{"id": next(new_ids)} | call for call in turn["tool_calls"]]
            turn = turn | {"tool_calls": list(unanswered)}
        elif turn["role"] == "tool" and unanswered:
            by_id = [call for call in unanswered if call["id"] == turn.get("tool_call_id")]
            by_name = [call for call in unanswered if call["function"]["name"] == turn.get("name")]
            call = (by_id or by_name or unanswered)[0]
            unanswered.remove(call)
            turn = turn | {"tool_call_id": call["id"]}
        paired.append(turn)
    return paired


def _streak_around(place: int, weights: Mapping[int, int]) -> list[int]:
    """Return the weights of the unbroken run of refused rows that holds `place`. They may have come in any order."""
    first = last = place
    while first - 1 in weights:
        first -= 1
    while last + 1 in weights:
        last += 1
    return [weights[other] for other in range(first, last + 1)]
