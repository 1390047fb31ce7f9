"""Score predictions against reference answers: labels, JSON, tool calls or free text."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import regex
from scipy.optimize import linear_sum_assignment

from sprout_hf.data.answers import AnswerKind, as_calls, as_json, reference_of
from sprout_hf.data.records import Row
from sprout_hf.data.task import Task
from sprout_hf.scoring.intervals import Estimate, bootstrap, difference, padded_mean, proportion
from sprout_hf.storage import Json

# What tables call each score, in their order. A name that ends in / is a prefix.
SCORE_NAMES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "field_f1": "field F1",
    "field_precision": "  precision",
    "field_recall": "  recall",
    "json_equal": "JSON equal",
    "key_accuracy/": "  key ",
    "json_parses": "JSON parses",
    "calls_equal": "wholly right",
    "right_tool": "right tool",
    "argument_f1": "argument F1",
    "argument_precision": "  precision",
    "argument_recall": "  recall",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "token_f1": "token F1",
    "exact_match": "exact match",
}
CERTAIN_PERCENTAGES = (50, 75, 90)

_IS_RIGHT = {"labels": "accuracy", "json": "json_equal", "tool_calls": "calls_equal"}
_SHORT_ANSWER = 5  # words
_NO_LABEL = "(other)"
# A token is a word, or a single character of Japanese or Chinese, which are written without spaces. Unlike
# that of `re`, this module's \w has the vowel signs of scripts such as Hindi's.
_TOKEN = regex.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def kind_of(rows: Sequence[Row], task: Task) -> AnswerKind:
    """Return the kind of the rows' answers, which is labels if most of them are among the labels of `task`."""
    answers = [answer for answer in map(reference_of, rows) if answer]
    known = set(task.labels if task.kind == "labels" else ())
    if any(turn.get("tool_calls") for row in rows for turn in row["completion"][:1]):
        return AnswerKind("tool_calls")
    if 2 * sum(answer in known for answer in answers) > len(answers):
        return AnswerKind("labels", sorted(known.union(answers)))
    return AnswerKind.of(answers)


def main_score(kind: AnswerKind, answers: Sequence[str]) -> str:
    """Return the name of the score that models are compared by."""
    if kind.name == "text":
        return "exact_match" if all(len(answer.split()) <= _SHORT_ANSWER for answer in answers) else "rouge1"
    return "field_f1" if kind.name == "json" else _IS_RIGHT[kind.name]


def is_right(score: Json, kind: AnswerKind) -> bool:
    """Return whether the row with these scores is wholly right."""
    return score[_IS_RIGHT.get(kind.name, "exact_match")]


def score_predictions(
    predictions: Sequence[str],
    answers: Sequence[str | None],
    kind: AnswerKind,
    probabilities: Sequence[float | None] = (),
) -> tuple[Json, list[Json]]:
    """Return the `scores` of all rows, with the `confusion` of labels, and each row's own. An answer may be missing."""
    pairs = list(zip(predictions, answers, strict=True))
    rows = [score_answer(prediction, answer, kind) if answer else {} for prediction, answer in pairs]
    result: Json = {"scores": summarise(rows)}
    if kind.labels and (labelled := [pair for pair in pairs if pair[1]]):
        given, expected = zip(*labelled, strict=True)
        scores, result["confusion"] = score_labels(given, expected, kind.labels)
        result["scores"] |= scores
    if kind.name in _IS_RIGHT and probabilities and None not in probabilities:
        outcomes = [(own or 0, row[_IS_RIGHT[kind.name]]) for own, row in zip(probabilities, rows, strict=True) if row]
        result["scores"] |= _score_most_certain(outcomes)
    return result, rows


def score_answer(prediction: str, answer: str, kind: AnswerKind) -> Json:
    scores: Json = {"exact_match": prediction == answer}
    if kind.name == "labels":
        return scores | {"accuracy": kind.label_of(prediction) == answer}
    if kind.name == "json":
        return scores | _score_json(prediction, answer, kind.keys)
    if kind.name == "tool_calls":
        broken = [{"name": "", "arguments": {}}] * ("<tool_call>" in prediction)  # which is not the same as no call
        scores |= _score_calls(as_calls(prediction) or broken, as_calls(answer))
    if kind.name == "text" or not as_calls(answer):
        scores |= _rouge(prediction, answer) | {"token_f1": token_f1(prediction, answer)}
    return scores


def _rouge(prediction: str, answer: str) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import, and needed only for free text

    # On English this equals rouge-score's own tokenizer, which would drop every letter beyond a to z.
    tokenizer = SimpleNamespace(tokenize=lambda text: _TOKEN.findall(text.lower().replace("_", " ")))
    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=tokenizer).score(answer, prediction)
    return {name: float(score.fmeasure) for name, score in scores.items()}


def token_f1(prediction: str, answer: str) -> float:
    predicted, expected = (Counter(_TOKEN.findall(text.casefold())) for text in (prediction, answer))
    if not predicted or not expected:
        return float(prediction == answer)
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())


def _score_json(prediction: str, answer: str, keys: Sequence[str]) -> Json:
    parsed, expected = as_json(prediction), as_json(answer)
    if expected is None:  # such as "none", which has no fields
        return {"json_equal": prediction == answer} | _score_fields("field", parsed, None)
    scores = {"json_parses": parsed is not None, "json_equal": _canonical(parsed) == _canonical(expected)}
    for key, value in expected.items() if isinstance(expected, dict) else ():
        if key in keys:
            is_given = isinstance(parsed, dict) and key in parsed
            scores[f"key_accuracy/{key}"] = is_given and _canonical(dict(parsed or {})[key]) == _canonical(value)
    return scores | _score_fields("field", parsed, expected)


def _score_calls(predicted: list[Json], expected: list[Json]) -> Json:
    """Calls may come in any order, and an argument counts only under the right tool."""
    sides = [[{call["name"]: call["arguments"]} for call in calls] for calls in (predicted, expected)]
    return {
        "right_tool": sorted(call["name"] for call in predicted) == sorted(call["name"] for call in expected),
        "calls_equal": sorted(map(_canonical, predicted)) == sorted(map(_canonical, expected)),
    } | _score_fields("argument", *sides)


def _score_fields(name: str, predicted: object, expected: object) -> Json:
    """Return a row's own F1, and its counts of right, predicted and expected fields, which are pooled over rows."""
    counts = [_count_right(predicted, expected), _count_fields(predicted), _count_fields(expected)]
    return {f"{name}_counts": counts, f"{name}_f1": _pooled(np.array([counts]), "f1") if any(counts) else 1.0}


def _count_fields(value: object) -> int:
    """Count the values at any depth that are neither null nor empty text."""
    if isinstance(value, dict | list):
        return sum(map(_count_fields, value.values() if isinstance(value, dict) else value))
    return int(value is not None and value != "")


def _count_right(predicted: object, expected: object) -> int:
    """Count the fields that both have with one value. The items of two lists are paired in the way that fits best."""
    if isinstance(predicted, dict) and isinstance(expected, dict):
        return sum(_count_right(predicted.get(key), value) for key, value in expected.items())
    if isinstance(predicted, list) and isinstance(expected, list) and predicted and expected:
        right = np.array([[_count_right(one, other) for other in expected] for one in predicted])
        return int(right[linear_sum_assignment(right, maximize=True)].sum())
    return _count_fields(expected) if _canonical(predicted) == _canonical(expected) else 0


def _pooled(counts: np.ndarray, measure: str, rows: np.ndarray | slice = slice(None)) -> float:
    """Return the precision, recall or F1 of all fields of these `rows` together. With nothing to count, it is 0."""
    right, predicted, expected = counts[rows].sum(0).tolist()
    total = {"precision": predicted, "recall": expected, "f1": (predicted + expected) / 2}[measure]
    return right / total if total else 0.0


def _canonical(value: object) -> str:
    """Return one text for all values that are equal as JSON, where 1 equals 1.0 but neither equals true."""

    def number(text: str) -> float:
        return int(parsed) if (parsed := float(text)).is_integer() else parsed

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _score_most_certain(outcomes: list[tuple[float, bool]]) -> Json:
    """Return the share that is right among the rows with the highest probabilities, and the lowest of those."""
    ranked, scores = sorted(outcomes, key=lambda outcome: -outcome[0]), dict[str, object]()
    for percentage in CERTAIN_PERCENTAGES if outcomes else ():
        kept = ranked[: math.ceil(len(ranked) * percentage / 100)]
        scores[f"most_certain_{percentage}"] = proportion(is_right for _, is_right in kept)
        scores[f"threshold_{percentage}"] = kept[-1][0]
    return scores


def summarise(rows: Sequence[Json]) -> dict[str, Estimate | None]:
    """Return each score over the rows that have it: pooled for fields and arguments, and otherwise the mean."""
    estimates, pooled = dict[str, Estimate | None](), dict[str, Estimate | None]()
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        if name.endswith("_counts"):
            for measure in ("precision", "recall", "f1"):
                statistic = partial(_pooled, np.array(values), measure)
                pooled[name.replace("counts", measure)] = bootstrap(statistic, len(values))
        else:
            # As in Agresti and Coull's interval, two values are added at each end.
            estimates[name] = proportion(values) if isinstance(values[0], bool) else padded_mean(values, [0, 0, 1, 1])
    return estimates | pooled


def paired_difference(pairs: Sequence[tuple[Json, Json]], name: str) -> Estimate | None:
    """Return how far the score `name` of the second of each pair of rows lies above that of the first."""
    subject, _, measure = name.partition("_")
    key = f"{subject}_counts"
    if not (counted := [(first[key], second[key]) for first, second in pairs if key in first and key in second]):
        return difference((first.get(name), second.get(name)) for first, second in pairs)
    before, after = (partial(_pooled, np.array(counts), measure) for counts in zip(*counted, strict=True))
    return bootstrap(lambda rows: after(rows) - before(rows), len(counted), is_difference=True)


def score_labels(predictions: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> tuple[Json, Json]:
    """Return the scores that need all rows at once (macro F1 and the majority baseline), and the confusion matrix."""
    kind, size = AnswerKind("labels", list(labels)), len(labels) + 1
    indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    true, predicted = (
        np.array([indices.get(kind.label_of(text), size - 1) for text in texts]) for texts in (answers, predictions)
    )

    def macro_f1(rows: np.ndarray) -> float:
        hits = np.bincount(true[rows], true[rows] == predicted[rows], size)[:-1]
        mentions = np.bincount(np.r_[true[rows], predicted[rows]], minlength=size)[:-1]
        return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())

    is_majority = (true == np.bincount(true).argmax()).tolist()
    scores = {"macro_f1": bootstrap(macro_f1, len(true)), "majority_baseline": proportion(is_majority)}
    confusion = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
    by_label = zip(labels, confusion.tolist(), strict=False)
    return scores, {label: dict(zip([*labels, _NO_LABEL], counts, strict=True)) for label, counts in by_label}
