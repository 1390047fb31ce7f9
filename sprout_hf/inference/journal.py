"""The file from which a stopped prediction job resumes."""

import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import FORMAT_VERSION, Json, write_text

_LONGEST_HEADER = 1 << 20  # bytes in the first line of a journal


class Journal:
    """The results so far, from which a job resumes: a line of settings, then a JSON list for each chunk of rows.

    A server's answers cost money, so each also gets a line as soon as it arrives.
    """

    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.rows, self._lock = path, 0, threading.Lock()
        self.single_results: dict[int, Json] = {}  # results by row number, that no complete chunk holds yet
        self._header = json.dumps({"format_version": FORMAT_VERSION, "predicting": settings}) + "\n"
        if not path.exists():
            return
        with path.open("rb+") as file:
            self._require_same(file.readline(_LONGEST_HEADER))
            end = file.tell()
            while (line := file.readline()).endswith(b"\n") and b"\0" not in line:
                self._take(json.loads(line))
                end = file.tell()
            file.truncate(end)  # a killed process may have left the last line incomplete

    def add(self, results: list[Json] | Json) -> None:
        """Save the results of the next chunk, or a single `result` with its `row`."""
        with self._lock:
            if not self.path.exists():
                write_text(self.path, self._header)
            with as_sprout_error(f"cannot write {self.path}"), self.path.open("ab") as file:
                file.write(json.dumps(results).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self._take(results)

    def _take(self, results: list[Json] | Json) -> None:
        if isinstance(results, dict):
            self.single_results[results["row"]] = results["result"]
        else:
            self.rows += len(results)
            self.single_results = {row: result for row, result in self.single_results.items() if row >= self.rows}

    def __iter__(self) -> Iterator[Json]:
        with self.path.open("rb") as file:
            for line in file:
                yield from json.loads(line) if line.startswith(b"[") else ()

    def _require_same(self, line: bytes) -> None:
        try:
            saved = dict(json.loads(line)["predicting"])
        except (ValueError, KeyError, TypeError) as error:
            raise SproutError(
                f"{self.path} is in the way, and sprout-hf did not write it; move it, or choose another --out"
            ) from error
        settings = json.loads(self._header)["predicting"]
        if changed := [name for name, value in settings.items() if saved.get(name) != value]:
            raise SproutError(f"cannot resume {self.path}: {', '.join(changed)} changed; delete it to start again")
