"""The story task for the reader: its files, its columns, and instructions for plain stories."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sprout_hf.assets import EXAMPLE_REQUEST, SAMPLE_PAIRS, SAMPLE_PROMPTS, SAMPLE_STORIES
from sprout_hf.data.messages import as_content, check_exchange, message
from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.recognition import Reading, refuse_lost_label
from sprout_hf.data.records import Entry, Row, Unusable
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.shapes import TEXT, Purpose, Shape, read_prompt
from sprout_hf.data.splits import Corpus
from sprout_hf.data.task import HubFiles, Task
from sprout_hf.data.values import Fields, as_text
from sprout_hf.errors import SproutError
from sprout_hf.options import option
from sprout_hf.stories.derive import WORDS_PER_STORY, Deriver, WordSlots
from sprout_hf.stories.files import WholeFile, read_stories
from sprout_hf.stories.format import FIELDS, STORY_TASK, asks_for_a_story, format_instruction

_DERIVING_OPTIONS = ("sentence_rate", "draws", "drills", "swap_rate", "extra_fields_rate", "max_words")
_STORY_PHRASES = re.compile(r"\A.{0,200}?\b(Once upon a time|One day|[Tt]here (was|lived) an?)\b", re.S)


@dataclass
class StoryOptions(ReadOptions):
    derive_instructions: bool | None = option(
        None, "Make instructions for plain text. By default for a file of stories, and not for a text column."
    )
    sentence_rate: float = option(0.5, "The share of derived instructions that ask for a sentence.")
    draws: int = option(1, "Derived instructions for each training story.")
    drills: int = option(0, "Short excerpts of each training story, with derived instructions of their own.")
    swap_rate: float = option(0.0, "The share of requested words that a training story trades for an unrelated one.")
    extra_fields_rate: float = option(0.0, "The share of derived instructions with a rough Summary and more Features.")
    max_words: int = option(WORDS_PER_STORY, "A training instruction asks for three words, or for up to this many.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("sentence_rate", "swap_rate", "extra_fields_rate"):
            if not 0 <= getattr(self, name) <= 1:
                raise SproutError(f"--{name} must be between 0 and 1, not {getattr(self, name)}")
        if self.draws < 0 or self.drills < 0 or not self.draws + self.drills:
            raise SproutError("--draws and --drills cannot be negative, and one of them must be at least 1")
        if self.max_words < WORDS_PER_STORY:
            raise SproutError(f"--max_words must be at least {WORDS_PER_STORY}, not {self.max_words}")

    def for_other_data(self) -> Self:
        other = super().for_other_data()
        other.derive_instructions = False  # its rows are only compared with others
        return other

    @property
    def task(self) -> Task:
        return StoryTask(self)


class StoryCorpus(Corpus):
    default_options = StoryOptions


def _fields(row: Fields) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return ", ".join(value)
        return as_text(value)

    return {key: text(row.take(key)).strip() if key in row.left else "" for key in FIELDS}


def _story(row: Fields) -> Row:
    if not (story := as_content(row.take("story"))).strip():
        raise Unusable("the story is empty")
    return {"text": story, **_fields(row)}


def _request(row: Fields) -> Row:
    return {"prompt": check_exchange(read_prompt(row) or [message("user", format_instruction(_fields(row)))])}


def _instructed(task: str, fields: Row, story: str) -> Row:
    fields = {key: fields.get(key, "") for key in FIELDS}
    prompt = [message("user", format_instruction(fields, task))]
    return {"prompt": prompt, "completion": [message("assistant", story)], **fields}


_STORIES = Shape("stories", "text", 1, ("story",), _story)


class StoryTask(Task):
    shapes = (
        _STORIES,
        *(Shape("story fields", "prompt", rank, (key,), _request) for rank, key in enumerate(FIELDS, 30)),
    )
    columns = ("story", *FIELDS)
    aliases = {"random_sentence": "sentence"}
    hub_files = {
        "roneneldan/TinyStoriesInstruct": HubFiles(
            "ee050ed1f8720795be342921335e821856a2b42e",
            {"train": "TinyStories-Instruct-train.txt", "validation": "TinyStories-Instruct-valid.txt"},
        ),
        "roneneldan/TinyStories": HubFiles(
            "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64", {"train": "TinyStoriesV2-GPT4-train.txt"}
        ),
    }
    samples = {
        **dict.fromkeys(("text", "supervised"), SAMPLE_STORIES),
        **dict.fromkeys(("preference", "unpaired"), SAMPLE_PAIRS),
        "prompts": SAMPLE_PROMPTS,
    }
    card_note = " Where a source is plain stories, a program derived the instructions from them."

    def __init__(self, options: StoryOptions) -> None:
        self.options = options

    @property
    def rows_per_text(self) -> int:
        return self.options.draws + self.options.drills

    def read_text(self, file: TextFile) -> Iterator[Entry]:
        return read_stories(file)

    def makes_prompts(self, shape: Shape) -> bool:
        return self._derives(by_default=shape is _STORIES)

    def require_clear_use(self, readings: Mapping[str, Reading], purpose: Purpose) -> None:
        """Text becomes a story only on evidence or on request, and loses no label on the way."""
        options = self.options
        asked = [name for name in _DERIVING_OPTIONS if getattr(options, name) != getattr(StoryOptions, name)]
        texts = {name: reading for name, reading in readings.items() if reading.shape.kind == "text"}
        derived = [own for own in texts.values() if self._derives(own.shape is _STORIES or purpose == "prompts")]
        if asked and (purpose == "text" or not derived):
            raise SproutError(f"--{asked[0]} is for instructions that are derived from stories, and this derives none")
        if purpose == "prompts" and texts and not derived:
            raise SproutError(f"{next(iter(texts))} has no prompts under --derive_instructions false")
        if options.derive_instructions is not None or asked or purpose == "text":
            return
        for name, reading in texts.items():
            refuse_lost_label(name, reading, (*self.columns, *self.aliases))
        # A column named `story`, the original's headers and its separator are evidence enough.
        unproven = {
            name: [as_text(record.get("text") or record.get("story")) for record in reading.sample]
            for name, reading in texts.items()
            if (reading.shape is TEXT and purpose == "prompts")
            or all(isinstance(own, WholeFile) for own in reading.sample)
        }
        found = [bool(_STORY_PHRASES.search(text)) for own in unproven.values() for text in own]
        has_proven = any(reading.shape is _STORIES and name not in unproven for name, reading in texts.items())
        if 3 * sum(found) < len(found) and not has_proven:
            name = next(iter(unproven))
            plain = "--columns prompt=text if it holds prompts" if texts[name].shape is TEXT else "false for plain text"
            raise SproutError(
                f"{name} does not look like stories; pass --derive_instructions true if it is, or {plain}. "
                "Labelled text belongs in a table, read with --columns prompt=A,completion=B"
            )

    def expander(self, purpose: Purpose, split: str, seed: int, texts: Iterable[str]) -> Callable[[Row], list[Row]]:
        options = self.options
        derive = Deriver(seed, options.sentence_rate, extra_fields_rate=options.extra_fields_rate)
        if split == "train":
            slots = WordSlots(texts) if options.swap_rate else None
            only_here = {name: getattr(options, name) for name in ("draws", "drills", "swap_rate", "max_words")}
            derive = replace(derive, slots=slots, **only_here)
        return partial(self._expand, purpose, derive)

    def example_request(self, row: Row) -> str | None:
        return EXAMPLE_REQUEST if asks_for_a_story(row["prompt"][-1]["content"]) else None

    def origin(self, row: Row) -> Row:
        instructed = "completion" in row and row["prompt"][-1]["content"].startswith(STORY_TASK)
        return {"text": row["completion"][-1]["content"]} if instructed else row

    def _derives(self, by_default: bool) -> bool:
        return by_default if self.options.derive_instructions is None else self.options.derive_instructions

    def _expand(self, purpose: Purpose, derive: Deriver, row: Row) -> list[Row]:
        if any(row.get(key) for key in FIELDS):
            return [_instructed(STORY_TASK, row, row["text"])]
        is_story = FIELDS.keys() <= row.keys()  # it has the fields, though empty; a text column does not
        if self._derives(by_default=is_story or purpose == "prompts"):
            return [_instructed(derived.task, derived.fields, derived.story) for derived in derive(row["text"])]
        return [{"text": row["text"]}]
