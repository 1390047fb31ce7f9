"""How text is shown: progress bars, tables, and Markdown in which a user's text stays text."""

import re
import sys
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

# Control characters, what reorders a line, and halves of characters. Joiners and no-break spaces are text.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

SHOW_PROGRESS = ContextVar("SHOW_PROGRESS", default=False)

_SECONDS_BETWEEN_LINES = 20


def printable(text: str) -> str:
    """`text` with a code in place of whatever could steer a terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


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


def code(value: object) -> str:
    """An inline code span that nothing in `value` can close, and that can stand in a table."""
    text = printable(" ".join(str(value).split())).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return printable("\n".join("  ".join(line) for line in lines))
