"""The fingerprints of the rows that a run, and every run that it continues, was trained on."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sprout_hf.data.answers import answer_of, each_turn
from sprout_hf.data.holdout import loose_hash
from sprout_hf.data.records import Row, as_text
from sprout_hf.data.stories import asks_for_a_story
from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.tasks import TASK_FILE, TRAINED_FILE, load_record, trained_rows_file
from sprout_hf.storage import staged_file

_LONG_ANSWER = 200  # characters
_UNKNOWN = 0  # stands in the file for the rows that were trained on and not recorded


@dataclass(frozen=True)
class TrainedRows:
    """Says whether a model was trained on a row, from a 64-bit hash of each."""

    hashes: frozenset[int] = frozenset()

    @classmethod
    def of(cls, model: str | None) -> Self:
        """Read those of a model. One that was trained here and lacks the file, as on the Hub, has unknown rows."""
        if not model:
            return cls()
        path = trained_rows_file(model)
        if not path.is_file():
            return cls(frozenset([_UNKNOWN] if load_record(model, TASK_FILE) else []))
        with as_sprout_error(f"cannot read {path}"):
            return cls(frozenset(np.load(path).tolist()))

    @property
    def is_complete(self) -> bool:
        return _UNKNOWN not in self.hashes

    def __contains__(self, row: Row) -> bool:
        """Return whether the model was trained to answer this row's prompt, or to write its long answer."""
        candidates = (_prompt_hash(row), _prompt_hash({"prompt": row["prompt"]}), _long_answer_hash(row))
        return any(candidate in self.hashes for candidate in candidates)

    def with_rows(self, rows: Iterable[Row]) -> Self:
        """Add each trained turn by its prompt. Stories, and many long answers to one prompt, go by their text."""
        answers: dict[int, set[int | None]] = defaultdict(set)
        hashes = set(self.hashes)
        for turn in (turn for row in rows for turn in each_turn(row)):
            answer = _long_answer_hash(turn)
            if answer and asks_for_a_story(turn["prompt"][-1]["content"]):
                hashes.add(answer)
            else:
                answers[_prompt_hash(turn)].add(answer)
        for prompt, own in answers.items():
            hashes.update([prompt] if len(own) == 1 else (answer or prompt for answer in own))
        return type(self)(frozenset(hashes))

    def with_unknown_rows(self) -> Self:
        return type(self)(self.hashes | {_UNKNOWN})

    def save(self, folder: Path) -> None:
        if self.hashes:
            with staged_file(folder / TRAINED_FILE) as staging, staging.open("wb") as file:
                np.save(file, np.array(sorted(self.hashes), np.uint64))


def _prompt_hash(row: Row) -> int:
    turns = [turn["content"] for turn in row["prompt"] if turn["role"] != "system"]
    return loose_hash([*turns, as_text(row.get("documents"))])


def _long_answer_hash(row: Row) -> int | None:
    answer = answer_of(row) or ""
    return loose_hash([answer]) if len(answer) >= _LONG_ANSWER else None
