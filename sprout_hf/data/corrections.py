"""Corrections of a model's answers, and which of several answers to one prompt is trained.

A correction overrules any other answer, and a row's own answer overrules a teacher's prediction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from sprout_hf.data.exports import unguarded
from sprout_hf.data.formats import TEMPLATE_COLUMNS
from sprout_hf.data.holdout import loose_hash
from sprout_hf.data.records import Record, Row, UnusableRecord, as_text

CORRECTED = "corrected_answer"  # a file with this column holds corrections, and is read whatever `--columns` says


def correction_row(request: Row, shown: Row, answer: str | None, model: str) -> Row:
    """Return a row of a corrections file. The cells in `shown` are for people, and are not read back."""
    first, *rest = turns = request["prompt"]
    system, turns = ({"system": first["content"]}, rest) if first["role"] == "system" else ({}, turns)
    prompt = turns[0]["content"] if len(turns) == 1 else turns
    others = {name: request[name] for name in TEMPLATE_COLUMNS if request.get(name)}
    model = str(Path(model).resolve()) if Path(model).exists() else model
    return {"prompt": prompt, **shown, CORRECTED: answer, **system, **others, "model": model}


def read_correction(record: Row) -> Row:
    """Return a row of a corrections file under the standard names."""
    cells = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in record.items()}
    answer = as_text(cells[CORRECTED]).strip() or UnusableRecord(f"its {CORRECTED} is blank")
    return {name: cells[name] for name in ("prompt", "system", *TEMPLATE_COLUMNS) if name in cells} | {
        "completion": answer
    }


def dialogue_key(row: Row) -> int:
    """Hash a row's prompt without its system message, which `--system` or a model's default may have added."""
    return loose_hash([turn["content"] for turn in row.get("prompt", ()) if turn["role"] != "system"])


def _system_of(row: Row) -> str | None:
    return next((turn["content"].strip() for turn in row.get("prompt", ()) if turn["role"] == "system"), None)


class Precedence:
    """Decides among the training records of data that has corrections or predictions.

    Args:
        rows: Each usable record with its row.
        is_predicted: Says whether a record's answer is a model's.
        prompt_key: Gives rows that belong in one split the same hash.
        has_one_system: Whether `--system` replaces every row's own system message.
    """

    def __init__(
        self,
        rows: Iterable[tuple[Record, Row]],
        is_predicted: Callable[[Row], bool],
        prompt_key: Callable[[Row], int],
        has_one_system: bool,
    ) -> None:
        self._is_predicted, self._prompt_key, self._has_one_system = is_predicted, prompt_key, has_one_system
        self.corrected_model: str | None = None
        self._labelled, self._has_teacher = set[int](), False
        self._corrections = defaultdict[int, list[tuple[str | None, str, int]]](list)  # system message, file and line
        for record, row in rows:
            if CORRECTED in (cells := cast(Row, record.value)):
                self._corrections[dialogue_key(row)].append((_system_of(row), record.file, record.line))
                self.corrected_model = as_text(cells.get("model")) or self.corrected_model
            elif is_predicted(cells):
                self._has_teacher = True
            else:
                self._labelled.add(prompt_key(row))

    def is_only_trained(self, row: Row) -> bool:
        """Return whether a row is never held out. Beside a teacher's rows, only prompts that were labelled are."""
        return self._has_teacher and bool(self._labelled) and self._prompt_key(row) not in self._labelled

    def require_standing(self, record: Record, row: Row) -> None:
        """Refuse a record whose answer is overruled. Of several corrections, the last counts."""
        system = None if self._has_one_system else _system_of(row)
        candidates = self._corrections.get(dialogue_key(row), ()) if self._corrections else ()
        places = [(file, line) for own, file, line in candidates if None in (own, system) or own == system]
        if places and places[-1] != (record.file, record.line):
            raise UnusableRecord("{}, line {} corrects it".format(*places[-1]), "overruled")
        if (
            self._has_teacher
            and self._is_predicted(cast(Row, record.value))
            and self._prompt_key(row) in self._labelled
        ):
            raise UnusableRecord("a labelled row has the same prompt as this prediction", "overruled")
