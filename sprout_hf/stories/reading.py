"""Give each story its instruction, as the rows are read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial

from sprout_hf.data.formats import DATASET_FORMATS, TEXT
from sprout_hf.data.readers.text_files import TextFile
from sprout_hf.data.recognition import Reading, refuse_lost_label
from sprout_hf.data.records import Entry, SourcedRow, Transform, as_text, normalise_key
from sprout_hf.data.texts import PlainTexts
from sprout_hf.errors import SproutError
from sprout_hf.stories.derivation import Deriver, WordSlots
from sprout_hf.stories.formats import STORIES, STORY_COLUMNS, STORY_FORMATS, WholeFile, read_stories
from sprout_hf.stories.instructions import FIELDS, STORY_TASK, format_instruction
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import PROMPT_PURPOSES, Purpose, Row, UnusableRecord, answer_of, message

_STORY_OPENING = re.compile(r"\W*(Once upon a time|One day)\b[^\t]*\Z")  # a tab suggests a labelled text


class Stories(PlainTexts):
    """Reads texts as stories, and gives each an instruction: its own, or else one that `deriver` makes.

    `derive` is the value of `--derive_instructions`.
    """

    formats = (*DATASET_FORMATS, *STORY_FORMATS)
    column_names = STORY_COLUMNS

    def __init__(self, derive: bool | None, deriver: Deriver) -> None:
        self.derive, self.deriver = derive, deriver

    def read(self, file: TextFile) -> Iterator[Entry]:
        return read_stories(file)

    def yields_conversations(self, reading: Reading) -> bool:
        return self._derives(reading.dataset_format is STORIES, "any")

    def refuse_ambiguous_texts(self, readings: Mapping[str, Reading], purpose: Purpose) -> None:
        given = [own.name for own in fields(Deriver) if getattr(self.deriver, own.name) != own.default]
        derives = any(self._derives(reading.dataset_format is STORIES, purpose) for reading in readings.values())
        if given and (purpose == "text" or not derives):
            raise SproutError(
                f"--{given[0]} is for instructions that are derived from stories, and this derives none; leave it out"
            )
        if purpose in PROMPT_PURPOSES and readings and not derives:
            raise SproutError(f"{next(iter(readings))} has no prompts under --derive_instructions false")
        if self.derive is None and not given and purpose != "text":  # the user has not said what the texts are for
            for name, reading in readings.items():
                refuse_lost_label(name, reading)
            _require_stories(readings, purpose)

    def original_row(self, row: Row) -> Row:
        is_instructed = "completion" in row and row["prompt"][-1]["content"].startswith(STORY_TASK)
        return {"text": row["completion"][-1]["content"]} if is_instructed else row

    def transforms(
        self, readings: Mapping[str, Reading], purpose: Purpose, seed: int, training_texts: Iterable[str]
    ) -> list[Transform]:
        if purpose == "text":
            return []
        # --draws, --drills and --swap_rate apply to training rows alone, so that validation stays comparable.
        slots = WordSlots(training_texts) if self.deriver.swap_rate else None
        derivers = {
            "train": replace(self.deriver, seed=seed, slots=slots),
            "validation": Deriver(seed, self.deriver.sentence_rate, extra_fields_rate=self.deriver.extra_fields_rate),
        }
        transforms: list[Transform] = [partial(self._with_instructions, derivers, purpose)]
        if purpose == "rewards":
            transforms.append(partial(_with_story_example, readings))
        return transforms

    def _derives(self, is_story: bool, purpose: Purpose) -> bool:
        if self.derive is None:
            return is_story or purpose in PROMPT_PURPOSES
        return self.derive

    def _with_instructions(self, derivers: Mapping[str, Deriver], purpose: Purpose, item: SourcedRow) -> list[Row]:
        row = item.row
        if "text" not in row:
            return [row]
        others = {name: value for name, value in row.items() if name != "text" and name not in FIELDS}
        if any(row.get(key) for key in FIELDS):
            return [_instructed(STORY_TASK, row, row["text"]) | others]
        is_story = FIELDS.keys() <= row.keys()  # it has the fields, though empty; a text column does not
        if not self._derives(is_story, purpose):
            return [{"text": row["text"]}]
        try:
            draws = list(derivers[item.split](row["text"]))
        except ValueError as error:
            raise UnusableRecord(str(error)) from error
        return [_instructed(draw.task, draw.fields, draw.story) | others for draw in draws]


def _with_story_example(readings: Mapping[str, Reading], item: SourcedRow) -> list[Row]:
    """Show a reward the instruction as a column, in place of the story's own columns."""
    dataset_format = readings[item.record.file].dataset_format
    if dataset_format is not TEXT and dataset_format not in STORY_FORMATS:
        return [item.row]
    example = Example.of(item.row)
    cells = {name: cell for name, cell in example.record.items() if normalise_key(name) not in ("text", *STORY_COLUMNS)}
    cells["prompt"] = item.row["prompt"][-1]["content"]
    return [item.row | Example(cells, True, answer_of(item.row), example.source).as_columns()]


def _instructed(task: str, given: Row, story: str) -> Row:
    values = {key: given.get(key, "") for key in FIELDS}
    prompt = [message("user", format_instruction(values, task))]
    return {"prompt": prompt, "completion": [message("assistant", story)], **values}


def _require_stories(readings: Mapping[str, Reading], purpose: Purpose) -> None:
    """Refuse text that would be taken for stories without evidence.

    A column named `story`, TinyStoriesInstruct's headers and the separator are evidence enough.
    """
    unproven = []
    for name, reading in readings.items():
        is_whole_file = all(isinstance(record, WholeFile) for record in reading.sample)
        if is_whole_file or (reading.dataset_format is TEXT and purpose in PROMPT_PURPOSES):
            unproven.append(name)
        elif reading.dataset_format is STORIES:
            return
    records = [record for name in unproven for record in readings[name].sample]
    texts = [as_text(record.get("text") or record.get("story")) for record in records]
    opening_like_stories = sum(bool(_STORY_OPENING.match(text)) for text in texts)
    if opening_like_stories < len(texts) / 3:
        alternative = (
            "--columns prompt=text if it holds prompts"
            if readings[unproven[0]].dataset_format is TEXT
            else "--derive_instructions false for plain text"
        )
        raise SproutError(
            f"{unproven[0]} does not look like stories; pass --derive_instructions true for stories, or {alternative}. "
            "Labelled text belongs in a table, read with --columns prompt=A,completion=B"
        )
