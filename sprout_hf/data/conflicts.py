"""Find the prompts that have conflicting answers. This works on hashes, so the rows need not be kept in memory."""

import json
from collections.abc import Iterable

from sprout_hf.data.records import Record
from sprout_hf.storage import Json
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.sampling import text_hash

CONFLICTS_FILE = "conflicts.jsonl"


def prompt_and_answer(row: Row) -> tuple[int, int]:
    """Hash a row's prompt and its answer. In a labelled row, the label is the answer and all else is the prompt."""
    answer = "label" if "label" in row else "completion"
    asked = {name: value for name, value in row.items() if name != answer}
    return text_hash(json.dumps(asked)), text_hash(json.dumps(row[answer]))


class Conflicts:
    """Finds prompts with several answers. It keeps only hashes, and `describe` fetches their text afterwards."""

    def __init__(self) -> None:
        self.prompts: set[int] = set()
        self._first_answers: dict[int, int] = {}

    def add(self, prompt: int, answer: int) -> None:
        if self._first_answers.setdefault(prompt, answer) != answer:
            self.prompts.add(prompt)

    def describe(self, rows: Iterable[tuple[Record, Row]]) -> list[Json]:
        """List each conflicting prompt with its answers, how many rows give each, and where the first of those is."""
        if not self.prompts:
            return []
        conflicts: dict[int, tuple[str, dict[int, Json]]] = {}
        for record, row in rows:
            if "completion" not in row:
                continue
            prompt_hash, answer_hash = prompt_and_answer(row)
            if prompt_hash in self.prompts:
                _, answers = conflicts.setdefault(prompt_hash, (row["prompt"][-1]["content"], {}))
                last = row["completion"][-1]
                answer = row.get("label", last.get("tool_calls") or last["content"])
                first = {"answer": answer, "rows": 0, "file": record.file, "line": record.line}
                answers.setdefault(answer_hash, first)["rows"] += 1
        return [{"prompt": prompt, "answers": list(answers.values())} for prompt, answers in conflicts.values()]


def summarise_conflicts(conflicts: list[Json]) -> str:
    one, other, *_ = conflicts[0]["answers"]
    second = f"line {other['line']}" if one["file"] == other["file"] else f"{other['file']}, line {other['line']}"
    count = "1 prompt has" if len(conflicts) == 1 else f"{len(conflicts):,} prompts have"
    return (
        f"{count} conflicting answers (first: {one['file']}, line {one['line']} against {second}); "
        f"{CONFLICTS_FILE} in the output folder lists them"
    )
