"""The error type for what a user can fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class SproutError(ValueError):
    """Bad input or settings. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, and the second too if the first ends in a colon."""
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
    """PyTorch has an error type for this only on CUDA, so elsewhere the message is matched."""
    says_so = isinstance(error, RuntimeError) and re.search(
        "out of memory|can't allocate|not enough memory", str(error)
    )
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(says_so)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory into one line with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SproutError(f"out of memory; {advice}") from error


@contextmanager
def if_a_process_is_lost() -> Iterator[None]:
    """Turn a broken connection between a job's processes into one line. Gloo has no error type for it."""
    try:
        yield
    except (RuntimeError, SproutError) as error:  # the latter if it happened during a save
        if not re.search(r"gloo/transport|NCCL communicator was aborted", str(error)):
            raise
        raise SproutError(
            "another process of this job has stopped, or cannot be reached; "
            "what was saved is safe, and the same command goes on from there (for training, with --resume)"
        ) from error
