"""Send requests to a server with OpenAI's API: with the user's key, with retries, and without what it refuses."""

import json
import logging
import os
import random
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from urllib.parse import parse_qsl, urlsplit

from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.storage import Json
from sprout_hf.tasks.inference.replies import error_message
from sprout_hf.tasks.inference.response_format import with_schema_in_prompt

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "SPROUT_API_KEY"  # not OPENAI_API_KEY, which must not go to whichever server is named
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 120  # seconds before a retry
_LONGEST_CAUSE = 300  # characters
_WRONG_REQUEST = (400, 403, 422)  # the statuses with which a server refuses a parameter
_WRONG_ACCOUNT_OR_ADDRESS = (401, 402, 404, 405, 407)  # these would come for every row
_TEMPORARY = (408, 409, 429)  # as is every status from 500 on
# A request can do without these parameters. Each has a pattern for the errors that are about it. The schema is first,
# since an error about it may quote any word, and `top_p` goes before `temperature`, since Claude takes only one.
_OPTIONAL = {
    "response_format": "response.?format|schema|grammar|structured.output|json.mode",
    "logprobs": "logprobs",
    "seed": "seed",
    "top_k": "top_?k",
    "top_p": "top_?p",
    "temperature": "temperature",
    "repetition_penalty": "repetition_penalty",
    "repeat_penalty": "repeat_penalty",
    "chat_template_kwargs": "chat_template_kwargs",
    "max_tokens": "max_tokens",
}


class RequestFailed(Exception):
    """One request got no reply, although others may. Without a `status`, the server did not say what was wrong."""

    def __init__(self, cause: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait

    @property
    def is_temporary(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _TEMPORARY


class _Unreachable(RequestFailed):
    """No connection could be made, which is never the fault of a row."""


class Endpoint:
    """The chat completions at `base_url`. Threads may share it."""

    def __init__(self, base_url: str, retries: int) -> None:
        if not find_spec("openai"):
            raise SproutError("--base_url needs the openai package: pip install openai")
        import openai

        with as_sprout_error("cannot read --base_url"):
            address = urlsplit(base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise SproutError("--base_url must start with http:// or https://, as in http://127.0.0.1:8080/v1")
        self.host = address.netloc.rpartition("@")[2]  # without any password
        self._retries = retries
        self._refused: list[str] = []
        self._lock = threading.Lock()
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        is_azure = "api-version" in query

        # The client also adds headers from OPENAI_* variables. They are meant for OpenAI, and may hold secrets.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        omitted = ["Authorization", "OpenAI-Organization", "OpenAI-Project", *custom]
        own = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._key and is_azure:
            own["api-key"] = self._key
        self._headers: dict[str, str | openai.Omit] = {**dict.fromkeys(omitted, openai.omit), **own}
        path = address.path.rstrip("/").removesuffix("/chat/completions")  # Azure's portal shows the whole URL
        self._client = openai.OpenAI(
            base_url=address._replace(path=path, query="", fragment="").geturl(),
            default_query=query,
            api_key="unused",
            max_retries=0,  # its retries cannot be stopped, and it takes any reply with status 200 for a success
            # On a redirect to another host, the client removes `Authorization`, but it would pass on `api-key`.
            http_client=openai.DefaultHttpxClient(follow_redirects=not is_azure),
        )

    def complete(self, request: Json, stop: threading.Event) -> Json:
        """Return the chat completion for `request`. Once `stop` is set, nothing is tried again.

        Raises `RequestFailed` if the fault may be this request's, and `SproutError` if it would hit every one.
        """
        refused = list(self._refused)
        while True:
            body = _without(request, refused)
            try:
                completion = self._post_with_retries(body, stop)
            except RequestFailed as failure:
                named = [name for name in _OPTIONAL if name in body and re.search(_OPTIONAL[name], str(failure), re.I)]
                if not named or failure.status not in _WRONG_REQUEST:
                    raise
                refused.append(named[0])
            else:
                # An error may only have quoted the prompt, so a parameter is given up once that has helped.
                self._give_up(refused)
                return completion

    def printable(self, cause: object) -> str:
        """Return a server's words as one short line. Servers echo keys, so the key is hidden."""
        text = " ".join(str(cause).encode(errors="replace").decode().split())
        if self._key:
            text = text.replace(self._key, "***")
        return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."

    def _give_up(self, names: list[str]) -> None:
        with self._lock:
            for name in names:
                if name in self._refused:
                    continue
                self._refused.append(name)
                if name == "response_format":
                    instead = "the schema goes into the system message, and each answer is checked here"
                    logger.warning("Note: %s refuses this response_format, so %s.", self.host, instead)
                elif name != "max_tokens":
                    logger.warning("Note: %s refuses the parameter %s, so it is asked without.", self.host, name)

    def _post_with_retries(self, body: Json, stop: threading.Event) -> Json:
        retries = 0
        while True:
            try:
                return self._post(body)
            except RequestFailed as failure:
                cause, wait = self.printable(failure), failure.wait
                is_last = retries == self._retries
                if failure.status in _WRONG_ACCOUNT_OR_ADDRESS or (is_last and isinstance(failure, _Unreachable)):
                    raise SproutError(f"{self.host} gave no answer: {cause}") from None
                if is_last or not failure.is_temporary or stop.is_set():
                    raise
                if wait is None:
                    wait = _FIRST_WAIT * 2**retries * random.uniform(0.75, 1)  # so that requests do not retry together
                if wait > _LONGEST_WAIT:
                    raise SproutError(f"{self.host} asks for a pause of {wait:,.0f} seconds: {cause}") from None
                retries += 1
                logger.warning("Note: retry %d of %d in %.1f s, after: %s", retries, self._retries, wait, cause)
                if stop.wait(wait):
                    raise

    def _post(self, body: Json) -> Json:
        import openai

        create = self._client.chat.completions.with_raw_response.create
        try:
            raw = create(model=body["model"], messages=body["messages"], extra_body=body, extra_headers=self._headers)
            response = raw.http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            # The class is compared by its name, since versions of the client differ in their HTTP library.
            is_unreachable = type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError")
            cause = f"{error.message} {error.__cause__ or ''}"
            raise (_Unreachable if is_unreachable else RequestFailed)(cause) from None
        except Exception as error:
            raise SproutError(f"cannot send a request to {self.host}: {self.printable(first_line(error))}") from None

        content, wait = _as_json(response.text), _retry_after(response.headers)
        if not response.is_success:
            cause = _page_title(response.text) if content is None else error_message(content)
            raise RequestFailed(f"status {response.status_code}: {cause}", response.status_code, wait)
        if content is None:
            cause = f"the reply is not JSON, so check --base_url and any proxy: {_page_title(response.text)}"
            raise RequestFailed(cause, None, wait)
        if not isinstance(content, dict) or content.get("error") or not isinstance(content.get("choices"), list):
            raise RequestFailed(error_message(content), _status_in(content), wait)
        return content


def _without(request: Json, refused: list[str]) -> Json:
    if "response_format" in refused and "response_format" in request:
        request = with_schema_in_prompt(request)
    if "max_tokens" in refused:  # OpenAI's newer models have another name for it
        request = request | {"max_completion_tokens": request["max_tokens"]}
    return {name: value for name, value in request.items() if name not in refused}


def _as_json(text: str) -> object:
    """Parse a reply, or return None. A log-probability may be `-Infinity`, which strict JSON does not have."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _status_in(content: object) -> int | None:
    """Return the status inside an error. A proxy that has already sent status 200 can put it nowhere else."""
    match content:
        case {"error": {"code": int(status)}} if 400 <= status < 600:
            return status
    return None


def _page_title(text: str) -> str:
    title = re.search(r"<title[^>]*>([^<]+)", text, re.IGNORECASE)
    return title[1] if title else text or "it is empty"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the server asks to wait, if it does."""
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
