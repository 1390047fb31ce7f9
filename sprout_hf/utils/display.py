"""How text is shown: progress bars, tables, and Markdown in which a user's text stays text."""

import logging
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

# Control characters, bidirectional overrides and lone surrogates. Joiners and no-break spaces count as text.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

SHOW_PROGRESS = ContextVar("SHOW_PROGRESS", default=False)

_SECONDS_BETWEEN_LINES = 20


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (abs(count) != 1)}"


def listed(names: Sequence[str], most: int = 12) -> str:
    """Join the first `most` names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str) -> str:
    """Escape the characters that could steer a terminal."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)


class MessageHandler(logging.Handler):
    """Prints the package's messages above any progress bar, after passing them through `reword`."""

    def __init__(self, reword: Callable[[str], str] = str) -> None:
        super().__init__()
        self.reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        tqdm.write(printable(self.reword(record.getMessage())), stream)
        stream.flush()


class _Lines(tqdm):
    """A progress bar for a log file, which prints a whole line now and then and nothing for short work."""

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
    """Return a bar. It stays hidden without a description, and unless a command or a call shows progress."""
    hidden = description is None or not SHOW_PROGRESS.get()
    # On stdout, because `accelerate launch` pipes stderr even in a terminal.
    options |= {"desc": description, "total": total, "unit": unit, "file": sys.stdout, "disable": hidden}
    if "ipykernel" in sys.modules:  # a notebook redraws a line, and unlike a widget that needs nothing installed
        return tqdm(**options, leave=False, ncols=100, delay=0.5)
    return tqdm(**options, leave=False, dynamic_ncols=True) if sys.stdout.isatty() else _Lines(**options, leave=False)


def code(value: object) -> str:
    """Return `value` as a Markdown code span that it cannot break out of, even in a table."""
    text = printable(" ".join(str(value).split())).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table, whose first row is the header."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a table for the terminal, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return printable("\n".join("  ".join(line) for line in lines))
