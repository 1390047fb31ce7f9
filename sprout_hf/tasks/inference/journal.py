"""The file from which a stopped prediction job resumes."""

import json
from collections.abc import Iterator
from pathlib import Path

from sprout_hf.errors import SproutError
from sprout_hf.storage import FORMAT_VERSION, Json, append_jsonl, sha256_of, write_text

_LONGEST_HEADER = 1 << 20  # bytes in the first line of a journal, beyond what the same settings would take


class Journal:
    """The results so far, from which a job resumes: a line of settings, then a JSON list for each chunk of rows.

    A server's answers cost money, so each also gets a line as soon as it arrives. If that line comes after the row's
    chunk, it replaces a refusal there. A job that ends with refusals adds the hash of the file that it has `written`.
    """

    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.rows = path, 0
        self.single_results: dict[int, Json] = {}  # results by row number, that no complete chunk holds yet
        self.refused: set[int] = set()  # the numbers of the rows to which a server has given no answer
        self._replacements: dict[int, Json] = {}
        self._header = json.dumps({"format_version": FORMAT_VERSION, "predicting": settings}) + "\n"
        if not path.exists():
            return
        with path.open("rb+") as file:
            changed = self._changed_settings(file.readline(_LONGEST_HEADER + len(self._header)))
            end = file.tell()
            while (line := file.readline()).endswith(b"\n") and b"\0" not in line:
                self._take(json.loads(line))
                end = file.tell()
            file.truncate(end)  # a killed process may have left the last line incomplete
        if changed and (self.rows or self.single_results.keys() - self.refused):
            raise SproutError(f"cannot resume {self.path}: {', '.join(changed)} changed; delete it to start again")
        if changed:  # it holds only refusals, which the new settings may well be meant to cure
            self.single_results, self.refused = {}, set()
            path.unlink()

    def add(self, entry: list[Json] | Json) -> None:
        """Save the results of the next chunk, a single `result` with its `row`, or the hash of a `written` file."""
        if not self.path.exists():
            write_text(self.path, self._header)
        append_jsonl(self.path, entry, sync=True)
        self._take(entry)

    def _take(self, entry: list[Json] | Json) -> None:
        if isinstance(entry, list):
            self.rows += len(entry)
            self.single_results = {row: result for row, result in self.single_results.items() if row >= self.rows}
        elif "row" in entry:
            row, result = entry["row"], entry["result"]
            results = self._replacements if row < self.rows else self.single_results
            results[row] = result
            if "refusal" in result:
                self.refused.add(row)
            else:
                self.refused.discard(row)

    def __iter__(self) -> Iterator[Json]:
        with self.path.open("rb") as file:
            results = (result for line in file if line.startswith(b"[") for result in json.loads(line))
            for row, result in enumerate(results):
                yield self._replacements.get(row, result)

    def _changed_settings(self, line: bytes) -> list[str]:
        try:
            saved = dict(json.loads(line)["predicting"])
        except (ValueError, KeyError, TypeError) as error:
            raise SproutError(
                f"{self.path} is in the way, and sprout-hf did not write it; move it, or choose another --out"
            ) from error
        settings = json.loads(self._header)["predicting"]
        return [name for name, value in settings.items() if saved.get(name) != value]


def has_written(journal: Path, out: Path) -> bool:
    """Return whether the job of this `journal` has written `out`, and nobody has changed that file since."""
    line = json.dumps({"written": sha256_of(out)}).encode() + b"\n"
    with journal.open("rb") as file:
        return line in file
