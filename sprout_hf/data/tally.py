"""The account of a split: what was read, what was dropped and why, and what was kept."""

from collections import Counter
from dataclasses import asdict, dataclass, field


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
        """The original's six counts, which fold the finer reasons into three."""
        duplicate = self.reasons["duplicate"] + self.reasons["excluded"]
        return {
            "source": self.source,
            "malformed": self.reasons.total() - duplicate - self.reasons["over_context"],
            "duplicate": duplicate,
            "over_context": self.reasons["over_context"],
            "kept": self.kept,
            "assistant_tokens": self.assistant_tokens,
        }

    def describe_drops(self) -> list[str]:
        return [f"{count:,} {reason} (first: {self.first_drops[reason]})" for reason, count in self.reasons.items()]
