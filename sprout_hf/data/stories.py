"""Stories as a step before training: their files and columns are read, and plain ones get instructions."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from sprout_hf.data.messages import as_content, check_exchange, message
from sprout_hf.data.readers.documents import ANYWHERE, SEPARATOR, read_documents
from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import Entry, Row, Unusable
from sprout_hf.data.settings import DERIVING_OPTIONS, DataOptions
from sprout_hf.data.shapes import TEXT, Purpose, Shape, read_prompt
from sprout_hf.data.values import Fields, as_text
from sprout_hf.errors import SproutError
from sprout_hf.stories.derive import Deriver, WordSlots
from sprout_hf.stories.format import FIELDS, STORY_TASK, format_instruction

STORY_COLUMNS = ("story", *FIELDS, "random_sentence")

_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*(?=\n)", re.MULTILINE)
_KEYS = {label: key for key, label in FIELDS.items()} | {"Story": "story"}
_HEADER = re.compile(rf"^({'|'.join(_KEYS)}):(.*)\n?", re.MULTILINE)
_STORY_OPENING = re.compile(r"\W*(Once upon a time|One day)\b[^\t]*\Z")  # a tab would set off a label


class _WholeFile(dict):
    """The record of a file with no separator and no headers, which may hold anything."""


def read_stories(file: TextFile) -> Iterator[Entry]:
    """Stream a text file of plain stories, or in TinyStoriesInstruct's layout, with `<|endoftext|>` between them."""
    start = file.peek()
    pieces = [piece for piece in start.split(SEPARATOR) if piece.strip()]
    labels = [{label for label, _ in _HEADER.findall(piece)} for piece in pieces]
    has_headers = 3 * sum("Story" in found and len(found) > 1 for found in labels) >= max(len(pieces), 1)
    # Under the original's rules only a line of its own separates records, and the token elsewhere is malformed.
    by_line = has_headers and 2 * len(_SEPARATOR_LINE.findall(start)) >= start.count(SEPARATOR)
    record = dict if SEPARATOR in start else _WholeFile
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


def _read_fields(record: Fields) -> dict[str, str]:
    def text(value: object) -> str:
        is_list_of_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return ", ".join(value) if is_list_of_words else as_text(value)  # type: ignore[arg-type]

    return {key: text(record.take(key)).strip() if key in record.left else "" for key in FIELDS}


def _read_story(record: Fields) -> Row:
    if not (story := as_content(record.take("story"))).strip():
        raise Unusable("the story is empty")
    return {"text": story, **_read_fields(record)}


def _read_request(record: Fields) -> Row:
    return {
        "prompt": check_exchange(read_prompt(record) or [message("user", format_instruction(_read_fields(record)))])
    }


STORIES = Shape("stories", "text", 1, ("story",), _read_story)
STORY_SHAPES = (
    STORIES,
    *(Shape("story fields", "prompt", rank, (key,), _read_request) for rank, key in enumerate(FIELDS, 30)),
)


def source_story(row: Row) -> Row:
    """Return the story that a row was made from, as a text row. Any other row is returned as it is."""
    is_instructed = "completion" in row and row["prompt"][-1]["content"].startswith(STORY_TASK)
    return {"text": row["completion"][-1]["content"]} if is_instructed else row


def derives_instructions(options: DataOptions, is_story: bool, purpose: Purpose) -> bool:
    if options.derive_instructions is None:
        return is_story or purpose == "prompts"
    return options.derive_instructions


class Instructions:
    """Turns a text row into prompts and completions, from its own fields or from derived ones.

    `texts` are training texts, from which the words to swap in are learned.
    """

    def __init__(self, options: DataOptions, purpose: Purpose, seed: int, texts: Iterable[str]) -> None:
        self.options, self.purpose = options, purpose
        plain = Deriver(seed, options.sentence_rate, extra_fields_rate=options.extra_fields_rate)
        for_training = {name: getattr(options, name) for name in ("draws", "drills", "swap_rate", "max_words")}
        slots = WordSlots(texts) if options.swap_rate else None
        self._derivers = {"validation": plain, "train": replace(plain, slots=slots, **for_training)}

    def __call__(self, row: Row, split: str) -> list[Row]:
        if any(row.get(key) for key in FIELDS):
            return [_instructed(STORY_TASK, row, row["text"])]
        is_story = FIELDS.keys() <= row.keys()  # it has the fields, though empty; a text column does not
        if not derives_instructions(self.options, is_story, self.purpose):
            return [{"text": row["text"]}]
        try:
            return [_instructed(draw.task, draw.fields, draw.story) for draw in self._derivers[split](row["text"])]
        except ValueError as error:
            raise Unusable(str(error)) from error


def _instructed(task: str, fields: Row, story: str) -> Row:
    fields = {key: fields.get(key, "") for key in FIELDS}
    prompt = [message("user", format_instruction(fields, task))]
    return {"prompt": prompt, "completion": [message("assistant", story)], **fields}


def text_use_is_given(options: DataOptions, shapes: Mapping[str, Shape], purpose: Purpose) -> bool:
    """Whether the user has said what the files of text are for. It refuses options that would apply to none of them."""
    given = [name for name in DERIVING_OPTIONS if getattr(options, name) != getattr(DataOptions, name)]
    derives = any(derives_instructions(options, shape is STORIES, purpose) for shape in shapes.values())
    if given and (purpose == "text" or not derives):
        raise SproutError(f"--{given[0]} is for instructions that are derived from stories, and this derives none")
    if purpose == "prompts" and shapes and not derives:
        raise SproutError(f"{next(iter(shapes))} has no prompts under --derive_instructions false")
    return options.derive_instructions is not None or bool(given) or purpose == "text"


def require_stories(shapes: Mapping[str, Shape], samples: Mapping[str, list[Row]], purpose: Purpose) -> None:
    """Refuse text that would be taken for stories without evidence. Both mappings go by the name of the file.

    A column named `story`, the original's headers and its separator are evidence enough.
    """
    unproven = [
        name
        for name, shape in shapes.items()
        if (shape is TEXT and purpose == "prompts") or all(isinstance(record, _WholeFile) for record in samples[name])
    ]
    if any(shape is STORIES and name not in unproven for name, shape in shapes.items()):
        return
    texts = [as_text(record.get("text") or record.get("story")) for name in unproven for record in samples[name]]
    if 3 * sum(bool(_STORY_OPENING.match(text)) for text in texts) < len(texts):
        plain = (
            "--columns prompt=text if it holds prompts"
            if shapes[unproven[0]] is TEXT
            else "--derive_instructions false for plain text"
        )
        raise SproutError(
            f"{unproven[0]} does not look like stories; pass --derive_instructions true for stories, or {plain}. "
            "Labelled text belongs in a table, read with --columns prompt=A,completion=B"
        )
