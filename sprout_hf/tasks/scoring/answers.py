"""Score predictions against reference answers: labels, tags, JSON, tool calls or free text.

A new score needs its name in `SCORE_NAMES`, and a row's value in `score_answer`: true or false, or from 0 to 1.
Its mean and interval, the baselines, the differences between models and the report all follow from those.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np

from sprout_hf.data.cells import cell_text
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, as_calls, could_be_a_label, reference_of
from sprout_hf.tasks.definition.tags import as_trained
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.definition.words import count_words
from sprout_hf.tasks.scoring.edits import are_edits, count_edits, inputs_of
from sprout_hf.tasks.scoring.fields import count_fields, find_sets, find_usual_values, lopsided_value, stated_sets
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS, Estimate, bootstrap, difference, padded_mean, proportion
from sprout_hf.tasks.scoring.labels import score_labels
from sprout_hf.tasks.scoring.pooling import MEASURES, pooled_score, with_f1
from sprout_hf.tasks.scoring.structures import score_calls, score_json
from sprout_hf.tasks.scoring.tags import score_each_tag, score_tags
from sprout_hf.tasks.scoring.texts import is_same_number, rouge, token_f1
from sprout_hf.tokenization.rows import Row, as_json

# What tables call each score, in their order. A name that ends in / is a prefix.
SCORE_NAMES = {
    "minority_f1": "minority F1",
    "minority_precision": "  precision",
    "minority_recall": "  recall",
    "accuracy": "accuracy",
    "field_f1": "field F1",
    "field_precision": "  precision",
    "field_recall": "  recall",
    "tag_f1": "tag F1",
    "tag_precision": "  precision",
    "tag_recall": "  recall",
    "macro_f1": "macro F1",
    "tags_equal": "all tags right",
    "json_equal": "JSON equal",
    "key_accuracy/": "  key ",
    "json_parses": "JSON parses",
    "calls_equal": "wholly right",
    "call_f1": "call F1",
    "call_precision": "  precision",
    "call_recall": "  recall",
    "right_tool": "right tool",
    "argument_f1": "argument F1",
    "argument_precision": "  precision",
    "argument_recall": "  recall",
    "edit_f1": "edit F1",
    "edit_precision": "  precision",
    "edit_recall": "  recall",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "token_f1": "token F1",
    "exact_match": "exact match",
}
CERTAIN_PERCENTAGES = (50, 75, 90)

_IS_RIGHT = {"labels": "accuracy", "tags": "tags_equal", "json": "json_equal", "tool_calls": "calls_equal"}
_SHORT_ANSWER = 5  # words
_COMPARED_ANSWERS = 20


def kind_of(rows: Sequence[Row], task: Task) -> AnswerKind:
    """Return the kind of the rows' answers, with what their scores need to know of them all."""
    rows = [row for row in rows if reference_of(row)]
    answers = [str(reference_of(row)) for row in rows]
    prompts = [row["prompt"][-1]["content"] for row in rows]
    spellings = list(map(cell_text, answers))
    majority = lopsided_value(spellings, len(answers)) if len(set(spellings)) > 1 else None
    if majority:
        majority = answers[spellings.index(majority)]
    if any(row["completion"][0].get("tool_calls") for row in rows):
        calls = [{call["name"]: call["arguments"] for call in as_calls(answer)} for answer in answers]
        schemas = argument_schemas([*task.tools, *(rows[0].get("tools") or ())])
        sets = find_sets(calls, prompts) | stated_sets({"properties": schemas})
        return AnswerKind("tool_calls", sets=sets, majority=majority if as_calls(majority or "") else None)

    if task.tags and task.tags[0].is_text:
        return AnswerKind("tags", tags=task.tags)
    if task.kind == "labels":
        # A label that is spelt in another way, such as 1.0 for 1, is the trained one.
        trained = {cell_text(label): label for label in task.labels}
        labels = [answer if answer in task.labels else trained.get(cell_text(answer), answer) for answer in answers]
        is_known = [label in task.labels if task.labels else could_be_a_label(label) for label in labels]
        if 2 * sum(is_known) > len(labels):
            return AnswerKind("labels", sorted({*task.labels, *labels}), majority=majority)

    kind = AnswerKind.of(answers)
    if kind.name == "json":
        values = [as_json(as_trained(answer, task.tags, as_lists=True)) for answer in answers]
        sets = (
            find_sets(values, prompts) | stated_sets(task.schema) | {(own.key,) if own.key else () for own in task.tags}
        )
        kind = replace(kind, sets=sets, tags=task.tags, from_columns="+" in task.columns.get("completion", ""))
        return replace(kind, usual_values=find_usual_values(values, kind))
    is_long_text = kind.name == "text" and not _are_short(answers)
    return replace(kind, majority=majority, are_edits=is_long_text and are_edits(inputs_of(rows), answers))


def _are_short(answers: Sequence[str]) -> bool:
    return all(count_words(answer) <= _SHORT_ANSWER for answer in answers)


def main_score(kind: AnswerKind, answers: Sequence[str]) -> str:
    """Return the name of the score that models are compared by. A model that has learnt nothing does badly on it."""
    if kind.tags and kind.tags[0].key is None:
        return "tag_f1"
    if kind.name == "json":
        return "field_f1" if _fields_tell_answers_apart(answers, kind) else "json_equal"
    if kind.are_edits:
        return "edit_f1"
    if kind.majority:
        return "minority_f1"
    if kind.name == "tool_calls":
        return "calls_equal" if all(map(as_calls, answers)) else "call_f1"
    if kind.name == "labels":
        return "accuracy"
    return "exact_match" if _are_short(answers) or _follow_a_template(answers) else "rougeL"


def _fields_tell_answers_apart(answers: Sequence[str], kind: AnswerKind) -> bool:
    """Return whether the answers have fields, and always giving the commonest answer would get few of them right."""
    if not any(count_fields(as_json(answer), kind) for answer in answers):
        return False
    ((commonest, _),) = Counter(answers).most_common(1)
    counts = [score_json(commonest, answer, kind)["field_counts"] for answer in answers[:: 1 + len(answers) // 500]]
    return len(answers) < FEWEST_ROWS or pooled_score(np.array(counts), "f1") < 2 / 3


def _follow_a_template(answers: Sequence[str]) -> bool:
    """Return whether the answers share most of their words, so that any of them would score well as another."""
    distinct = list(dict.fromkeys(answers))[:_COMPARED_ANSWERS]
    overlaps = [rouge(one, other)["rougeL"] for one, other in pairwise(distinct)]
    return bool(overlaps) and median(overlaps) > 0.5


def is_right(score: Json, kind: AnswerKind) -> bool:
    """Return whether the row with these scores is wholly right."""
    return score[_IS_RIGHT.get(kind.name, "exact_match")]


def score_predictions(
    predictions: Sequence[str],
    answers: Sequence[str | None],
    kind: AnswerKind,
    probabilities: Sequence[float | None] = (),
    inputs: Sequence[str] = (),
) -> tuple[Json, list[Json]]:
    """Return the `scores` of all rows, with any `confusion` or `tags`, and each row's own. An answer may be missing."""
    pairs = list(zip(predictions, answers, strict=True))
    rows = []
    for (prediction, answer), source in zip(pairs, inputs or [""] * len(pairs), strict=True):
        rows.append(score_answer(prediction, answer, kind, source) if answer else {})
    result: Json = {"scores": summarise(rows), "wholly_right": sum(is_right(row, kind) for row in rows if row)}
    labelled = [(prediction, answer) for prediction, answer in pairs if answer]
    if kind.labels and labelled:
        given, expected = zip(*labelled, strict=True)
        scores, result["confusion"] = score_labels(given, expected, kind.labels)
        result["scores"] |= scores
    if kind.tags and labelled:
        given, expected = zip(*labelled, strict=True)
        result["scores"]["macro_f1"], result["tags"] = score_each_tag(given, expected, kind.tags)
    if kind.name in _IS_RIGHT and probabilities and None not in probabilities:
        outcomes = [(own or 0, row[_IS_RIGHT[kind.name]]) for own, row in zip(probabilities, rows, strict=True) if row]
        result["scores"] |= _score_most_certain(outcomes)
    return result, rows


def score_answer(prediction: str, answer: str, kind: AnswerKind, source: str = "") -> Json:
    """Return one row's scores. `source` is its input, which only the score of edits needs."""
    is_exact = prediction == answer or (kind.name == "text" and is_same_number(prediction, answer))
    scores: Json = {"exact_match": is_exact}
    if kind.name == "labels":
        scores["accuracy"] = kind.label_of(prediction) == (kind.label_of(answer) or answer)
    elif kind.name == "json":
        scores |= score_json(prediction, answer, kind)
    elif kind.name == "tool_calls":
        scores |= score_calls(prediction, answer, kind)
    if kind.name == "text" or (kind.name == "tool_calls" and not as_calls(answer)):
        scores |= rouge(prediction, answer) | {"token_f1": token_f1(prediction, answer)}
    if kind.tags:
        scores |= score_tags(prediction, answer, kind.tags)

    if kind.are_edits:
        scores |= with_f1("edit", *count_edits(source, prediction, answer))
    elif kind.majority:
        majority = kind.label_of(kind.majority) or kind.majority
        is_given, is_expected = ((kind.label_of(text) or text) != majority for text in (prediction, answer))
        if is_right(scores, kind):
            credit = 1
        elif kind.name == "text":
            credit = scores["rougeL"]
        else:
            credit = 0
        scores |= with_f1("minority", credit * is_given * is_expected, int(is_given), int(is_expected))
    return scores


def _score_most_certain(outcomes: list[tuple[float, bool]]) -> Json:
    """Return the share that is right among the rows with the highest probabilities, and the lowest of those."""
    if not outcomes:
        return {}
    ranked = sorted(outcomes, key=lambda outcome: -outcome[0])
    scores: Json = {}
    for percentage in CERTAIN_PERCENTAGES:
        kept = ranked[: math.ceil(len(ranked) * percentage / 100)]
        scores[f"most_certain_{percentage}"] = proportion(is_right for _, is_right in kept)
        scores[f"threshold_{percentage}"] = kept[-1][0]
    return scores


def summarise(rows: Sequence[Json]) -> dict[str, Estimate | None]:
    """Return each score over the rows that have it: pooled where the rows have counts, and otherwise the mean."""
    estimates: dict[str, Estimate | None] = {}
    pooled: dict[str, Estimate | None] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        if name.endswith("_counts"):
            for measure in MEASURES:
                statistic = partial(pooled_score, np.array(values), measure)
                pooled[name.replace("counts", measure)] = bootstrap(statistic, len(values))
        elif isinstance(values[0], bool):
            estimates[name] = proportion(values)
        else:
            # As in Agresti and Coull's interval, two values are added at each end.
            estimates[name] = padded_mean(values, [0, 0, 1, 1])
    return estimates | pooled


def paired_difference(pairs: Sequence[tuple[Json, Json]], name: str) -> Estimate | None:
    """Return how far the score `name` of the second of each pair of rows lies above that of the first."""
    subject, _, measure = name.partition("_")
    key = f"{subject}_counts"
    counted = [(first[key], second[key]) for first, second in pairs if key in first and key in second]
    if measure not in MEASURES or not counted:
        return difference((first.get(name), second.get(name)) for first, second in pairs)
    before, after = (partial(pooled_score, np.array(counts), measure) for counts in zip(*counted, strict=True))
    return bootstrap(lambda rows: after(rows) - before(rows), len(counted), is_difference=True)
