"""Read a chat completion, in the forms that servers with OpenAI's API give it."""

import math
from dataclasses import dataclass, field

from sprout_hf.storage import Json
from sprout_hf.tokenization.rows import Row, as_json, strip_reasoning

# Providers keep adding reasons for a failure, so any `finish_reason` that is not listed here counts as one.
_ENDED = ("stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use", "eos", "eos_token")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
_END_OF_REASONING = b"</think>"


@dataclass(frozen=True)
class Reply:
    """What a server has answered. If it is of no use, `problem` says why."""

    text: str = ""
    calls: list[Row] = field(default_factory=list)
    ended: bool = False
    probability: float | None = None
    problem: str = ""


def read_reply(completion: Json) -> Reply:
    try:
        return _read_choice(completion["choices"][0] if completion["choices"] else {})
    except (AttributeError, KeyError, TypeError, ValueError):
        return Reply(problem="its reply does not have the form of OpenAI's API")


def read_usage(completion: Json) -> list[int]:
    """Return the tokens that the server counted in the prompt and in the answer, or nothing if it did not say."""
    usage = completion.get("usage")
    if not usage or not isinstance(usage, dict):
        return []
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return [count if isinstance(count, int) else 0 for count in counts]


def _read_choice(choice: Json) -> Reply:
    message = choice.get("message") or {}
    finish_reason = choice.get("finish_reason") or "stop"
    text = _content(message, "text")
    calls = [_read_call(call["function"]) for call in message.get("tool_calls") or ()]
    ended = finish_reason.lower() in _ENDED
    is_still_thinking = text.lstrip().startswith("<think>") and "</think>" not in text
    is_empty = not calls and (is_still_thinking or not strip_reasoning(text))

    refusal = message.get("refusal") or _content(message, "refusal")
    if refusal:
        return Reply(problem=f"the model declined: {refusal}")
    if choice.get("error"):
        return Reply(problem=f"the answer broke off: {error_message(choice)}")
    if not ended and finish_reason.lower() not in _OUT_OF_TOKENS:
        return Reply(problem=f"the answer was stopped, with the finish_reason {finish_reason!r}")
    if is_empty and not ended:
        advice = "raise --max_new_tokens, or lower --reasoning_effort"
        return Reply(problem=f"the model used up its tokens before it began to answer; {advice}")
    if is_empty:
        return Reply(problem="the answer is empty")
    has_reasoning = bool(message.get("reasoning_content") or message.get("reasoning") or _content(message, "thinking"))
    tokens = (choice.get("logprobs") or {}).get("content") or []
    return Reply(text, calls, ended, _probability(_answer_tokens(tokens, text, has_reasoning)))


def error_message(body: object) -> str:
    """Return the message in the JSON of an error, or all of that JSON if it has none."""
    match body:
        case [only]:  # Gemini puts its error in a list
            return error_message(only)
        case {"error": error} if error:
            return error_message(error)
        case {"metadata": {"raw": details}, "message": text}:  # a router passes on what the provider said
            return f"{text}: {details}"
        case {"message": text} if text:
            return str(text)
    return str(body)


def _content(message: Json, kind: str) -> str:
    """Join the parts of a message's content that are of this `kind`. Plain content counts as one part of text."""
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return "".join(str(part.get(kind) or "") for part in parts if part.get("type", "text") == kind)


def _read_call(function: Json) -> Row:
    """Return a call's name and arguments. Arguments that are not JSON stay as they were written."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        parsed = as_json(arguments.strip() or "{}")
        arguments = arguments if parsed is None else parsed
    return {"name": str(function["name"]), "arguments": arguments}


def _answer_tokens(tokens: list[Json], text: str, has_reasoning: bool) -> list[Json]:
    """Leave out the tokens of the reasoning, which llama.cpp reports too. Return none if its end cannot be found."""
    pieces = [bytes(token.get("bytes") or ()) or (token.get("token") or "").encode() for token in tokens]
    written = b"".join(pieces)
    if _END_OF_REASONING in written:
        start = len(written) - len(written.rpartition(_END_OF_REASONING)[2].lstrip())
    elif has_reasoning or "</think>" in text:
        answer = strip_reasoning(text).encode()
        if not answer or answer not in written:
            return []
        start = written.rindex(answer)
    else:
        return tokens
    end = 0
    for index, piece in enumerate(pieces):
        end += len(piece)
        if end > start:
            return tokens[index:]
    return []


def _probability(tokens: list[Json]) -> float | None:
    if not tokens or any(token.get("logprob") is None for token in tokens):
        return None
    return math.exp(min(0, sum(token["logprob"] for token in tokens)))
