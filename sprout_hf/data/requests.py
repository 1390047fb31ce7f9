"""A file of prompts to answer, read so that every row and column can be written out again."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from sprout_hf.data.files import file_source
from sprout_hf.data.recognition import Columns, guess_prompt_column
from sprout_hf.data.records import Note, Row, Unusable, as_written
from sprout_hf.data.settings import DataOptions, FileOptions
from sprout_hf.data.shapes import (
    CONTEXTS,
    CONVERSATIONS,
    PROMPTS,
    REQUEST_KEYS,
    SYSTEMS,
    TEMPLATE_COLUMNS,
    read_request,
)
from sprout_hf.data.tally import Notes
from sprout_hf.data.values import Fields, as_text
from sprout_hf.errors import SproutError

_SHOWN_CELLS = 200  # of each column, to suggest one as the prompt
_INPUTS = (*PROMPTS, *CONVERSATIONS, *CONTEXTS, *SYSTEMS, *TEMPLATE_COLUMNS, "history")


class _RequestOptions(DataOptions):
    for_predictions = True


class Requests:
    def __init__(self, path: Path, columns: str | None, options: FileOptions, trained: Mapping[str, str]) -> None:
        """Without `columns`, those that the model was `trained` on are read, if the file has them."""
        if not path.is_file():
            raise SproutError(f"{path} is a folder; name one file in it" if path.is_dir() else f"{path}: no such file")
        self.path, self.notes, self.options = path, Notes(), options
        inputs = ",".join(f"{ours}={theirs}" for ours, theirs in trained.items() if ours in _INPUTS)
        if not columns and inputs and set(Columns(inputs).mapping.values()) <= self._open(inputs).keys():
            columns = inputs
            self.notes.general.append(f"read with --columns {inputs}, as in training")
        self.notes = Notes(self.notes.general)
        found = self._open(columns)
        options.require_use(self._source.settings)
        if not found:
            raise SproutError(f"{path} has no rows")
        keys = ", ".join(islice(found, 20))
        if absent := [column for column in self.columns.mapping.values() if column not in found]:
            raise SproutError(f"{path} has no column {absent[0]!r}; its keys are: {keys}")
        if not self.columns.rename(found)[0].keys() & REQUEST_KEYS:
            raise SproutError(f"{path} has no prompt among {keys}; name it with --columns {guess_prompt_column(found)}")

    def __iter__(self) -> Iterator[tuple[int, Row | Unusable]]:
        for record in self._source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            else:
                yield record.line, record.value

    def written(self) -> Iterator[Row]:
        return (as_written(record) for _, record in self)

    def request(self, record: Row | Unusable) -> Row:
        """Its `prompt`, with any tools and the like."""
        if isinstance(record, Unusable):
            raise record
        return read_request(Fields(self.columns.rename(record)[0], set()))

    def _open(self, columns: str | None) -> dict[str, list[object]]:
        """Every column of the file, each with a few of its cells."""
        self.columns, found = Columns(columns), dict[str, list[object]]()
        self.blank_rows = 0
        self._source = file_source(self.path, _RequestOptions(columns=columns, **vars(self.options)))
        for _, record in self:
            self.blank_rows += not any(as_text(cell).strip() for cell in as_written(record).values())
            for key, value in record.items() if isinstance(record, dict) else ():
                if len(cells := found.setdefault(key, [])) < _SHOWN_CELLS:
                    cells.append(value)
        return found
