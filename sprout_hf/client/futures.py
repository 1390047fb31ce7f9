"""Futures that can be awaited, and the queue that runs a client's calls in order."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, Self, TypeVar

Result = TypeVar("Result")
Call = ParamSpec("Call")


class APIFuture(Future[Result]):
    seen = False  # whether its outcome has reached the caller

    def future(self) -> Future[Result]:
        return self

    def result(self, timeout: float | None = None) -> Result:
        try:
            return super().result(timeout)
        finally:
            self.seen = self.done()

    def __await__(self) -> Generator[object, None, Result]:
        return self.result_async().__await__()

    async def result_async(self, timeout: float | None = None) -> Result:
        # Shielded: giving up on the wait must not take a call out of the order.
        try:
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self)), timeout)
        finally:
            self.seen = self.done()


class Created:
    """Tinker's `create_*` calls give a future that also acts as the client. So does a client that is its own result."""

    def result(self, timeout: float | None = None) -> Self:
        return self

    async def result_async(self, timeout: float | None = None) -> Self:
        return self

    def __await__(self) -> Generator[object, None, Self]:
        return self.result_async().__await__()

    def future(self) -> Future[Self]:
        return finished(self)


def finished(result: Result) -> APIFuture[Result]:
    future: APIFuture[Result] = APIFuture()
    future.set_result(result)
    return future


class CallQueue:
    """One worker thread, which ends when its client is collected."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "sprout-client")

    def submit(self, call: Callable[[], Result]) -> APIFuture[Result]:
        future: APIFuture[Result] = APIFuture()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)

        self._worker.submit(run)
        return future


_ON_MPS = CallQueue()  # its thread starts with its first call


def queue_for(device_type: str) -> CallQueue:
    """MPS aborts the process when two threads use it at once."""
    return _ON_MPS if device_type == "mps" else CallQueue()


def returns_future(method: Callable[Call, Result]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Tinker's `*_async` twin of a training call: it queues the call, and gives its future."""

    @wraps(method)
    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return method(*args, **kwargs)

    return twin


def returns_result(method: Callable[Call, APIFuture[Result]]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Tinker's `*_async` twin of a sampling call: it gives the result itself."""

    @wraps(method)
    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await method(*args, **kwargs)

    return twin


def in_thread(method: Callable[Call, Result]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Tinker's `*_async` twin of a call that blocks."""

    @wraps(method)
    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await asyncio.to_thread(method, *args, **kwargs)

    return twin
