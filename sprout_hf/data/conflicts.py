"""Prompts that the data answers in more than one way. Their rows are all kept, so the commonest answer wins."""

import json
from collections.abc import Iterable

from sprout_hf.data.holdout import text_hash
from sprout_hf.data.records import Record, Row
from sprout_hf.storage import Json

CONFLICTS_FILE = "conflicts.jsonl"


def prompt_and_answer(row: Row) -> tuple[int, int]:
    """Hash what a row asks and what it answers. An unpaired preference asks about its completion, too."""
    answer = "label" if "label" in row else "completion"
    asked = {name: value for name, value in row.items() if name != answer}
    return text_hash(json.dumps(asked)), text_hash(json.dumps(row[answer]))


class Conflicts:
    """Only hashes are kept while the data is read. The text of the few conflicts is fetched afterwards."""

    def __init__(self) -> None:
        self.prompts: set[int] = set()
        self._first_answers: dict[int, int] = {}

    def add(self, prompt: int, answer: int) -> None:
        if self._first_answers.setdefault(prompt, answer) != answer:
            self.prompts.add(prompt)

    def describe(self, rows: Iterable[tuple[Record, Row]]) -> list[Json]:
        """List each conflicting prompt with its answers, how many rows give each, and where the first of those is."""
        found: dict[int, tuple[str, dict[int, Json]]] = {}
        for record, row in rows if self.prompts else ():
            if "completion" in row and (hashes := prompt_and_answer(row))[0] in self.prompts:
                _, answers = found.setdefault(hashes[0], (row["prompt"][-1]["content"], {}))
                last = row["completion"][-1]
                answer = row.get("label", last.get("tool_calls") or last["content"])
                first = {"answer": answer, "rows": 0, "file": record.file, "line": record.line}
                answers.setdefault(hashes[1], first)["rows"] += 1
        return [{"prompt": prompt, "answers": list(answers.values())} for prompt, answers in found.values()]


def summarise_conflicts(conflicts: list[Json]) -> str:
    one, other, *_ = conflicts[0]["answers"]
    second = f"line {other['line']}" if one["file"] == other["file"] else f"{other['file']}, line {other['line']}"
    count = "1 prompt has" if len(conflicts) == 1 else f"{len(conflicts):,} prompts have"
    return (
        f"{count} conflicting answers (first: {one['file']}, line {one['line']} against {second}); "
        f"{CONFLICTS_FILE} in the output folder lists them"
    )
