"""Settings that are also flags."""

from dataclasses import field
from typing import Any


def option(default: object, help: str) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help})
