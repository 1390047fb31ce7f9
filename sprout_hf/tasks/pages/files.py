"""The files of votes and of corrections, in which each decision is saved at once."""

import json
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sprout_hf.data.corrections import CORRECTED, correction_row
from sprout_hf.data.records import as_text
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import staged_file
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS, Message, Row, message
from sprout_hf.utils.outputs import one_writer, require_writable

KEPT = "kept"  # this column tells a row that keeps the file's own answer from a skipped one, since both are blank


class _RowFile:
    """A JSONL file whose rows all have the `columns`. `flag` names it on the command line."""

    flag: str
    columns: tuple[str, ...]

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        require_writable(path)
        if path.suffix != ".jsonl":
            raise SproutError(f"--{self.flag} must end in .jsonl")
        self._read()

    def _is_row(self, row: Row) -> bool:
        return row.keys() >= set(self.columns)

    def _read(self) -> None:
        with as_sprout_error(f"{self.path} is no file of {self.flag}; choose another --{self.flag}"):
            content = self.path.read_bytes() if self.path.exists() else b""
            lines = [line for line in content.splitlines() if line.strip()]
            rows = [json.loads(line) for line in lines]
            if not all(map(self._is_row, rows)):
                raise ValueError("its rows have other columns")
        self._lines, self.rows = lines, rows

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Keep other writers out, and read the file again, since another server or an editor may have changed it."""
        with self._lock, as_sprout_error(f"cannot write {self.path}"):
            place = self.path.resolve()
            place.parent.mkdir(parents=True, exist_ok=True)
            with one_writer(place.with_name(f".{place.name}.lock"), self.path):
                self._read()
                yield
                self._read()

    def _replace(self, lines: list[bytes]) -> None:
        """Write the whole file at once, so that a full disk or a crash leaves it as it was."""
        place = self.path.resolve()  # a link stays a link
        with staged_file(place) as staging:
            staging.write_bytes(b"".join(line + b"\n" for line in lines))
            if place.exists():
                shutil.copymode(place, staging)

    def _append(self, row: Row) -> int:
        """Write `row` through to the disk, and return how many rows the file now holds."""
        with self._writing():
            self._replace([*self._lines, _as_line(row)])
        return len(self.rows)


def _as_line(row: Row) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode()


class Votes(_RowFile):
    """Preference pairs, for `sprout dpo`."""

    flag, columns = "votes", ("prompt", "chosen", "rejected")

    def _is_row(self, row: Row) -> bool:
        return all(isinstance(row.get(column), list) for column in self.columns)

    def add(self, prompt: list[Message], chosen: str, rejected: str) -> int:
        if not chosen.strip() or not rejected.strip() or chosen.strip() == rejected.strip():
            raise SproutError("only two different answers make a pair")
        sides = {"chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}
        return self._append({"prompt": prompt, **sides})


@dataclass(frozen=True)
class Decision:
    """What a file of corrections says of one prompt. A row that was skipped has no `answer`."""

    answer: str | None


class AlreadyDecided(SproutError):
    """A prompt's decision has changed since the page showed it."""


def prompt_key(correction: Row) -> str:
    return as_text([correction.get(name) for name in ("prompt", "system", *TEMPLATE_COLUMNS)])


class Corrections(_RowFile):
    """Corrected answers, for `sprout sft`. A row that was skipped has none."""

    flag, columns = "corrections", ("prompt", CORRECTED)

    def add(self, request: Row, shown: Row, answer: str | None, model: str) -> int:
        return self._append(correction_row(request, shown, answer, model))

    def decisions(self) -> dict[str, Decision]:
        """Return the decision on each prompt, by its `prompt_key`."""
        with self._lock:
            self._read()
            return _decisions_in(self.rows)

    def answers(self) -> list[str]:
        return [decision.answer for decision in self.decisions().values() if decision.answer]

    def decide(self, correction: Row, shown: Decision | None) -> None:
        """Make `correction` the only row of its prompt, if the decision in the file is still the one that was `shown`.

        Earlier rows have to leave the file, because training passes over a blank row and would take them.
        """
        key = prompt_key(correction)
        with self._writing():
            if _decisions_in(self.rows).get(key) != shown:
                raise AlreadyDecided("this row was decided in another tab, as you now see")
            others = [line for line, row in zip(self._lines, self.rows, strict=True) if prompt_key(row) != key]
            self._replace([*others, _as_line(correction)])


def _decisions_in(rows: list[Row]) -> dict[str, Decision]:
    """As in training, the last answer to a prompt counts, and a blank row does not undo it."""
    blank, answered = {}, {}
    for row in rows:
        answer = as_text(row[CORRECTED])
        if answer.strip():
            answered[prompt_key(row)] = Decision(answer)
        else:
            blank[prompt_key(row)] = Decision(row.get("expected") if row.get(KEPT) else None)
    return blank | answered
