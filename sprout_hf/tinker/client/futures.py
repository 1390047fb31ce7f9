"""Futures that can be awaited, and the queue that runs a client's calls in order."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, Self, TypeVar

Result = TypeVar("Result")
Call = ParamSpec("Call")


class APIFuture(Future[Result]):
    """The result of a queued call. Get it with `result(timeout)` or `await`."""

    seen = False  # whether the caller has read its result or its error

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
        # The shield keeps a timeout or a cancelled wait from cancelling the queued call.
        try:
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self)), timeout)
        finally:
            self.seen = self.done()


class Created:
    """A mixin that lets a client act as its own future, as the results of Tinker's `create_*` calls do."""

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
    """Runs calls in order on one worker thread, which ends when the queue is garbage-collected."""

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


_MPS_QUEUE = CallQueue()  # it starts no thread until its first call


def queue_for(device_type: str) -> CallQueue:
    """Return a new queue, or on MPS a shared one: MPS aborts the process when two threads use it at once."""
    return _MPS_QUEUE if device_type == "mps" else CallQueue()


def returns_future(method: Callable[Call, Result]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Make an `*_async` variant that returns what `method` does, which for a training call is its future."""

    @wraps(method)
    async def wrapper(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return method(*args, **kwargs)

    return wrapper


def returns_result(method: Callable[Call, APIFuture[Result]]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Make an `*_async` variant that awaits the future of `method`, as Tinker's sampling calls do."""

    @wraps(method)
    async def wrapper(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await method(*args, **kwargs)

    return wrapper


def in_thread(method: Callable[Call, Result]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Make an `*_async` variant that runs a blocking `method` in a worker thread."""

    @wraps(method)
    async def wrapper(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await asyncio.to_thread(method, *args, **kwargs)

    return wrapper
