"""Futures that can be awaited, and the queue that runs a client's calls in order."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

Result = TypeVar("Result")
Call = ParamSpec("Call")


class APIFuture(Future[Result]):
    def __await__(self) -> Generator[object, None, Result]:
        return self.result_async().__await__()

    async def result_async(self, timeout: float | None = None) -> Result:
        # Shielded: giving up on the wait must not take a call out of the order.
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self)), timeout)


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

    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return method(*args, **kwargs)

    return twin


def returns_result(method: Callable[Call, APIFuture[Result]]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Tinker's `*_async` twin of a sampling call: it gives the result itself."""

    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await method(*args, **kwargs)

    return twin


def in_thread(method: Callable[Call, Result]) -> Callable[Call, Coroutine[None, None, Result]]:
    """Tinker's `*_async` twin of a call that blocks."""

    async def twin(*args: Call.args, **kwargs: Call.kwargs) -> Result:
        return await asyncio.to_thread(method, *args, **kwargs)

    return twin
