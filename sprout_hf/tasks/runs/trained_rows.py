"""The fingerprints of the rows that a run, and every run that it continues, was trained on or held out."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sprout_hf.data.cells import cell_text
from sprout_hf.data.records import as_text
from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.names import HELD_OUT_FILE, TASK_FILE, TRAINED_FILE, load_record
from sprout_hf.tasks.definition.files import load_task, run_folder
from sprout_hf.tokenization.rows import Row, answer_of, each_turn
from sprout_hf.utils.hashes import load_hashes, save_hashes
from sprout_hf.utils.sampling import loose_hash

SAMPLE_FILE = "training-sample.jsonl"
VALIDATION_FILE = "validation.jsonl"
EARLIER_VALIDATION_FILE = "earlier-validation.jsonl"

_LONG_ANSWER = 200  # characters
_MOST_ANSWERS = 10  # a prompt with more long answers is a request such as "Write a poem", which identifies no row
_NAMED_LINE = re.compile(r"([^:]{1,40}: )(.*)")
_UNKNOWN = 0  # stands in the file for the rows that were trained on and not recorded


@dataclass(frozen=True)
class TrainedRows:
    """Says whether a model was trained on a row, from a 64-bit hash of each."""

    hashes: frozenset[int] = frozenset()

    @classmethod
    def of(cls, model: str | None, is_story: Callable[[Row], bool] | None = None) -> Self:
        """Read those of a model. One that was trained here and lacks the file, as on the Hub, has unknown rows.

        `is_story` is as for `with_rows`. By default it holds for the turns that the file already knows by their answer.
        """
        if not model:
            return cls()
        path = run_folder(model) / TRAINED_FILE
        if not path.is_file():
            return cls(frozenset([_UNKNOWN] if load_record(model, TASK_FILE) else []))
        trained = cls(load_hashes(path))
        if "+" in load_task(model).columns.get("prompt", ""):
            # Version 0.2.0 hashed a prompt of several columns as it was written, so its rows are hashed again.
            return trained.with_rows(load_training_sample(model), is_story or trained._has_answer_of)
        return trained

    @property
    def is_complete(self) -> bool:
        return _UNKNOWN not in self.hashes

    def __contains__(self, row: Row) -> bool:
        """Return whether the model was trained to answer this row's prompt, or to write its long answer."""
        as_written = loose_hash([turn["content"] for turn in row["prompt"] if turn["role"] != "system"])
        candidates = (fingerprint(row), as_written, _long_answer_hash(row))
        return any(candidate in self.hashes for candidate in candidates)

    def with_rows(self, rows: Iterable[Row], is_story: Callable[[Row], bool]) -> Self:
        """Add each trained turn by its prompt. Stories, and many long answers to one prompt, go by their text."""
        answers: dict[int, set[int | None]] = defaultdict(set)
        hashes = set(self.hashes)
        for turn in (turn for row in rows for turn in each_turn(row)):
            answer = _long_answer_hash(turn)
            if answer and is_story(turn):
                hashes.add(answer)
            else:
                answers[fingerprint(turn)].add(answer)
        for prompt, own in answers.items():
            if len(own) <= _MOST_ANSWERS or None in own:
                hashes.add(prompt)
            if len(own) > _MOST_ANSWERS:
                hashes.update(filter(None, own))
        return type(self)(frozenset(hashes))

    def _has_answer_of(self, turn: Row) -> bool:
        return _long_answer_hash(turn) in self.hashes

    def with_unknown_rows(self) -> Self:
        return type(self)(self.hashes | {_UNKNOWN})

    def save(self, folder: Path) -> None:
        save_hashes(folder / TRAINED_FILE, self.hashes)


def held_out_fingerprints(model: str) -> frozenset[int]:
    """Return the fingerprints of the prompts that a run, or any run that it continues, has held out."""
    rows = (row for row in load_held_out_rows(model) if isinstance(row.get("prompt"), list))
    return load_hashes(run_folder(model) / HELD_OUT_FILE).union(map(fingerprint, rows))


def fingerprint(row: Row) -> int:
    """Hash a row's prompt, whatever its system message, its letter case and the order of its columns."""
    turns = [_in_one_layout(turn["content"]) for turn in row["prompt"] if turn["role"] != "system"]
    return loose_hash([*turns, as_text(row.get("documents"))])


def _in_one_layout(prompt: str) -> str:
    """Sort the lines of a prompt of several columns, so that their order in `--columns` does not count."""
    lines = prompt.splitlines()
    if len(lines) < 2 or not _NAMED_LINE.match(prompt):
        return prompt
    return "\n".join(
        sorted(_NAMED_LINE.sub(lambda line: line[1] + cell_text(line[2]), own).casefold() for own in lines)
    )


def load_training_sample(model: str) -> list[Row]:
    """Return the training rows that the run in the folder `model` has kept, if any."""
    return load_rows(run_folder(model) / SAMPLE_FILE)


def load_held_out_rows(model: str) -> list[Row]:
    """Return the held-out rows that a run has kept: its own, and those of the runs that it continues."""
    return [row for name in (VALIDATION_FILE, EARLIER_VALIDATION_FILE) for row in load_rows(run_folder(model) / name)]


def load_rows(path: Path) -> list[Row]:
    with as_sprout_error(f"cannot read {path}"):
        return list(map(json.loads, path.read_bytes().splitlines())) if path.is_file() else []


def _long_answer_hash(row: Row) -> int | None:
    answer = answer_of(row) or ""
    return loose_hash([answer]) if len(answer) >= _LONG_ANSWER else None
