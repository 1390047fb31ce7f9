"""The account of a split: what was read, what was dropped and why, and what was kept."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field

from sprout_hf.data.records import Note

_NAMED_FIELDS = 40


@dataclass(frozen=True)
class Drop:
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
class Tally:
    source: int = 0
    kept: int = 0
    assistant_tokens: int | None = None  # unknown without a tokenizer
    reasons: Counter[str] = field(default_factory=Counter)
    first_drops: dict[str, Drop] = field(default_factory=dict)  # one example for each reason

    def stats(self) -> dict[str, int | None]:
        """The original's six counts, which fold the finer reasons into three, and the rows marked as unwanted."""
        duplicate = self.reasons["duplicate"] + self.reasons["excluded"]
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
    """What was not used of the rows, and whatever else the user should know."""

    def __init__(self, general: Iterable[str] = ()) -> None:
        self.general = list(general)
        self._unused: dict[str, set[str]] = {}
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._said_of_files: dict[tuple[str, str], str] = {}

    def add_to_file(self, file: str, note: Note) -> None:
        self._said_of_files.setdefault((file, note.text), note.example)

    def add_unused(self, file: str, fields: Collection[str]) -> None:
        self._unused.setdefault(file, set()).update(fields)

    def add(self, file: str, line: int, notes: Iterable[Note]) -> None:
        for text, example in {note.text: note.example for note in notes}.items():
            self._counts[text] += 1
            self._firsts.setdefault(text, f"{file}, line {line}" + (f": {example}" if example else ""))

    def lines(self) -> list[str]:
        """The same remark on several files is made once."""
        remarks: dict[str, list[str]] = {}
        for (file, text), example in self._said_of_files.items():
            remarks.setdefault(f"{text} (first: {example})" if example else text, []).append(file)
        for file, unused in self._unused.items():
            more = f" and {len(unused) - _NAMED_FIELDS:,} more" if len(unused) > _NAMED_FIELDS else ""
            remarks.setdefault(f"unused: {', '.join(sorted(unused)[:_NAMED_FIELDS])}{more}", []).append(file)
        return [
            *self.general,
            *(f"{own[0]}{f' and {len(own) - 1:,} more' * (len(own) > 1)}: {text}" for text, own in remarks.items()),
            *(f"{n:,} row{'s' * (n > 1)}: {text} (first: {self._firsts[text]})" for text, n in self._counts.items()),
        ]
