"""Who may call the server, and with how much. It runs before a request is read."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sprout_hf.server import limits
from sprout_hf.server.limits import Refusal


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """Without a `key`, it serves this machine alone, and takes any."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            _require_size(received := received + len(message.get("body", b"")))
            return message

        if scope["type"] == "http":
            try:
                self._admit(Headers(scope=scope), scope["path"])
            except ValueError as error:
                await JSONResponse({"detail": str(error)}, getattr(error, "status", 400))(scope, receive, send)
                return
        await self.app(scope, receive_within_limit, send)

    def _admit(self, headers: Headers, path: str) -> None:
        # A page can reach loopback directly, which a browser marks, or under a name of its own that resolves to it.
        if "origin" in headers or "sec-fetch-site" in headers:
            raise Refusal("this server does not answer web pages", 403)
        if self.key is None and not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname):
            raise Refusal("this server answers only under a loopback address", 403)
        given = headers.get("x-api-key", "")
        if path != "/api/v1/healthz" and not (
            secrets.compare_digest(given.encode(), self.key.encode()) if self.key else given
        ):
            raise Refusal("set TINKER_API_KEY to the key that the server printed", 401)
        _require_size(int(headers.get("content-length", 0)))


def _require_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(f"the request is over this server's limit of {limits.BODY_BYTES >> 20} MB", 413)
