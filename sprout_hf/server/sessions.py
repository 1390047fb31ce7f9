"""A session: its training clients, its samplers, and the results that it has yet to fetch."""

import asyncio
import logging
import time
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from sprout_hf.client import SamplingClient, TrainingClient
from sprout_hf.errors import first_line
from sprout_hf.server import limits
from sprout_hf.server.limits import Refusal
from sprout_hf.server.store import ServedModel
from sprout_hf.server.turns import Turns

logger = logging.getLogger(__name__)

_KEPT_RESULTS = 256  # after they were fetched, for a retry whose answer was lost


@dataclass
class Training:
    model: ServedModel
    client: asyncio.Future[TrainingClient]
    turns: Turns
    failure: str | None = None  # of a backward pass since the last step

    @property
    def failed(self) -> bool:
        return self.client.done() and self.client.exception() is not None


@dataclass
class Sampler:
    model: ServedModel
    path: str | None = None
    load: Callable[[], SamplingClient] | None = None  # a snapshot that was never saved has none
    client: SamplingClient | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Session:
    def __init__(self) -> None:
        self.id, self.last_heard = uuid.uuid4().hex, time.monotonic()
        self.trainings: dict[str, Training] = {}
        self.samplers: OrderedDict[str, Sampler] = OrderedDict()  # the least recently used first
        self._pending: dict[str, asyncio.Future] = {}
        self._fetched: OrderedDict[str, asyncio.Future] = OrderedDict()

    def promise(self, request_id: str, start: Callable[[], Awaitable[object]]) -> str:
        """A request that comes again gets the first one's result."""
        if self.outcome(request_id) is None:
            if len(self._pending) >= limits.PENDING:
                raise Refusal(f"{limits.PENDING:,} results of this session have not been fetched", 429)
            self._pending[request_id] = outcome = asyncio.ensure_future(start())
            outcome.add_done_callback(partial(_report, request_id))
        return request_id

    def outcome(self, request_id: str) -> asyncio.Future | None:
        return self._pending.get(request_id) or self._fetched.get(request_id)

    def mark_fetched(self, request_id: str) -> None:
        if outcome := self._pending.pop(request_id, None):
            self._fetched[request_id] = outcome
        if len(self._fetched) > _KEPT_RESULTS:
            self._fetched.popitem(last=False)

    def hold(self, sampler_id: str, sampler: Sampler) -> None:
        """No SDK says when it is done with a sampler, and a loop makes one at each step."""
        self.samplers[sampler_id] = sampler
        self.samplers.move_to_end(sampler_id)
        loaded = [own for own in self.samplers.values() if own.client]
        for own in loaded[: -limits.SAMPLERS]:
            own.client = own.client if own.lock.locked() else None

    async def close(self) -> None:
        for training in self.trainings.values():
            training.turns.close()
        for request_id, outcome in self._pending.items():
            if ":sample:" in request_id:
                outcome.cancel()
        await asyncio.gather(*(training.turns.worker for training in self.trainings.values()))
        for held in (self.trainings, self.samplers, self._pending, self._fetched):
            held.clear()


class Sessions:
    def __init__(self, timeout: float, give_memory_back: Callable[[], None]) -> None:
        self._timeout, self._give_memory_back = timeout, give_memory_back
        self._open: dict[str, Session] = {}

    def create(self) -> Session:
        limits.require_within(len(self._open) + 1, limits.SESSIONS, "sessions")
        session = Session()
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """The name of a training client, a sampler or a request starts with its session's."""
        if (session := self._open.get(name.partition(":")[0])) is None:
            raise Refusal("the session has ended, fell silent, or began before a restart; saved states remain", status)
        session.last_heard = time.monotonic()
        return session

    def training(self, model_id: str) -> Training:
        if (training := self.of(model_id).trainings.get(model_id)) is None:
            raise Refusal(f"there is no training client {model_id}", 404)
        return training

    def sampler(self, sampler_id: str) -> Sampler:
        if (sampler := self.of(sampler_id).samplers.get(sampler_id)) is None:
            raise Refusal(f"there is no sampler {sampler_id}", 404)
        return sampler

    def count_trainings(self) -> int:
        return sum(not own.failed for session in self._open.values() for own in session.trainings.values())

    async def unload(self, model_id: str) -> None:
        (turns := self.training(model_id).turns).close()
        del self.of(model_id).trainings[model_id]
        await turns.worker
        self._give_memory_back()

    async def end(self, session_id: str, why: str) -> None:
        if session := self._open.pop(session_id, None):
            await session.close()
            await asyncio.sleep(0)  # for the tasks that were cancelled to let go
            self._give_memory_back()
            logger.info("Session %s %s.", session_id[:8], why)

    async def end_the_silent(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 2, 10))
            for own in list(self._open):
                if own in self._open and time.monotonic() - self._open[own].last_heard > self._timeout:
                    await self.end(own, "fell silent, and was ended")


def _report(request_id: str, outcome: asyncio.Future) -> None:
    """A loop seldom looks at every result."""
    if not outcome.cancelled() and (error := outcome.exception()):
        logger.warning("Session %s: %s", request_id[:8], first_line(error))
