"""Progress bars. Only the commands show them: an application that embeds the package gets logging alone."""

import sys
import time
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

SHOW_PROGRESS = ContextVar("SHOW_PROGRESS", default=False)

_SECONDS_BETWEEN_LINES = 20


class _Lines(tqdm):
    """For a log file: a whole line now and then, and none for short work."""

    monitor_interval = 0  # no thread of its own

    def __init__(self, **options: Any) -> None:
        self._last_line = time.monotonic()
        super().__init__(**options, ncols=0)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(self, file=self.fp, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass


def progress_bar(description: str | None, total: float | None, unit: str, **options: Any) -> tqdm:
    """Without a description, a bar that shows nothing."""
    hidden = description is None or not SHOW_PROGRESS.get()
    # On stdout, because `accelerate launch` pipes stderr even in a terminal.
    options |= {"desc": description, "total": total, "unit": unit, "file": sys.stdout, "disable": hidden}
    return tqdm(**options, leave=False, dynamic_ncols=True) if sys.stdout.isatty() else _Lines(**options, leave=False)
