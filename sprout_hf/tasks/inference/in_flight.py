"""Run several requests at a time, so that a stop loses no answer that is paid for, and Ctrl-C never waits for long."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

from sprout_hf.errors import SproutError
from sprout_hf.tasks.inference.endpoint import RequestFailed
from sprout_hf.tasks.inference.prompts import Answer
from sprout_hf.utils.display import counted

logger = logging.getLogger(__name__)

Request = Callable[[threading.Event], Answer]  # it makes no retry once the event is set
Receiver = Callable[[int, Answer | RequestFailed], None]

_QUIET_SECONDS = 60  # after so long without an answer, the user is told
_GRACE_SECONDS = 2  # after Ctrl-C, the answers that are on their way get this long to arrive


def run_requests(requests: Mapping[int, Request], at_once: int, receive: Receiver) -> None:
    """Call `receive` in this thread with the outcome of each numbered request, as it arrives."""
    in_flight = _InFlight()
    try:
        try:
            for number, request in requests.items():
                if in_flight.count == at_once:
                    _hand_over(*in_flight.wait(), receive)
                in_flight.start(number, request)
            while in_flight.count:
                _hand_over(*in_flight.wait(), receive)
        except Exception:
            in_flight.finish(receive)
            raise
    except KeyboardInterrupt:
        in_flight.finish(receive, deadline=time.monotonic() + _GRACE_SECONDS)
        raise


def _hand_over(number: int, outcome: Answer | Exception, receive: Receiver) -> None:
    if not isinstance(outcome, Answer | RequestFailed):
        raise outcome
    receive(number, outcome)


class _InFlight:
    """Each request has a daemon thread. Python would wait for the threads of a pool, even after Ctrl-C."""

    def __init__(self) -> None:
        self.count = 0
        self._outcomes = SimpleQueue[tuple[int, Answer | Exception]]()
        self._stop = threading.Event()

    def start(self, number: int, request: Request) -> None:
        def run() -> None:
            try:
                self._outcomes.put((number, request(self._stop)))
            except Exception as error:
                self._outcomes.put((number, error))

        threading.Thread(target=run, daemon=True).start()
        self.count += 1

    def wait(self, deadline: float = float("inf")) -> tuple[int, Answer | Exception]:
        """Return the next outcome, or raise `Empty` at the `deadline`."""
        seconds = 0
        while time.monotonic() < deadline:
            with suppress(Empty):
                outcome = self._outcomes.get(timeout=1)  # on Windows, Ctrl-C does not interrupt a longer wait
                self.count -= 1
                return outcome
            seconds += 1
            if seconds % _QUIET_SECONDS == 0:
                logger.warning("Note: still waiting for %s after %d s.", counted(self.count, "request"), seconds)
        raise Empty

    def finish(self, receive: Receiver, deadline: float = float("inf")) -> None:
        """End the retries, and hand over the answers that still arrive."""
        self._stop.set()
        with suppress(Empty):
            while self.count:
                number, outcome = self.wait(deadline)
                if isinstance(outcome, Answer):
                    with suppress(SproutError):  # the first error is the one to report
                        receive(number, outcome)
