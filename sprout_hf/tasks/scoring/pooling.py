"""Precision, recall and F1, from counts that are added up over the rows."""

import numpy as np

from sprout_hf.storage import Json

MEASURES = ("precision", "recall", "f1")


def with_f1(name: str, right: float, predicted: int, expected: int) -> Json:
    """Return a row's own F1, and its counts, which are pooled over rows."""
    total = predicted + expected
    return {f"{name}_counts": [right, predicted, expected], f"{name}_f1": 2 * right / total if total else 1.0}


def pooled_score(counts: np.ndarray, measure: str, rows: np.ndarray | slice = slice(None)) -> float:
    """Return the precision, recall or F1 of all fields of these `rows` together. With nothing to count, it is 0."""
    right, predicted, expected = counts[rows].sum(0).tolist()
    total = {"precision": predicted, "recall": expected, "f1": (predicted + expected) / 2}[measure]
    return right / total if total else 0.0
