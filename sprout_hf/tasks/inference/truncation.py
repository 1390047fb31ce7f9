"""Find out whether a server has read all of a prompt. Ollama cuts one that exceeds its context, and does not say so."""

import json
import threading

from sprout_hf.storage import Json
from sprout_hf.tasks.inference.endpoint import Endpoint, RequestFailed
from sprout_hf.tasks.inference.replies import read_usage

_SHORT_PROMPT = 1000  # so many bytes, or tokens, fit the context of any server
_NEAR_OLLAMAS_CONTEXT = range(3800, 4097)  # tokens; it drops whole messages, so it counts a little less than 4,096
_MOST_CHARACTERS_PER_TOKEN = 6  # English has about four
_PADDING = "one two three four "


class TruncationCheck:
    """Asks once more, with a few words added to the earliest message. If they add no tokens, that message was cut.

    Only a prompt whose count of tokens is suspect is checked, and only if no longer one was read whole.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._whole_bytes, self._whole_tokens = 0, 0
        self._lock = threading.Lock()

    def was_cut(self, request: Json, completion: Json, stop: threading.Event) -> bool:
        tokens = _prompt_tokens(completion)
        text = "".join(turn["content"] for turn in request["messages"]) + json.dumps(request.get("tools", ""))
        size = len(text.encode())
        is_ollama = completion.get("system_fingerprint") == "fp_ollama"  # a proxy in front of it may remove this
        are_too_few = _SHORT_PROMPT < tokens < len(text) / _MOST_CHARACTERS_PER_TOKEN
        if size < _SHORT_PROMPT or not tokens or not (is_ollama or are_too_few or tokens in _NEAR_OLLAMAS_CONTEXT):
            return False
        with self._lock:
            if size <= self._whole_bytes and tokens <= self._whole_tokens:
                return False
            try:
                padded_tokens = _prompt_tokens(self._endpoint.complete(_padded(request), stop))
            except RequestFailed as failure:
                if failure.is_temporary:
                    raise
                padded_tokens = 0  # a server that refuses a longer prompt does not cut in silence
            if 0 < padded_tokens <= tokens:
                return True
            self._whole_bytes, self._whole_tokens = max(size, self._whole_bytes), max(tokens, self._whole_tokens)
            return False


def _prompt_tokens(completion: Json) -> int:
    usage = read_usage(completion)
    return usage[0] if usage else 0


def _padded(request: Json) -> Json:
    """Ollama always keeps the system message, so the words go into the first message after it."""
    messages = list(request["messages"])
    first = int(len(messages) > 1 and messages[0]["role"] == "system")
    messages[first] = messages[first] | {"content": _PADDING + messages[first]["content"]}
    return request | {"messages": messages, "max_tokens": 1}
