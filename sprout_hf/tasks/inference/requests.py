"""The rows that a model is to answer, from a file or from memory."""

import hashlib
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sprout_hf.data.columns import Columns, guess_prompt_column, require_trained_layout
from sprout_hf.data.formats import REQUEST_KEYS, read_request
from sprout_hf.data.readers.tables import BLANK_ROW
from sprout_hf.data.readers.text_files import TextFile, read_prompt_lines
from sprout_hf.data.records import Entry, Fields, Formatted, as_text, as_written
from sprout_hf.data.settings import FileOptions, ReadOptions
from sprout_hf.data.sources import file_source, memory_source
from sprout_hf.data.texts import PlainTexts
from sprout_hf.errors import SproutError
from sprout_hf.storage import sha256_of
from sprout_hf.tasks.definition.columns import choose_columns
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.account import Notes
from sprout_hf.tokenization.rows import Note, Row, UnusableRecord
from sprout_hf.utils.in_memory import InMemory, NameOrData
from sprout_hf.utils.sampling import seeded_sample

_SAMPLED_RECORDS = 200  # in which the columns are looked for


class NoRows(SproutError):
    """The file is empty, or has only a header."""


class _PromptLines(PlainTexts):
    def read(self, file: TextFile) -> Iterator[Entry]:
        return read_prompt_lines(file)


class _RequestOptions(ReadOptions):
    """Every row gets a place in the output, so blank ones are kept. A text file holds a prompt in each line."""

    keeps_blank_rows = True

    def plain_texts(self) -> PlainTexts:
        return _PromptLines()


def as_in_its_file(record: Row | UnusableRecord) -> Row:
    return {name: cell.exact if isinstance(cell, Formatted) else cell for name, cell in as_written(record).items()}


class Requests:
    """The rows to answer. Iterating yields each with its line number."""

    def __init__(
        self, name: NameOrData, columns: str | None, options: FileOptions, task: Task, stated: StatedTask
    ) -> None:
        """Check the file. Without `columns`, read those that the `task` was trained on, if the file has any of them."""
        self._rows = name.value if isinstance(name, InMemory) else None
        path = Path(str(name)).expanduser()
        if self._rows is None and not path.is_file():
            raise SproutError(
                f"{path} is a folder; name one file in it, or give `sprout predict` a folder as --out"
                if path.is_dir()
                else f"{path}: no such file"
            )
        self.path, self.notes, self.options, self.stated = path, Notes(), options, stated
        self._trained_names = list(task.columns)
        chosen = choose_columns(columns, task.columns, self._has_any_of, answers="ignored")
        columns = chosen.option
        if columns and chosen.as_in_training:
            self.notes.general.append(f"read with --columns {shlex.quote(columns)}, as in training")
        self.notes = Notes(self.notes.general)
        sample = self._open(columns)
        options.require_use(self._source.settings)
        if not sample:
            for line, record in self:
                if isinstance(record, UnusableRecord) and record.cause != BLANK_ROW:
                    raise SproutError(f"{path} has no row that can be read (first: line {line}: {record.cause})")
            raise NoRows(f"{path} has no rows")
        keys = ", ".join(islice(dict.fromkeys(key for record in sample for key in record), 20))
        absent = self.columns.absent(sample)
        if absent:
            raise SproutError(f"{path} has no column {absent[0]!r}; its keys are: {keys}")
        if not any(self.columns.rename(record)[0].keys() & REQUEST_KEYS for record in sample):
            require_trained_layout(str(path), [], task.columns)
            raise SproutError(
                f"{path} has no prompt among {keys}; name it with --columns {guess_prompt_column(sample, task.columns)}"
            )
        if not columns:
            prompts = []
            for record in sample:
                with suppress(UnusableRecord):
                    prompts.append(self.request(record)["prompt"][-1]["content"])
            require_trained_layout(str(path), prompts, task.columns)

    def __iter__(self) -> Iterator[tuple[int, Row | UnusableRecord]]:
        for record in self._source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            else:
                yield record.line, record.value

    def sha256(self) -> str:
        if self._rows is None:
            return sha256_of(self.path)
        return hashlib.sha256(ascii(list(self.written())).encode()).hexdigest()

    def written(self) -> Iterator[Row]:
        """Yield every row as the file has it, including the unusable ones."""
        return (as_in_its_file(record) for _, record in self)

    def request(self, record: Row | UnusableRecord) -> Row:
        """Return the record's `prompt`, with any tools and other inputs of the chat template."""
        if isinstance(record, UnusableRecord):
            raise record
        return self.stated.apply(read_request(Fields(self.columns.rename(record)[0], set())), set())

    def _has_any_of(self, columns: str) -> bool:
        sample = self._open(columns)
        return self.columns.finds_any(sample)

    def _open(self, columns: str | None) -> list[Row]:
        """Open the file, count its blank rows, and return a sample of its records in which every column appears."""
        self.columns, self.blank_rows = Columns(columns, other_names=self._trained_names), 0
        reading = _RequestOptions(columns=columns, **vars(self.options))
        self._source = file_source(self.path, reading) if self._rows is None else memory_source(self._rows)
        first_with: dict[str, Row] = {}

        def records() -> Iterator[Row]:
            for _, record in self:
                self.blank_rows += not any(as_text(cell).strip() for cell in as_written(record).values())
                if isinstance(record, dict) and record:
                    first_with.update(dict.fromkeys(record.keys() - first_with.keys(), record))
                    yield record

        sample = seeded_sample(records(), _SAMPLED_RECORDS)
        return list({id(record): record for record in [*sample, *first_with.values()]}.values())
