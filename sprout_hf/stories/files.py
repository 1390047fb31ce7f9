"""Stream text files: plain stories, or TinyStoriesInstruct's layout, with `<|endoftext|>` between them."""

import re
from collections.abc import Iterator

from sprout_hf.data.readers.documents import ANYWHERE, SEPARATOR, read_documents
from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import Entry, Row, Unusable
from sprout_hf.stories.format import FIELDS

_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*(?=\n)", re.MULTILINE)
_KEYS = {label: key for key, label in FIELDS.items()} | {"Story": "story"}
_HEADER = re.compile(rf"^({'|'.join(_KEYS)}):(.*)\n?", re.MULTILINE)


class WholeFile(dict):
    """The record of a file with no separator and no headers, which may hold anything."""


def read_stories(file: TextFile) -> Iterator[Entry]:
    start = file.peek()
    pieces = [piece for piece in start.split(SEPARATOR) if piece.strip()]
    labels = [{label for label, _ in _HEADER.findall(piece)} for piece in pieces]
    has_headers = 3 * sum("Story" in found and len(found) > 1 for found in labels) >= max(len(pieces), 1)
    # Under the original's rules only a line of its own separates records, and the token elsewhere is malformed.
    by_line = has_headers and 2 * len(_SEPARATOR_LINE.findall(start)) >= start.count(SEPARATOR)
    record = dict if SEPARATOR in start else WholeFile
    for line, text in read_documents(file, _SEPARATOR_LINE if by_line else ANYWHERE):
        yield line, parse_instruct_record(text) if has_headers else record(story=text)


def parse_instruct_record(text: str) -> Row | Unusable:
    """Headers may stand in any order, before `Story:` or after the story, which may start on the `Story:` line."""
    before, *parts = _HEADER.split(text)
    row: Row = {}
    story = ""
    for label, value, following in zip(parts[0::3], parts[1::3], parts[2::3], strict=True):
        if _KEYS[label] in row:
            return Unusable(f"{label}: appears twice")
        row[_KEYS[label]] = value.strip()
        if label == "Story":
            story = f"{value}\n"
        if "story" in row:
            story += following
        else:
            before += following
    if "story" not in row or not story.strip():
        return Unusable("no story")
    if before.strip():
        return Unusable("text before Story:")
    if not any(row.get(key) for key in FIELDS):
        return Unusable("no Summary, Words, Random sentence or Features")
    return row | {"story": story.strip()}
