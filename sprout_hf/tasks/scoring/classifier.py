"""Classify and compare texts by TF-IDF on character n-grams, which beat words on few rows and need no spaces."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tokenization.rows import Row

if TYPE_CHECKING:  # scikit-learn is slow to import, and most commands do not need it
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

_FOLDS = 5
_MOST_TAGS = 200
_PROMPT_CHARS = 2000
_MOST_WEIGHTS = 2_000_000  # of a classifier, which has one for each label and feature


def text_of(row: Row) -> str:
    """Return what a baseline reads of a row's prompt."""
    return "\n".join(turn["content"] for turn in row["prompt"] if turn["role"] != "system")[-_PROMPT_CHARS:]


class Classifier:
    """Gives the `asked` texts any labels that the `training` texts have. The features are computed only once."""

    def __init__(self, training: Sequence[str], asked: Sequence[str]) -> None:
        tf_idf = vectorizer()
        self._training, self._asked = tf_idf.fit_transform(training), tf_idf.transform(asked)
        self._commonest_features = np.argsort(-self._training.getnnz(axis=0), kind="stable")

    def predict(self, labels: dict[int, str], balanced: bool = False) -> list[str]:
        """Fit logistic regression to the `labels` of some training texts, by index, and return each asked text's."""
        counts = Counter(labels.values())
        if len(counts) == 1:
            return list(counts) * self._asked.shape[0]
        features = self._commonest_features[: _MOST_WEIGHTS // len(counts)]
        model = regression(balanced)
        with warnings.catch_warnings(action="ignore"):  # it warns where most labels have a single row
            model.fit(self._training[list(labels)][:, features], list(labels.values()))
        return model.predict(self._asked[:, features]).tolist()

    def predict_tags(self, tags: dict[int, list[str]]) -> list[list[str]]:
        """Like `predict` for sets of tags. Each of the commonest tags gets a classifier, against the rest."""
        predicted: list[list[str]] = [[] for _ in range(self._asked.shape[0])]
        for tag, _ in Counter(tag for own in tags.values() for tag in own).most_common(_MOST_TAGS):
            votes = self.predict({row: str(tag in own) for row, own in tags.items()}, balanced=True)
            for own, vote in zip(predicted, votes, strict=True):
                own += [tag] * (vote == "True")
        return predicted

    def nearest(self) -> list[int]:
        """Return the index of the most similar training text for each asked one."""
        from sklearn.metrics import pairwise_distances_argmin

        return pairwise_distances_argmin(self._asked, self._training, metric="cosine").tolist()


def cross_validate(rows: Sequence[Row]) -> list[tuple[str, float]]:
    """Return each row's label, and the probability of its own, by a classifier that was fitted to other rows."""
    from sklearn.model_selection import KFold
    from sklearn.pipeline import make_pipeline

    texts, answers = np.array(list(map(text_of, rows)), object), np.array(list(map(reference_of, rows)), object)
    results = [(answer, 1.0) for answer in answers]
    if len(rows) < 2:
        return results
    for fitted, asked in KFold(min(_FOLDS, len(rows)), shuffle=True, random_state=0).split(texts):
        if len(set(answers[fitted])) > 1:
            classifier = make_pipeline(vectorizer(_MOST_WEIGHTS // len(set(answers))), regression())
            with warnings.catch_warnings(action="ignore"):
                classifier.fit(texts[fitted], answers[fitted])
            for row, probabilities in zip(asked, classifier.predict_proba(texts[asked]), strict=True):
                by_label = dict(zip(classifier.classes_, probabilities.tolist(), strict=True))
                results[row] = max(by_label, key=by_label.__getitem__), by_label.get(answers[row], 0.0)
    return results


def regression(balanced: bool = False) -> "LogisticRegression":
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=100, class_weight="balanced" if balanced else None)


def vectorizer(max_features: int | None = None) -> "TfidfVectorizer":
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=max_features)
