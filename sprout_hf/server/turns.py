"""A training client's calls, run in the order of their `seq_id`, however they arrive."""

import asyncio
from collections.abc import Awaitable, Callable

from sprout_hf.client import TrainingClient
from sprout_hf.errors import SproutError

Call = Callable[[TrainingClient], Awaitable[object]]

PATIENCE = 30.0  # seconds that later calls wait for one that is missing


class Turns:
    def __init__(self, client: Awaitable[TrainingClient]) -> None:
        self._next, self._waiting = 1, dict[int, tuple[Call, asyncio.Future]]()
        self._arrived, self._closing = asyncio.Event(), False
        self.worker = asyncio.create_task(self._work(client))

    def add(self, seq_id: int | None, call: Call) -> asyncio.Future:
        """Without a `seq_id`, a call comes after all that have arrived."""
        if seq_id == 0 and self._next == 1:  # an SDK that counts from 0
            self._next = 0
        seq_id = max([self._next - 1, *self._waiting]) + 1 if seq_id is None else seq_id
        outcome = asyncio.get_running_loop().create_future()
        if seq_id < self._next or seq_id in self._waiting:
            outcome.set_exception(SproutError(f"the turn of request {seq_id} has passed, so it is not run again"))
        else:
            self._waiting[seq_id] = call, outcome
            self._arrived.set()
        return outcome

    def close(self) -> None:
        """Calls that can run still do, since one of them may be a last save."""
        self._closing = True
        self._arrived.set()

    async def _work(self, client: Awaitable[TrainingClient]) -> None:
        while self._next in self._waiting or not self._closing:
            if self._next not in self._waiting:
                await self._wait()
                continue
            call, outcome = self._waiting.pop(self._next)
            self._next += 1
            try:
                outcome.set_result(await call(await client))
            except Exception as error:
                outcome.set_exception(error)

    async def _wait(self) -> None:
        self._arrived.clear()
        try:
            await asyncio.wait_for(self._arrived.wait(), PATIENCE if self._waiting else None)
        except TimeoutError:  # running them could take a step without its gradient
            for _, outcome in self._waiting.values():
                outcome.set_exception(SproutError(f"request {self._next} never arrived, so this later one was not run"))
            self._next = max(self._waiting) + 1
            self._waiting.clear()
