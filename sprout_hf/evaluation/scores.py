"""A model's answers against the data's own."""

import json
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sprout_hf.data.answers import AnswerKind, as_json
from sprout_hf.evaluation.intervals import Estimate, bootstrap, bounded_mean, proportion
from sprout_hf.storage import Json

NO_LABEL = "(other)"
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # these scripts have no spaces


def token_f1(prediction: str, answer: str) -> float:
    predicted, expected = (Counter(_TOKEN.findall(text.casefold())) for text in (prediction, answer))
    if not predicted or not expected:
        return float(prediction == answer)
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())


def score_answer(prediction: str, answer: str, kind: AnswerKind) -> dict[str, bool | float]:
    scores = {"exact_match": prediction == answer, "token_f1": token_f1(prediction, answer)}
    if kind.name == "labels":
        scores["accuracy"] = kind.label_of(prediction) == answer
    if kind.name == "json" and (expected := as_json(answer)) is not None:
        found = as_json(prediction)
        scores |= {"json_parses": found is not None, "json_equal": _same(found, expected)}
        wanted = {key: own for key, own in expected.items() if key in kind.keys} if isinstance(expected, dict) else {}
        for key, value in wanted.items():
            scores[f"key_accuracy/{key}"] = isinstance(found, dict) and key in found and _same(found[key], value)
    return scores


def summarise(rows: Sequence[Json]) -> dict[str, Estimate | None]:
    """Of scores from 0 to 1. A row may lack some."""
    columns = {name: [row[name] for row in rows if name in row] for name in dict.fromkeys(k for r in rows for k in r)}
    return {name: proportion(own) if isinstance(own[0], bool) else bounded_mean(own) for name, own in columns.items()}


def score_labels(predictions: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> tuple[Json, Json]:
    """The scores that no single row has, and how often each label got each prediction."""
    kind, size = AnswerKind("labels", list(labels)), len(labels) + 1
    places: dict[str | None, int] = {label: place for place, label in enumerate(labels)}
    true, found = (
        np.array([places.get(kind.label_of(text), size - 1) for text in own]) for own in (answers, predictions)
    )

    def macro_f1(rows: np.ndarray) -> float:
        hits = np.bincount(true[rows], true[rows] == found[rows], size)[:-1]
        mentions = np.bincount(np.r_[true[rows], found[rows]], minlength=size)[:-1]
        return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())

    commonest = np.bincount(true).argmax()
    scores = {"macro_f1": bootstrap(macro_f1, len(true)), "majority_baseline": proportion((true == commonest).tolist())}
    confusion = np.bincount(true * size + found, minlength=size**2).reshape(size, size)
    counts = zip(labels, confusion.tolist(), strict=False)
    return scores, {label: dict(zip([*labels, NO_LABEL], own, strict=True)) for label, own in counts}


def _same(one: object, other: object) -> bool:
    """As JSON has it: 1 is 1.0, and neither is true."""

    def plain(value: object) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_float=_whole), sort_keys=True)

    return plain(one) == plain(other)


def _whole(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value
