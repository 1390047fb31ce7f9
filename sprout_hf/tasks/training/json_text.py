"""Find the keys and the values in the text of a JSON answer, so that a part can change and the rest stay as written."""

import json
import re
from dataclasses import dataclass

from sprout_hf.tasks.definition.answers import ITEMS, FieldPath, Place

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|[\[\]{},:]|[^\s\[\]{},:"]+')


@dataclass(frozen=True)
class Lexeme:
    """A key, a string, a number, true, false or null. A key has the `place` of its value."""

    value: str | float | bool | None
    place: Place
    is_key: bool
    start: int
    end: int

    @property
    def path(self) -> FieldPath:
        return tuple(ITEMS if isinstance(step, int) else step for step in self.place)


def lexemes(text: str) -> list[Lexeme]:
    """Return the keys and the values of `text`, which must be valid JSON, in their order."""
    found = []
    place: list[str | int] = []
    previous = ""
    for match in _LEXEME.finditer(text):
        written = match[0]
        if written in "{[":
            place.append("" if written == "{" else 0)
        elif written in "}]":
            place.pop()
        elif written == "," and isinstance(place[-1], int):
            place[-1] += 1
        elif written not in ",:":
            value = json.loads(written)
            is_key = bool(place) and isinstance(place[-1], str) and previous != ":"
            if is_key:
                place[-1] = value
            found.append(Lexeme(value, tuple(place), is_key, match.start(), match.end()))
        previous = written
    return found
