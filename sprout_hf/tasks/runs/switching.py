"""Compare a continued run with the model that it started from, and say whether to switch to it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.loading.models import DeviceOptions
from sprout_hf.runs.callback import RunContext
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, reference_of
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.runs.held_out import answer_rows, as_chats, rows_to_score
from sprout_hf.tasks.runs.trained_rows import EARLIER_VALIDATION_FILE, VALIDATION_FILE, load_rows
from sprout_hf.tasks.scoring.answers import SCORE_NAMES, kind_of, main_score, paired_difference, score_predictions
from sprout_hf.tasks.scoring.edits import inputs_of
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS, Estimate, format_estimate
from sprout_hf.tasks.scoring.tags import labels_of
from sprout_hf.tokenization.rows import Row
from sprout_hf.utils.display import counted, format_table, listed

_FILES = {"earlier": EARLIER_VALIDATION_FILE, "new": VALIDATION_FILE}
_FEWEST_LOST_ROWS = 3  # a label is forgotten if this many, and half, of the rows that had it right now miss it


def compare_with_start(run: RunContext, task: Task) -> Json | None:
    """Score the old and the new model on the earlier and the new held-out rows. Return None if there are none."""
    groups = {name: rows_to_score(as_chats(load_rows(run.args.folder / file))) for name, file in _FILES.items()}
    rows = [row for own in groups.values() for row in own]
    if not rows or not run.base:
        return None
    trainer = run.trainer
    with trainer.accelerator.autocast():
        new = answer_rows(LocalModel(trainer.model.eval(), trainer.processing_class, task), rows)
    old = answer_rows(LocalModel.load(run.base, DeviceOptions(str(run.args.device)), load_task(run.base)), rows)
    predictions = [[answer.prediction for answer in answers] for answers in (old, new)]

    kind = kind_of(rows, task)
    name = main_score(kind, [reference_of(row) or "" for row in rows])
    boundary = len(groups["earlier"])
    comparison: Json = {"main_score": name, "forgotten": _forgotten(rows, predictions, kind)}
    for group, part in {"earlier": slice(boundary), "new": slice(boundary, None), "all": slice(None)}.items():
        if rows[part]:
            comparison[group] = _compare(rows[part], [own[part] for own in predictions], kind, name)
    return comparison


def _compare(rows: Sequence[Row], predictions: Sequence[Sequence[str]], kind: AnswerKind, name: str) -> Json:
    answers, inputs = list(map(reference_of, rows)), inputs_of(rows)
    (old, old_rows), (new, new_rows) = (score_predictions(own, answers, kind, inputs=inputs) for own in predictions)
    change = paired_difference(list(zip(old_rows, new_rows, strict=True)), name)
    return {"old": old["scores"][name], "new": new["scores"][name], "change": change}


def _forgotten(rows: Sequence[Row], predictions: Sequence[Sequence[str]], kind: AnswerKind) -> list[str]:
    """Return the labels or tags that the old model found and the new one has forgotten, which a mean would hide."""
    expected = [labels_of(reference_of(row) or "", kind) for row in rows]
    old, new = (
        Counter(label for text, wanted in zip(own, expected, strict=True) for label in labels_of(text, kind) & wanted)
        for own in predictions
    )
    return sorted(label for label in old if old[label] - new[label] >= max(_FEWEST_LOST_ROWS, old[label] / 2))


def describe_comparison(comparison: Json, old: str, new: Path) -> list[str]:
    """Return the lines of a table of both models' scores, and a last one that says whether to switch."""
    groups = [group for group in _FILES if group in comparison]
    table = [[SCORE_NAMES[comparison["main_score"]]]]
    table[0] += [counted(comparison[group]["new"]["n"], f"{group} held-out row") for group in groups]
    for side, name in {"old": old, "new": str(new)}.items():
        table.append([name, *(format_estimate(comparison[group][side]) for group in groups)])
    return [*format_table(table).splitlines(), _advice(comparison, groups, old, str(new))]


def _advice(comparison: Json, groups: Sequence[str], old: str, new: str) -> str:
    change = comparison["all"]["change"]
    if change["n"] < FEWEST_ROWS:
        return f"These rows are too few to say whether to switch to {new}; evaluate both on a test file."
    sizeable = [group for group in groups if comparison[group]["change"]["n"] >= FEWEST_ROWS]
    worse = [group for group in sizeable if comparison[group]["change"]["high"] < 0]
    if worse:
        return f"Keep {old}: {new} is worse on the {worse[0]} rows, {_points(comparison[worse[0]]['change'])}."
    if comparison["forgotten"]:
        return f"Keep {old}: {new} has forgotten {listed(comparison['forgotten'])}; raise --earlier_rows."
    if change["value"] <= 0 and "new" not in sizeable:
        return f"Switch to {new} if it does better on new rows, of which too few were held out to tell."
    if change["value"] <= 0:
        return f"Keep {old}: over all these rows, {new} is no better, {_points(change)}."
    if change["low"] > 0:
        return f"Switch to {new}: over all these rows it is better, {_points(change)}."
    return f"Switch to {new}: it is ahead over all these rows, {_points(change)}, though that could be noise."


def _points(change: Estimate) -> str:
    value, low, high = (round(100 * own) for own in (change["value"], change["low"], change["high"]))
    return f"{value:+} points ({low:+} to {high:+})"
