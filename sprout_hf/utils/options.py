"""Settings that are also flags."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, fields
from enum import Enum
from typing import Any, ClassVar, Self


def option(default: object, help: str) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help})


def values_of(settings: object, base: type) -> dict:
    """Return the fields that `settings` inherits from `base`, as keyword arguments."""
    return {field.name: getattr(settings, field.name) for field in fields(base) if field.init}


class Resolvable:
    """A dataclass of settings that knows which the user gave, so that the data or a paused run can decide the rest."""

    # Settings from which `__post_init__` derives others, or that depend on the machine, are compared and never taken.
    not_restored: ClassVar[tuple[str, ...]] = ()

    _given: set[str]
    _initial: dict[str, object]

    def __new__(cls, *values: object, **named: object) -> Self:
        settings = super().__new__(cls)
        positional = [field.name for field in fields(cls) if field.init and not field.kw_only]  # type: ignore[arg-type]
        settings._given = {*named, *positional[: len(values)]}
        settings._initial = {}
        return settings

    def remember_initial_values(self) -> None:
        """Call this at the end of `__post_init__`. A value that is assigned later counts as given."""
        self._initial = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def is_unset(self, name: str) -> bool:
        return name not in self._given and name in self._initial and self._initial[name] == getattr(self, name)

    def set_default(self, name: str, value: object) -> None:
        """Change a setting that the user has left alone, so that it still counts as left alone."""
        setattr(self, name, value)
        self._initial = self._initial | {name: value}

    def pin(self, name: str) -> None:
        """Make a setting count as given, so that nothing else chooses it."""
        self._given = self._given | {name}

    def take_recorded(self, recorded: Mapping[str, object]) -> None:
        """Take a paused run's `recorded` value for each setting that the user has left alone."""
        for name, value in recorded.items():
            if name not in self.not_restored and self.is_unset(name):
                current = getattr(self, name)
                if isinstance(current, Enum):
                    with suppress(ValueError):
                        value = type(current)(value)
                setattr(self, name, value)
