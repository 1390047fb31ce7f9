"""Corrections of a model's answers, and which of several answers to one prompt is trained.

A correction overrules any other answer, and a row's own answer overrules a teacher's prediction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from sprout_hf.data.exports import unguarded
from sprout_hf.data.records import Record, as_text
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS, Row, UnusableRecord
from sprout_hf.utils.sampling import loose_hash

Setting = tuple[str | None, list[str] | None]  # a system message and the names of tools; None matches any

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
    answer = as_text(cells[CORRECTED]).strip() or UnusableRecord(f"its {CORRECTED} is blank", "undecided")
    request = {name: cells[name] for name in ("prompt", "system", *TEMPLATE_COLUMNS) if name in cells}
    return request | {"completion": answer}


def dialogue_key(row: Row) -> int:
    """Hash a row's prompt without its system message, which `--system` or a model's default may have added."""
    turns = [turn["content"] for turn in row.get("prompt", ()) if turn["role"] != "system"]
    return loose_hash([*turns, as_text(row.get("documents"))])


def _setting_of(row: Row) -> Setting:
    system = next((turn["content"].strip() for turn in row.get("prompt", ()) if turn["role"] == "system"), None)
    functions = [tool.get("function", tool) for tool in row.get("tools") or ()]
    names = {str(function.get("name")) for function in functions if isinstance(function, dict)}
    return system, sorted(names) or None


class Precedence:
    """Decides among the training records of data that has corrections or predictions.

    Args:
        rows: Each usable record with its row.
        is_predicted: Says whether a record's answer is a model's.
        prompt_key: Gives rows that belong in one split the same hash.
        with_system_and_tools: Gives a row the system message and tools that the user has stated.
    """

    def __init__(
        self,
        rows: Iterable[tuple[Record, Row]],
        is_predicted: Callable[[Row], bool],
        prompt_key: Callable[[Row], int],
        with_system_and_tools: Callable[[Row], Row],
    ) -> None:
        self._is_predicted, self._prompt_key, self._with_system_and_tools = (
            is_predicted,
            prompt_key,
            with_system_and_tools,
        )
        self.corrected_model: str | None = None
        self._labelled, self._has_teacher = set[int](), False
        self._corrections = defaultdict[int, list[tuple[Setting, str, int]]](list)  # with their file and line
        for record, row in rows:
            cells = cast(Row, record.value)
            if CORRECTED in cells:
                self._corrections[dialogue_key(row)].append(
                    (_setting_of(with_system_and_tools(row)), record.file, record.line)
                )
                self.corrected_model = as_text(cells.get("model")) or self.corrected_model
            elif is_predicted(cells):
                self._has_teacher = True
            else:
                self._labelled.add(prompt_key(row))

    @property
    def has_only_predictions(self) -> bool:
        return self._has_teacher and not self._labelled

    def is_never_held_out(self, row: Row) -> bool:
        """If some rows were labelled by a teacher, only rows that a person labelled are held out."""
        return self._has_teacher and bool(self._labelled) and self._prompt_key(row) not in self._labelled

    def refuse_if_overruled(self, record: Record, row: Row) -> None:
        """Refuse a record whose answer is overruled. Of several corrections, the last counts."""
        if self._corrections:
            setting = _setting_of(self._with_system_and_tools(row))
            corrections = self._corrections.get(dialogue_key(row), ())
            places = [(file, line) for other, file, line in corrections if _settings_match(setting, other)]
            if places and places[-1] != (record.file, record.line):
                file, line = places[-1]
                raise UnusableRecord(f"{file}, line {line} corrects it", "overruled")
        is_predicted = self._has_teacher and self._is_predicted(cast(Row, record.value))
        if is_predicted and self._prompt_key(row) in self._labelled:
            raise UnusableRecord("a labelled row has the same prompt as this prediction", "overruled")


def _settings_match(one: Setting, other: Setting) -> bool:
    return all(first is None or second is None or first == second for first, second in zip(one, other, strict=True))
