"""Account for every row: how many were kept, why the others were dropped, and what the user should know."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Note, Row
from sprout_hf.utils.display import counted, listed

logger = logging.getLogger(__name__)

SPLITS = ("validation", "train")

_LISTED_DROPS = 1_000_000  # further dropped records are only counted
_MAX_LISTED_FIELDS = 40
_INTENDED = ("labelled_false", "overruled", "undecided", "trained", "held_out")  # reasons that are no fault of the data


@dataclass(frozen=True)
class Drop:
    """A record that was dropped: where it is, and why."""

    split: str
    file: str
    line: int
    reason: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}"

    def as_dict(self) -> dict[str, str | int]:
        return asdict(self)


@dataclass
class Counts:
    """How many records of a split were read, kept and dropped."""

    source: int = 0
    kept: int = 0
    assistant_tokens: int | None = None  # unknown without a tokenizer
    reasons: Counter[str] = field(default_factory=Counter)
    first_drops: dict[str, Drop] = field(default_factory=dict)  # the first drop for each reason

    def stats(self) -> dict[str, int | None]:
        """Return the original Sprout's six counts, which group drops into three reasons, and any unwanted rows."""
        repeats = ("duplicate", "excluded", "overruled", "undecided", "trained", "held_out")
        duplicate = sum(self.reasons[reason] for reason in repeats)
        unwanted = {
            reason: self.reasons[reason] for reason in ("labelled_false", "untrained") if reason in self.reasons
        }
        return {
            "source": self.source,
            "malformed": self.reasons.total() - duplicate - self.reasons["over_context"] - sum(unwanted.values()),
            "duplicate": duplicate,
            "over_context": self.reasons["over_context"],
            "kept": self.kept,
            "assistant_tokens": self.assistant_tokens,
            **unwanted,
        }

    def describe_drops(self) -> list[str]:
        return [f"{count:,} {reason} (first: {self.first_drops[reason]})" for reason, count in self.reasons.items()]


class Notes:
    """The remarks for the user about files and rows, including which fields were not used."""

    def __init__(self, general: Iterable[str] = ()) -> None:
        self.general = list(general)
        self.used_elsewhere: set[str] = set()  # fields that are not reported as unused, though no row is made of them
        self._unused: dict[str, set[str]] = {}
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._file_notes: dict[tuple[str, str], str] = {}

    def add_to_file(self, file: str, note: Note) -> None:
        self._file_notes.setdefault((file, note.text), note.example)

    def add_unused(self, file: str, fields: Collection[str]) -> None:
        unused = set(fields) - self.used_elsewhere
        if unused:
            self._unused.setdefault(file, set()).update(unused)

    def add(self, file: str, line: int, notes: Iterable[Note]) -> None:
        for text, example in {note.text: note.example for note in notes}.items():
            self._counts[text] += 1
            self._firsts.setdefault(text, f"{file}, line {line}" + (f": {example}" if example else ""))

    def lines(self) -> list[str]:
        """Return one line for each remark, even if it applies to several files or rows."""
        remarks: dict[str, list[str]] = {}
        for (file, text), example in self._file_notes.items():
            remarks.setdefault(f"{text} (first: {example})" if example else text, []).append(file)
        for file, unused in self._unused.items():
            remarks.setdefault(f"unused: {listed(sorted(unused), _MAX_LISTED_FIELDS)}", []).append(file)
        lines = self.general + [f"{listed(files, 1)}: {text}" for text, files in remarks.items()]
        for text, count in self._counts.items():
            lines.append(f"{counted(count, 'row')}: {text} (first: {self._firsts[text]})")
        return lines


@dataclass
class Account:
    """What became of the records of each split. With `strict`, the first faulty record is an error."""

    strict: bool = False
    counts: dict[str, Counts] = field(default_factory=lambda: {split: Counts() for split in SPLITS})
    drops: list[Drop] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    refused_validation: list[Row] = field(default_factory=list)  # they cannot be trained on, but count in a score

    def drop(self, drop: Drop) -> None:
        if self.strict and drop.reason not in _INTENDED:
            raise SproutError(f"{drop} (--strict)")
        self.counts[drop.split].reasons[drop.reason] += 1
        self.counts[drop.split].first_drops.setdefault(drop.reason, drop)
        if len(self.drops) < _LISTED_DROPS:
            self.drops.append(drop)

    def log_remarks(self, split: str) -> None:
        """Warn of the records that were dropped from `split`, and give the notes on the files."""
        for line in self.counts[split].describe_drops():
            logger.warning("Dropped: %s", line)
        for line in self.notes.lines():
            logger.warning("Note: %s", line)

    def no_rows_error(self, name: str, split: str) -> SproutError:
        drops = "; ".join(self.counts[split].describe_drops())
        return SproutError(f"{name}: no usable {split} row" + (f". Dropped: {drops}" if drops else ""))
