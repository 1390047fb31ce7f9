"""How plain text is read. `sprout_hf.stories` subclasses `PlainTexts`, to give each story an instruction."""

from collections.abc import Iterable, Iterator, Mapping

from sprout_hf.data.formats import DATASET_FORMATS, DatasetFormat
from sprout_hf.data.readers.text_files import TextFile, read_documents
from sprout_hf.data.recognition import Reading, refuse_lost_label
from sprout_hf.data.records import Entry, Transform
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import PROMPT_PURPOSES, Purpose, Row


class PlainTexts:
    """Reads texts as TRL's `text` rows, and leaves them as they are."""

    formats: tuple[DatasetFormat, ...] = DATASET_FORMATS
    column_names: tuple[str, ...] = ()  # the columns that only a subclass's own formats read

    def read(self, file: TextFile) -> Iterator[Entry]:
        """Yield the records of a text file that is neither a table nor JSON."""
        return ((line, {"text": text}) for line, text in read_documents(file))

    def yields_conversations(self, reading: Reading) -> bool:
        """Return whether `transforms` give the texts of a file a prompt and a completion."""
        return False

    def refuse_ambiguous_texts(self, readings: Mapping[str, Reading], purpose: Purpose) -> None:
        """Refuse files of texts whose use could only be guessed. `readings` has each of them, by name."""
        for name, reading in readings.items():
            if purpose != "text":
                refuse_lost_label(name, reading)
            if purpose in PROMPT_PURPOSES:
                raise SproutError(f"{name} has texts and no prompts; pass --columns prompt=text if it holds prompts")

    def original_row(self, row: Row) -> Row:
        """Return the text row that `row` was made from, so that both share a split. Any other row is returned."""
        return row

    def transforms(
        self, readings: Mapping[str, Reading], purpose: Purpose, seed: int, training_texts: Iterable[str]
    ) -> list[Transform]:
        """Return what is done to each row, after the transforms of its purpose."""
        return []
