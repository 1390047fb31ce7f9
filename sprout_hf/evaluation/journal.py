"""The predictions so far, from which a stopped job goes on: a line of its settings, then one for each chunk."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from sprout_hf.errors import SproutError, blame
from sprout_hf.storage import FORMAT_VERSION, Json, write_text

_LONGEST_HEADER = 1 << 20


class Journal:
    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.rows = path, 0
        self._header = json.dumps({"format_version": FORMAT_VERSION, "predicting": settings}) + "\n"
        if not path.exists():
            return
        with path.open("rb+") as file:
            self._require_same(file.readline(_LONGEST_HEADER))
            end = file.tell()
            while (line := file.readline()).endswith(b"]\n") and b"\0" not in line:
                self.rows, end = self.rows + len(json.loads(line)), file.tell()
            file.truncate(end)  # a kill may have torn the last line

    def add(self, results: list[Json]) -> None:
        if not self.path.exists():
            write_text(self.path, self._header)
        with blame(f"cannot write {self.path}"), self.path.open("ab") as file:
            file.write(json.dumps(results).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.rows += len(results)

    def __iter__(self) -> Iterator[Json]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from json.loads(line)

    def _require_same(self, line: bytes) -> None:
        try:
            saved = dict(json.loads(line)["predicting"])
        except (ValueError, KeyError, TypeError) as error:
            raise SproutError(f"{self.path} is in the way, and sprout-hf did not write it") from error
        if changed := [
            name for name, value in json.loads(self._header)["predicting"].items() if saved.get(name) != value
        ]:
            raise SproutError(f"cannot resume {self.path}: {', '.join(changed)} changed; delete it to start again")
