"""Text from users and models, made safe to show."""

import re

# Control characters, what reorders a line, and halves of characters. Joiners and no-break spaces are text.
_STEERING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with a code in place of whatever could steer a terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)
