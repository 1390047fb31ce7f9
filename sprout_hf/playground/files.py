"""The files of votes and of corrections, to which each decision adds a row at once."""

import json
import os
import threading
from pathlib import Path

from sprout_hf.data.corrections import CORRECTED, correction_row
from sprout_hf.data.formats import message
from sprout_hf.data.records import Message, Row
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import require_writable


class _RowFile:
    """A JSONL file whose rows all have the `columns`. `flag` names it on the command line."""

    flag: str
    columns: tuple[str, ...]

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        require_writable(path)
        if path.suffix != ".jsonl":
            raise SproutError(f"--{self.flag} must end in .jsonl")
        with as_sprout_error(f"{path} is no file of {self.flag}; choose another --{self.flag}"):
            self.rows = (
                [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
            )
            if not all(map(self._is_row, self.rows)):
                raise ValueError("its rows have other columns")

    def _is_row(self, row: Row) -> bool:
        return row.keys() >= set(self.columns)

    def _append(self, row: Row) -> int:
        """Write `row` through to the disk, and return how many rows the file now holds."""
        with self._lock, as_sprout_error(f"cannot write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(0)
                lines = file.readlines()
                lacks_newline = bool(lines) and not lines[-1].endswith(b"\n")  # as an editor may leave it
                file.write(b"\n" * lacks_newline + json.dumps(row, ensure_ascii=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self.rows.append(row)
        return 1 + sum(bool(line.strip()) for line in lines)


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


class Corrections(_RowFile):
    """Corrected answers, for `sprout sft`. A row that was skipped has none."""

    flag, columns = "corrections", ("prompt", CORRECTED)

    def add(self, request: Row, shown: Row, answer: str | None, model: str) -> int:
        return self._append(correction_row(request, shown, answer, model))
