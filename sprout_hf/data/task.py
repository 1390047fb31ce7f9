"""What a particular task adds to the reader: shapes of its own, and prompts made from plain text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sprout_hf.data.readers.documents import read_documents
from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.recognition import Reading
from sprout_hf.data.records import Entry, Row
from sprout_hf.data.shapes import Purpose, Shape


@dataclass(frozen=True)
class HubFiles:
    """A Hub dataset that is read from its own files, at a fixed commit."""

    revision: str
    files: Mapping[str, str]  # by split


class Task:
    """This one adds nothing: plain text stays text."""

    shapes: tuple[Shape, ...] = ()
    columns: tuple[str, ...] = ()  # those that its shapes read
    aliases: Mapping[str, str] = {}
    hub_files: Mapping[str, HubFiles] = {}
    samples: Mapping[Purpose, Path] = {}  # what a recipe reads when it is given no data
    card_note = ""

    @property
    def rows_per_text(self) -> int:
        return 1

    def read_text(self, file: TextFile) -> Iterator[Entry]:
        """The records of a file that is neither JSON nor a table."""
        return ((line, {"text": text}) for line, text in read_documents(file))

    def makes_prompts(self, shape: Shape) -> bool:
        """Whether texts of this shape become prompts and completions."""
        return False

    def require_clear_use(self, readings: Mapping[str, Reading], purpose: Purpose) -> None:
        """Refuse files that the task could only guess the use of. `readings` go by the name of the file."""

    def expander(self, purpose: Purpose, split: str, seed: int, texts: Iterable[str]) -> Callable[[Row], list[Row]]:
        """What makes a text's final rows. `texts` are the first ones of the training split."""
        return lambda row: [row]

    def example_request(self, row: Row) -> str | None:
        """For a row of this task, a request of its kind that a card may show."""
        return None

    def origin(self, row: Row) -> Row:
        """The text that a row was made from, if it was, or else the row."""
        return row
