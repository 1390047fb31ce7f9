"""The routes under `/api/v1`, and who may call them."""

import asyncio
import ipaddress
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.message import DecodeError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sprout_hf.errors import SproutError, first_line
from sprout_hf.server.service import PROTOBUF, Service, as_json, as_proto
from sprout_hf.server.sessions import MAX_BODY_BYTES, RequestError
from sprout_hf.storage import Json

_POLL_SECONDS = 20  # the SDK gives a poll 45
_MISTAKES = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, DecodeError)
_POSTED = (
    *("create_session", "session_heartbeat", "create_model", "load_weights", "get_info", "forward", "optim_step"),
    *("save_weights", "save_weights_for_sampler", "save_weights_external", "unload_model", "weights_info"),
    *("create_sampling_session", "asample"),
)
_CONSTANT = {
    "client/config": {"parallel_fwdbwd_chunks": False},
    "client/dynamic_config": {},
    "telemetry": {"status": "accepted"},
}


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
            raise RequestError("this server does not answer web pages", 403)
        if self.key is None and not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname):
            raise RequestError("this server answers only under a loopback address", 403)
        given = headers.get("x-api-key", "")
        if path != "/api/v1/healthz" and not (
            secrets.compare_digest(given.encode(), self.key.encode()) if self.key else given
        ):
            raise RequestError("set TINKER_API_KEY to the key that the server printed", 401)
        _require_size(int(headers.get("content-length", 0)))


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the request is over this server's limit of {MAX_BODY_BYTES >> 20} MB", 413)


def create_app(service: Service, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(service.sessions.end_the_silent())
        yield
        watcher.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, key=key)
    app.include_router(_routes(service), prefix="/api/v1")
    for kind in _MISTAKES:  # as a 500, the SDK would send it again for five minutes
        app.add_exception_handler(kind, _refuse)
    return app


def _routes(service: Service) -> APIRouter:
    """All are coroutines, so that only the event loop's thread touches the sessions."""
    router, store = APIRouter(), service.store

    def posted(answer: Callable[[Json], Json]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            return JSONResponse(answer(json.loads(await request.body() or "{}")))

        return route

    for name in _POSTED:
        router.post(f"/{name}")(posted(getattr(service, name)))
    for name, answer in _CONSTANT.items():
        router.post(f"/{name}")(posted(lambda request, answer=answer: answer))  # type: ignore[misc]

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Response:
        if request.headers.get("content-type", "").startswith(PROTOBUF):
            return JSONResponse(service.forward_backward_proto(await request.body()))
        return await posted(service.forward_backward)(request)

    @router.post("/retrieve_future")
    async def retrieve_future(request: Request) -> Response:
        request_id = (await request.json())["request_id"]
        try:
            session = service.sessions.of(request_id)
            if (outcome := session.outcome(request_id)) is None:
                raise RequestError(f"the result of {request_id} is no longer kept")
            if not (await asyncio.wait([outcome], timeout=_POLL_SECONDS))[0]:
                return JSONResponse({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
            session.mark_fetched(request_id)
            if outcome.cancelled():
                raise RequestError("the session has ended")
            result = outcome.result()
        except Exception as error:
            return JSONResponse(
                {"error": _cause(error), "category": "user" if isinstance(error, _MISTAKES) else "server"}
            )
        if PROTOBUF in request.headers.get("accept", "") and (content := as_proto(result)) is not None:
            return Response(content, media_type=PROTOBUF)
        return Response(json.dumps(as_json(result)), media_type="application/json")  # a loss may be infinite

    @router.post("/sessions/{session_id}/finish", status_code=204)
    async def finish(session_id: str) -> None:
        await service.sessions.end(session_id, "ended")

    @router.get("/healthz")
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Json:
        return service.capabilities()

    @router.get("/samplers/{sampler_id}")
    async def sampler(sampler_id: str) -> Json:
        return service.sampler_info(sampler_id)

    @router.get("/training_runs/{run_id}")
    async def training_run(run_id: str) -> Json:
        return store.training_run(run_id)

    @router.get("/training_runs/{run_id}/checkpoints")
    async def checkpoints(run_id: str) -> Json:
        return {"checkpoints": store.checkpoints(run_id)}

    @router.delete("/training_runs/{run_id}/checkpoints/{checkpoint_id:path}", status_code=204)
    async def delete_checkpoint(run_id: str, checkpoint_id: str) -> None:
        store.delete(f"tinker://{run_id}/{checkpoint_id}")

    @router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def unsupported(path: str) -> None:
        raise RequestError(f"this server does not support {path}", 404)

    return router


async def _refuse(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": _cause(error)}, getattr(error, "status", 400))


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the request lacks {error}"
    return str(error) if isinstance(error, SproutError) else f"{type(error).__name__}: {first_line(error)}"
