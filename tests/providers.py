"""Stand-ins for providers, to give to `scripted_server`. Each enforces the rules that its provider is known to have.

Each takes `know`, which maps a prompt's last message to the right answer: a label, or a value for JSON.
"""

import json
import math
import re
from collections import Counter
from contextlib import suppress

from jsonschema import Draft202012Validator
from servers import Response

SOON = {"Retry-After-Ms": "1"}
SIGN_IN_PAGE = Response("<html><title>Guest Wi-Fi login</title></html>", 200, {"Content-Type": "text/html", **SOON})
_OPENAI_PARAMETERS = {"model", "messages", "temperature", "top_p", "seed", "logprobs", "max_tokens", "tools"}
_OPENAI_PARAMETERS |= {"max_completion_tokens", "response_format", "reasoning_effort"}
_NOT_IN_THE_BODY = {"headers", "path", "time"}


def asked(request):
    return request["messages"][-1]["content"]


def completion(content, finish_reason="stop", tokens=(), prompt_tokens=100, **message):
    """`tokens` are pairs of a text and its probability."""
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    if tokens:
        choice["logprobs"] = {"content": [{"token": text, "logprob": math.log(chance)} for text, chance in tokens]}
    return Response({"choices": [choice], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2}})


def _stated(request):
    return request.get("response_format", {}).get("json_schema", {})


def _parts(schema):
    yield schema
    inside = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for part in [*inside, *([schema["items"]] if "items" in schema else [])]:
        yield from _parts(part)


def _strict_problem(schema):
    if schema.get("type") != "object" or "anyOf" in schema:
        return "the root must be of type object"
    if sum(len(part.get("enum", ())) for part in _parts(schema)) > 1000:
        return "expected at most 1000 enum values"
    for part in _parts(schema):
        if not part.keys() & {"type", "anyOf", "$ref"}:
            return "each part must have a type"
        if part.keys() & {"oneOf", "allOf", "default", "uniqueItems"} or ("$ref" in part and len(part) > 1):
            return "a keyword is not permitted"
        if any('"' in str(value) for value in part.get("enum", ())):
            return '" is not allowed in string literals'
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            return "additionalProperties must be false"
        if set(part.get("required", ())) != set(part.get("properties", ())):
            return "required must name every key"
    return None


def _enforced(value, schema):
    """Return the answer in the form that `schema` allows, as constrained decoding would."""
    for candidate in (value, {next(iter(schema["properties"])): value}):
        if Draft202012Validator(schema).is_valid(candidate):
            return json.dumps(candidate)
    return "No answer fits this schema."


def _chatty(value):
    """Return the answer as a chat model writes it when nothing constrains it."""
    return f"Here you are:\n```json\n{json.dumps({'label': value} if isinstance(value, str) else value)}\n```"


def _pairing_problem(messages):
    ids = [call["id"] for turn in messages for call in turn.get("tool_calls", ())]
    results = [turn.get("tool_call_id") for turn in messages if turn["role"] == "tool"]
    return len(set(ids)) < len(ids) or Counter(ids) != Counter(results)


def gpt_5(know):
    def answer(request):
        stated = _stated(request)
        for name in sorted(request.keys() - _OPENAI_PARAMETERS - _NOT_IN_THE_BODY):
            return 400, {}, f"Unknown parameter: '{name}'."
        if "max_tokens" in request:
            return 400, {}, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        if request.get("temperature", 1) != 1:
            return 400, {}, "Unsupported value: 'temperature' takes only the default (1) with this model."
        if "top_p" in request:
            return 400, {}, "Unsupported parameter: 'top_p' is not supported with this model."
        if "logprobs" in request:
            return 403, {}, "You are not allowed to request logprobs from this model"
        if request.get("reasoning_effort", "low") not in ("minimal", "low", "medium", "high"):
            return 400, {}, "Unsupported value: 'reasoning_effort' takes 'minimal', 'low', 'medium' or 'high'."
        if _pairing_problem(request["messages"]):
            return 400, {}, "Each tool call needs one message with its 'tool_call_id'."
        if not stated.get("strict"):
            return completion(_chatty(know(asked(request))))
        if problem := _strict_problem(stated["schema"]):
            return 400, {}, f"Invalid schema for response_format 'answer': {problem}."
        return completion(_enforced(know(asked(request)), stated["schema"]))

    return answer


def claude(know, takes_temperature=False):
    def answer(request):
        stated = _stated(request)
        if "temperature" in request and "top_p" in request:
            return 400, {}, "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
        if "temperature" in request and not takes_temperature:
            return 400, {}, "`temperature` is deprecated for this model."
        if not stated:
            return completion(_chatty(know(asked(request))))
        if not stated.get("strict"):
            return 400, {}, "response_format.json_schema.strict: Input should be True"
        return completion(_enforced(know(asked(request)), stated["schema"]))

    return answer


def azure(know, key="azure-key"):
    def answer(request):
        if request["path"] != "/v1/deployments/big/chat/completions?api-version=2024-10-21":
            return 404, {}, "Resource not found"
        if request["headers"].get("Api-Key") != key:
            return 401, {}, "Access denied due to invalid subscription key."
        return gpt_5(know)(request)

    return answer


def gemini(know):
    """It stops a row that mentions a weapon, after a label that would fit."""

    def answer(request):
        for name in sorted(request.keys() & {"seed", "logprobs", "top_k", "chat_template_kwargs"}):
            text = f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.'
            return Response([{"error": {"code": 400, "message": text, "status": "INVALID_ARGUMENT"}}], 400)
        text = _enforced(know(asked(request)), _stated(request)["schema"])
        return completion(text, "SAFETY" if "weapon" in asked(request) else "STOP")

    return answer


def proxy(know):
    """It first shows a sign-in page and then an error with status 200. It takes no schema, and answers in parts."""
    troubles = [Response({"error": {"message": "The upstream is overloaded.", "code": 502}}, 200, SOON), SIGN_IN_PAGE]

    def answer(request):
        if "response_format" in request:
            return 400, {}, "This response_format type is unavailable now."
        with suppress(IndexError):
            return troubles.pop()
        text = _chatty(know(asked(request)))
        return completion([{"type": "text", "text": text[:20]}, {"type": "text", "text": text[20:]}])

    return answer


def ollama(know, context=4096, fingerprint="fp_ollama"):
    """It drops the earliest messages that do not fit its context, and then cuts the rest. A word is a token."""

    def tokens(messages):
        return sum(len(turn["content"].split()) + 4 for turn in messages)

    def answer(request):
        system = [turn for turn in request["messages"] if turn["role"] == "system"]
        others = request["messages"][len(system) :]
        while len(others) > 1 and tokens(system + others) > context:
            others = others[1:]
        text = _enforced(know(asked(request)), _stated(request)["schema"])
        response = completion(text, prompt_tokens=min(context, tokens(system + others)))
        response.body["system_fingerprint"] = fingerprint
        return response

    return answer


def llama_cpp(know, thought=200):
    """It thinks for `thought` tokens unless the template is told not to, and gives the probabilities of them all."""

    def answer(request):
        text = _enforced(know(asked(request)), _stated(request)["schema"])
        first, *rest = re.findall(r"\w+|\W+", text)
        tokens = [(first, 0.8), *((piece, 1) for piece in rest), ("", 1)]
        if request.get("chat_template_kwargs", {}).get("enable_thinking") is False:
            return completion(text, tokens=tokens)
        thinking = [("<think>", 1), *[(" hm", 0.5)] * thought, ("</think>", 0.9), ("\n\n", 0.9)]
        if len(thinking + tokens) > request["max_tokens"]:
            return completion("", "length", thinking[: request["max_tokens"]], reasoning_content="hm hm")
        return completion(text, tokens=thinking + tokens, reasoning_content=" hm" * thought)

    return answer
