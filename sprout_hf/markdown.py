"""Markdown for cards, in which a user's text stays text."""

import re
from collections.abc import Sequence

from sprout_hf.text import printable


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
