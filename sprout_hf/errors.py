"""The error type for what a user can fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class SproutError(ValueError):
    """Bad input or settings. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """With the second too, where the first only announces it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")])


@contextmanager
def as_sprout_error(context: str, only: type[Exception] = Exception) -> Iterator[None]:
    """Turn whatever a library raises about a user's file into one line that starts with `context`."""
    try:
        yield
    except SproutError:
        raise
    except only as error:
        raise SproutError(f"{context}: {first_line(error)}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a type for it on CUDA alone."""
    said = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate|not enough memory", str(error))
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(said)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SproutError(f"out of memory; {advice}") from error
