"""Read the text files of TinyStories and TinyStoriesInstruct, and tables that have a story's columns."""

import re
from collections.abc import Iterator

from sprout_hf.data.formats import DatasetFormat, as_content, read_prompt
from sprout_hf.data.readers.text_files import SEPARATOR, SEPARATOR_PATTERN, TextFile, read_documents
from sprout_hf.data.records import Entry, Fields, as_text
from sprout_hf.stories.instructions import FIELDS, format_instruction
from sprout_hf.tokenization.rows import Row, UnusableRecord, check_exchange, message

STORY_COLUMNS = ("story", *FIELDS, "random_sentence")


_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*(?=\n)", re.MULTILINE)
_KEYS = {label: key for key, label in FIELDS.items()} | {"Story": "story"}
_HEADER = re.compile(rf"^({'|'.join(_KEYS)}):(.*)\n?", re.MULTILINE)


class WholeFile(dict):
    """The record of a file with no separator and no headers, which may hold anything."""


def read_stories(file: TextFile) -> Iterator[Entry]:
    """Stream a text file of plain stories, or in TinyStoriesInstruct's layout, with `<|endoftext|>` between them."""
    start = file.peek()
    pieces = [piece for piece in start.split(SEPARATOR) if piece.strip()]
    labels = [{label for label, _ in _HEADER.findall(piece)} for piece in pieces]
    has_headers = 3 * sum("Story" in headers and len(headers) > 1 for headers in labels) >= max(len(pieces), 1)
    # Under the original's rules only a line of its own separates records, and the token elsewhere is malformed.
    by_line = has_headers and 2 * len(_SEPARATOR_LINE.findall(start)) >= start.count(SEPARATOR)
    record = dict if SEPARATOR in start else WholeFile
    for line, text in read_documents(file, _SEPARATOR_LINE if by_line else SEPARATOR_PATTERN):
        yield line, parse_instruct_record(text) if has_headers else record(story=text)


def parse_instruct_record(text: str) -> Row | UnusableRecord:
    """Parse a TinyStoriesInstruct record.

    Headers may stand in any order, before `Story:` or after the story, which may start on the `Story:` line.
    """
    before, *parts = _HEADER.split(text)
    row: Row = {}
    story = ""
    for label, value, following in zip(parts[0::3], parts[1::3], parts[2::3], strict=True):
        if _KEYS[label] in row:
            return UnusableRecord(f"{label}: appears twice")
        row[_KEYS[label]] = value.strip()
        if label == "Story":
            story = f"{value}\n"
        if "story" in row:
            story += following
        else:
            before += following
    if "story" not in row or not story.strip():
        return UnusableRecord("no story")
    if before.strip():
        return UnusableRecord("text before Story:")
    if not any(row.get(key) for key in FIELDS):
        return UnusableRecord("no Summary, Words, Random sentence or Features")
    return row | {"story": story.strip()}


def _read_fields(record: Fields) -> dict[str, str]:
    def text(value: object) -> str:
        is_list_of_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return ", ".join(value) if is_list_of_words else as_text(value)  # type: ignore[arg-type]

    return {key: text(record.take(key)).strip() if key in record.left else "" for key in FIELDS}


def _read_story(record: Fields) -> Row:
    story = as_content(record.take("story"))
    if not story.strip():
        raise UnusableRecord("the story is empty")
    return {"text": story, **_read_fields(record)}


def _read_request(record: Fields) -> Row:
    prompt = read_prompt(record) or [message("user", format_instruction(_read_fields(record)))]
    return {"prompt": check_exchange(prompt)}


STORIES = DatasetFormat("stories", "text", 1, ("story",), _read_story)
STORY_FORMATS = (
    STORIES,
    *(DatasetFormat("story fields", "prompt", rank, (key,), _read_request) for rank, key in enumerate(FIELDS, 30)),
)
