"""The scores of labels that need all rows at once."""

from collections.abc import Sequence

import numpy as np

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind
from sprout_hf.tasks.scoring.intervals import bootstrap, proportion

_NO_LABEL = "(other)"


def score_labels(predictions: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> tuple[Json, Json]:
    """Return the scores that need all rows at once (macro F1 and the majority baseline), and the confusion matrix."""
    kind, size = AnswerKind("labels", list(labels)), len(labels) + 1
    indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    true = np.array([indices.get(kind.label_of(text), size - 1) for text in answers])
    predicted = np.array([indices.get(kind.label_of(text), size - 1) for text in predictions])

    def macro_f1(rows: np.ndarray) -> float:
        # The bootstrap calls this a thousand times, for which scikit-learn's `f1_score` is too slow.
        hits = np.bincount(true[rows], true[rows] == predicted[rows], size)[:-1]
        mentions = np.bincount(np.r_[true[rows], predicted[rows]], minlength=size)[:-1]
        return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())

    is_majority = (true == np.bincount(true).argmax()).tolist()
    scores = {"macro_f1": bootstrap(macro_f1, len(true)), "majority_baseline": proportion(is_majority)}
    confusion = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
    by_label = zip(labels, confusion.tolist(), strict=False)
    return scores, {label: dict(zip([*labels, _NO_LABEL], counts, strict=True)) for label, counts in by_label}
