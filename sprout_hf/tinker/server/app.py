"""The FastAPI app: the routes under `/api/v1`, and the middleware that decides who may call them."""

import asyncio
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.message import DecodeError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sprout_hf.errors import SproutError, first_line
from sprout_hf.storage import Json
from sprout_hf.tinker.server.limits import MAX_BODY_BYTES, RequestError
from sprout_hf.tinker.server.network import is_loopback
from sprout_hf.tinker.server.service import Service
from sprout_hf.tinker.server.wire import PROTOBUF, as_json, as_proto

_POLL_SECONDS = 20  # the SDK times a poll out after 45 seconds
_USER_ERRORS = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, DecodeError)
# The `Service` method of the same name handles each of these POST routes.
_SERVICE_ROUTES = (
    *("create_session", "session_heartbeat", "create_model", "load_weights", "get_info", "forward", "optim_step"),
    *("save_weights", "save_weights_for_sampler", "save_weights_external", "unload_model", "weights_info"),
    *("create_sampling_session", "asample"),
)
_CONSTANT_ROUTES = {
    "client/config": {"parallel_fwdbwd_chunks": False},
    "client/dynamic_config": {},
    "telemetry": {"status": "accepted"},
}


class Guard:
    """Middleware that checks each request's origin, API key and size.

    Without a `key`, it accepts any key that is not empty, but only under a loopback host name.
    """

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _require_size(received)
            return message

        if scope["type"] == "http":
            try:
                self._admit(Headers(scope=scope), scope["path"])
            except ValueError as error:
                await JSONResponse({"detail": str(error)}, getattr(error, "status", 400))(scope, receive, send)
                return
        await self.app(scope, receive_within_limit, send)

    def _admit(self, headers: Headers, path: str) -> None:
        # A web page can reach loopback directly, which the browser marks with these headers, or by DNS rebinding.
        if "origin" in headers or "sec-fetch-site" in headers:
            raise RequestError("this server does not answer web pages", 403)
        if self.key is None and not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname):
            raise RequestError("this server answers only under a loopback address", 403)
        key = headers.get("x-api-key", "")
        is_authorized = secrets.compare_digest(key.encode(), self.key.encode()) if self.key else bool(key)
        if path != "/api/v1/healthz" and not is_authorized:
            raise RequestError("set TINKER_API_KEY to the key that the server printed", 401)
        _require_size(int(headers.get("content-length", 0)))


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the request is over this server's limit of {MAX_BODY_BYTES >> 20} MB", 413)


def create_app(service: Service, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(service.sessions.end_idle_sessions())
        yield
        watcher.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, key=key)
    app.include_router(_routes(service), prefix="/api/v1")
    for kind in _USER_ERRORS:  # after a 500, the SDK would retry the request for five minutes
        app.add_exception_handler(kind, _error_response)
    return app


def _routes(service: Service) -> APIRouter:
    """Build the routes. All are coroutines, so that only the event loop's thread touches the sessions."""
    router, store = APIRouter(), service.store

    def json_route(handler: Callable[[Json], Json]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            return JSONResponse(handler(json.loads(await request.body() or "{}")))

        return route

    for name in _SERVICE_ROUTES:
        router.post(f"/{name}")(json_route(getattr(service, name)))
    for name, answer in _CONSTANT_ROUTES.items():
        router.post(f"/{name}")(json_route(lambda request, answer=answer: answer))  # type: ignore[misc]

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Response:
        if request.headers.get("content-type", "").startswith(PROTOBUF):
            return JSONResponse(service.forward_backward_proto(await request.body()))
        return await json_route(service.forward_backward)(request)

    @router.post("/retrieve_future")
    async def retrieve_future(request: Request) -> Response:
        request_id = (await request.json())["request_id"]
        try:
            session = service.sessions.of(request_id)
            outcome = session.outcome(request_id)
            if outcome is None:
                raise RequestError(f"the result of {request_id} is no longer kept")
            done, _ = await asyncio.wait([outcome], timeout=_POLL_SECONDS)
            if not done:
                return JSONResponse({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
            session.mark_fetched(request_id)
            if outcome.cancelled():
                raise RequestError("the session has ended")
            result = outcome.result()
        except Exception as error:
            category = "user" if isinstance(error, _USER_ERRORS) else "server"
            return JSONResponse({"error": _error_message(error), "category": category})
        content = as_proto(result) if PROTOBUF in request.headers.get("accept", "") else None
        if content is not None:
            return Response(content, media_type=PROTOBUF)
        # JSONResponse would reject an infinite loss.
        return Response(json.dumps(as_json(result)), media_type="application/json")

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
    async def unsupported_reason(path: str) -> None:
        raise RequestError(f"this server does not support {path}", 404)

    return router


async def _error_response(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": _error_message(error)}, getattr(error, "status", 400))


def _error_message(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the request lacks {error}"
    return str(error) if isinstance(error, SproutError) else f"{type(error).__name__}: {first_line(error)}"


def serve(service: Service, key: str | None, listener: socket.socket) -> None:
    """Answer the requests that come to `listener`, until the process is interrupted."""
    app = create_app(service, key)
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=120, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
