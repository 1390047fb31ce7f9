"""The server's sessions, each with its training clients, samplers and results."""

import asyncio
import logging
import time
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from sprout_hf.errors import SproutError, first_line
from sprout_hf.tinker.client.sampling import SamplingClient
from sprout_hf.tinker.client.training import TrainingClient
from sprout_hf.tinker.server.limits import MAX_PENDING, MAX_SAMPLERS, MAX_SESSIONS, RequestError, require_within
from sprout_hf.tinker.server.store import HostedModel

logger = logging.getLogger(__name__)

MISSING_CALL_TIMEOUT = 30.0  # seconds that later calls wait for a missing one
_KEPT_RESULTS = 256  # fetched results that are kept, in case the response was lost and the SDK retries

Call = Callable[[TrainingClient], Awaitable[object]]


class OrderedCalls:
    """Runs a training client's calls in `seq_id` order, whatever the order in which they arrive."""

    def __init__(self, client: Awaitable[TrainingClient]) -> None:
        self._next = 1
        self._waiting: dict[int, tuple[Call, asyncio.Future]] = {}
        self._arrived, self._closing = asyncio.Event(), False
        self.worker = asyncio.create_task(self._work(client))

    def add(self, seq_id: int | None, call: Call) -> asyncio.Future:
        """Queue `call` and return its future. Without a `seq_id`, it runs after all calls that have arrived."""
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
        """End the worker once it has run the calls that are ready, since one of them may be a final save."""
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
        self._fail_waiting()

    async def _wait(self) -> None:
        self._arrived.clear()
        try:
            await asyncio.wait_for(self._arrived.wait(), MISSING_CALL_TIMEOUT if self._waiting else None)
        except TimeoutError:
            self._fail_waiting()

    def _fail_waiting(self) -> None:
        """Give up the calls behind a missing one, since running them could take a step without its gradient."""
        for _, outcome in self._waiting.values():
            outcome.set_exception(SproutError(f"request {self._next} never arrived, so this later one was not run"))
        self._next = max(self._waiting, default=self._next - 1) + 1
        self._waiting.clear()


@dataclass
class Training:
    """A session's training client, which may still be loading, and its queue of calls."""

    model: HostedModel
    client: asyncio.Future[TrainingClient]
    calls: OrderedCalls
    failure: str | None = None  # the error of a backward pass that failed since the last step

    @property
    def failed(self) -> bool:
        return self.client.done() and self.client.exception() is not None


@dataclass
class Sampler:
    """A session's sampling client, which `load` opens on first use and again after an eviction."""

    model: HostedModel
    path: str | None = None
    load: Callable[[], SamplingClient] | None = None  # None for a snapshot that exists only in memory
    client: SamplingClient | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Session:
    """The training clients, samplers and results of one SDK session."""

    def __init__(self) -> None:
        self.id, self.last_heard = uuid.uuid4().hex, time.monotonic()
        self.trainings: dict[str, Training] = {}
        self.samplers: OrderedDict[str, Sampler] = OrderedDict()  # the least recently used first
        self._pending: dict[str, asyncio.Future] = {}
        self._fetched: OrderedDict[str, asyncio.Future] = OrderedDict()

    def submit(self, request_id: str, start: Callable[[], Awaitable[object]]) -> str:
        """Start a request and keep its future under `request_id`. A retry gets the first attempt's result."""
        if self.outcome(request_id) is None:
            if len(self._pending) >= MAX_PENDING:
                raise RequestError(f"{MAX_PENDING:,} results of this session have not been fetched", 429)
            self._pending[request_id] = outcome = asyncio.ensure_future(start())
            outcome.add_done_callback(partial(_log_failure, request_id))
        return request_id

    def outcome(self, request_id: str) -> asyncio.Future | None:
        return self._pending.get(request_id) or self._fetched.get(request_id)

    def mark_fetched(self, request_id: str) -> None:
        outcome = self._pending.pop(request_id, None)
        if outcome:
            self._fetched[request_id] = outcome
        if len(self._fetched) > _KEPT_RESULTS:
            self._fetched.popitem(last=False)

    def use_sampler(self, sampler_id: str, sampler: Sampler) -> None:
        """Mark a sampler as just used, and evict the idle ones that exceed `MAX_SAMPLERS`, least recently used first.

        No SDK says when it is done with a sampler, and a training loop makes a new one at each step.
        """
        self.samplers[sampler_id] = sampler
        self.samplers.move_to_end(sampler_id)
        loaded = [other for other in self.samplers.values() if other.client]
        for stale in loaded[:-MAX_SAMPLERS]:
            if not stale.lock.locked():
                stale.client = None

    async def close(self) -> None:
        for training in self.trainings.values():
            training.calls.close()
        for request_id, outcome in self._pending.items():
            if ":sample:" in request_id:
                outcome.cancel()
        await asyncio.gather(*(training.calls.worker for training in self.trainings.values()))
        for held in (self.trainings, self.samplers, self._pending, self._fetched):
            held.clear()


class Sessions:
    """The open sessions. One that sends nothing for `timeout` seconds is ended."""

    def __init__(self, timeout: float, release_memory: Callable[[], None]) -> None:
        self._timeout, self._give_memory_back = timeout, release_memory
        self._open: dict[str, Session] = {}

    def create(self) -> Session:
        require_within(len(self._open) + 1, MAX_SESSIONS, "sessions")
        session = Session()
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """Return the session whose id starts `name`, as in a client's or a request's id, and mark it as active."""
        session = self._open.get(name.partition(":")[0])
        if session is None:
            raise RequestError(
                "the session has ended, fell silent, or began before a restart; saved states remain", status
            )
        session.last_heard = time.monotonic()
        return session

    def training(self, model_id: str) -> Training:
        training = self.of(model_id).trainings.get(model_id)
        if training is None:
            raise RequestError(f"there is no training client {model_id}", 404)
        return training

    def sampler(self, sampler_id: str) -> Sampler:
        sampler = self.of(sampler_id).samplers.get(sampler_id)
        if sampler is None:
            raise RequestError(f"there is no sampler {sampler_id}", 404)
        return sampler

    def count_trainings(self) -> int:
        return sum(not training.failed for session in self._open.values() for training in session.trainings.values())

    async def unload(self, model_id: str) -> None:
        calls = self.training(model_id).calls
        calls.close()
        del self.of(model_id).trainings[model_id]
        await calls.worker
        self._give_memory_back()

    async def end(self, session_id: str, why: str) -> None:
        session = self._open.pop(session_id, None)
        if session:
            await session.close()
            await asyncio.sleep(0)  # lets the cancelled tasks release what they hold
            self._give_memory_back()
            logger.info("Session %s %s.", session_id[:8], why)

    async def end_idle_sessions(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 2, 10))
            for session_id in list(self._open):
                session = self._open.get(session_id)  # it may have ended during an earlier await
                if session and time.monotonic() - session.last_heard > self._timeout:
                    await self.end(session_id, "fell silent, and was ended")


def _log_failure(request_id: str, outcome: asyncio.Future) -> None:
    """Log a failed request, since a training loop seldom reads every result."""
    error = None if outcome.cancelled() else outcome.exception()
    if error:
        logger.warning("Session %s: %s", request_id[:8], first_line(error))
