"""The error type for what a user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class SproutError(ValueError):
    """Bad input or settings. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """With the second too, where the first only announces it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")])


@contextmanager
def blame(context: str) -> Iterator[None]:
    """Turn whatever a library raises about a user's file into one line that starts with `context`."""
    try:
        yield
    except SproutError:
        raise
    except Exception as error:
        raise SproutError(f"{context}: {first_line(error)}") from error
