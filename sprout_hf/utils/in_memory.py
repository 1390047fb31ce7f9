"""Data that a Python call was given as an object, where a command is given the name of a file."""

from collections.abc import Collection
from typing import Self


class InMemory:
    """Rows, tools or a schema in memory, with the name that messages call them by."""

    def __init__(self, name: str, value: Collection) -> None:
        self.name, self.value = name, value

    def __str__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # `asdict` would copy every row


# Data in memory, or the name of a file, a folder or a Hub dataset. Of this union, `HfArgumentParser` takes the second.
NameOrData = InMemory | str
