"""What the rows would score without a language model, and whether a model does better."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sprout_hf.data.answers import AnswerKind, as_calls, reference_of
from sprout_hf.data.records import Row
from sprout_hf.display import counted
from sprout_hf.scoring.answers import SCORE_NAMES, paired_difference, score_predictions
from sprout_hf.scoring.intervals import Estimate, format_estimate
from sprout_hf.storage import Json

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import Pipeline

FITTED_ROWS = 5000  # the most training rows that a baseline is fitted to

_FOLDS = 5
_PROMPT_CHARS = 2000
_MOST_WEIGHTS = 2_000_000  # of the classifier, which has one for each label and feature
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])")


def baseline_predictions(rows: Sequence[Row], training: Sequence[Row], kind: AnswerKind) -> dict[str, list[str]]:
    """Return each baseline's predictions for `rows`. They and the `training` rows are conversations in TRL's format."""
    answers = [answer for answer in map(reference_of, rows) if answer]
    if kind.name == "tool_calls":  # among the answers with the commonest tools, where all without a call count as one
        tools = {answer: [call["name"] for call in as_calls(answer)] for answer in answers}
        ((commonest, _),) = Counter(tuple(tools[answer]) for answer in answers).most_common(1)
        answers = [answer if commonest else "" for answer in answers if tuple(tools[answer]) == commonest]
    predictions = {"commonest answer": [Counter(answers).most_common(1)[0][0]] * len(rows)}
    if kind.name == "text":
        messages = [row["prompt"][-1]["content"].strip() for row in rows]
        start = os.path.commonprefix(messages)  # noqa: RUF071 - these are texts, not paths
        shared = re.match(r"(?s).*[.!?:]\s+", start)  # an instruction that all begin with
        messages = [text[shared.end() :] for text in messages] if shared and len(set(messages)) > 1 else messages
        predictions["first sentence"] = [_SENTENCE_END.split(text, maxsplit=1)[0] for text in messages]
    known = [(text, answer) for row in training if (text := _text_of(row)).strip() and (answer := reference_of(row))]
    if len({answer for _, answer in known}) > 1:
        predictions |= _fitted_predictions(list(map(_text_of, rows)), known, kind)
    return predictions


def _fitted_predictions(
    asked: Sequence[str], training: Sequence[tuple[str, str]], kind: AnswerKind
) -> dict[str, list[str]]:
    """Fit a classifier to labels. Any other answer is copied from the training row with the most similar prompt."""
    from sklearn.metrics import pairwise_distances_argmin  # scikit-learn is slow to import, and rarely needed

    texts, answers = zip(*training, strict=True)
    if 2 * sum(answer in kind.labels for answer in answers) > len(answers):
        with warnings.catch_warnings(action="ignore"):  # it warns where most labels have a single row
            return {"TF-IDF classifier": _classifier(answers).fit(texts, answers).predict(asked).tolist()}
    vectorizer = _vectorizer().fit(texts)
    nearest = pairwise_distances_argmin(vectorizer.transform(asked), vectorizer.transform(texts), metric="cosine")
    return {"nearest training row": [answers[index] for index in nearest]}


def _classifier(answers: Sequence[str]) -> "Pipeline":
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    return make_pipeline(_vectorizer(_MOST_WEIGHTS // len(set(answers))), LogisticRegression(C=100))


def _vectorizer(max_features: int | None = None) -> "TfidfVectorizer":
    """Return TF-IDF on character n-grams, which beat words on few rows, and need no spaces between words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=max_features)


def cross_validate(rows: Sequence[Row]) -> list[tuple[str, float]]:
    """Return each row's label, and the probability of its own, by a classifier that was fitted to other rows."""
    from sklearn.model_selection import KFold

    texts, answers = np.array(list(map(_text_of, rows)), object), np.array(list(map(reference_of, rows)), object)
    results = [(answer, 1.0) for answer in answers]
    for fitted, asked in (
        KFold(min(_FOLDS, len(rows)), shuffle=True, random_state=0).split(texts) if len(rows) > 1 else ()
    ):
        if len(set(answers[fitted])) > 1:
            with warnings.catch_warnings(action="ignore"):
                classifier = _classifier(list(answers)).fit(texts[fitted], answers[fitted])
            for row, probabilities in zip(asked, classifier.predict_proba(texts[asked]), strict=True):
                by_label = dict(zip(classifier.classes_, probabilities.tolist(), strict=True))
                results[row] = max(by_label, key=by_label.__getitem__), by_label.get(answers[row], 0.0)
    return results


def _text_of(row: Row) -> str:
    return "\n".join(turn["content"] for turn in row["prompt"] if turn["role"] != "system")[-_PROMPT_CHARS:]


def score_baselines(
    rows: Sequence[Row], training: Sequence[Row], kind: AnswerKind, model_scores: Sequence[Json], main_score: str
) -> list[Json]:
    """Return each baseline's `name` and `scores`, best first, and the `lead` of a model with these scores by row."""
    baselines = []
    for name, predictions in baseline_predictions(rows, training, kind).items():
        result, scores = score_predictions(predictions, list(map(reference_of, rows)), kind)
        lead = paired_difference(list(zip(scores, model_scores, strict=True)), main_score)
        baselines.append({"name": name, "scores": result["scores"], "lead": lead})
    return sorted(baselines, key=lambda baseline: -baseline["scores"][main_score]["value"])


def verdict(model: str, main_score: str, best: Json) -> str:
    """Return a sentence on whether `model` beats the `best` baseline by more than noise."""
    lead = best["lead"]
    points, low, high = (round(100 * value) for value in (lead["value"], lead["low"], lead["high"]))
    change = f"{'+' * (points >= 0)}{counted(points, 'point')} ({low:+} to {high:+})"
    return f"On {SCORE_NAMES[main_score]}, {model} {_standing(lead)} the best baseline, the {best['name']}: {change}."


def describe_held_out(held_out: Json) -> str:
    """Describe a run's score on its held-out rows, as its record has it."""
    score, baseline = held_out["score"], held_out["baseline"]
    own = f"{SCORE_NAMES[held_out['main_score']]} {format_estimate(score)} on {score['n']:,} held-out rows"
    own += " that a model labelled" if held_out.get("model_labelled") else ""
    return f"{own}, which {_standing(baseline['lead'])} the {baseline['name']} at {baseline['score']['value']:.0%}"


def _standing(lead: Estimate) -> str:
    return "beats" if lead["low"] > 0 else "may be no better than" if lead["value"] > 0 else "is no better than"
