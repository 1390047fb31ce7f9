"""Find the test rows that differ from a training row only in another column, a number or a word or two."""

from collections.abc import Sequence
from itertools import pairwise

from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.words import WORD
from sprout_hf.tasks.scoring.edits import inputs_of
from sprout_hf.tokenization.rows import Row, each_turn

_SIMILARITY = 0.9  # the cosine between two sets of words and pairs of words


def count_near_copies(rows: Sequence[Row], training: Sequence[Row]) -> int:
    """Return how many of the `rows` have an input that is nearly that of a `training` row."""
    from sklearn.feature_extraction.text import HashingVectorizer  # scikit-learn is slow to import
    from sklearn.metrics import pairwise_distances_argmin_min

    turns = [turn for row in training for turn in each_turn(row)]
    if not rows or not turns:
        return 0
    both = [*rows, *turns]
    vectors = HashingVectorizer(analyzer=_terms, binary=True).transform(zip(inputs_of(both), both, strict=True))
    _, distances = pairwise_distances_argmin_min(vectors[: len(rows)], vectors[len(rows) :], metric="cosine")
    return int((distances <= 1 - _SIMILARITY).sum())


def _terms(item: tuple[str, Row]) -> list[str]:
    """Return an input's words and their pairs. Its numbers count only if the answer has any, and may depend on them."""
    text, row = item
    words = WORD.findall(text.casefold())
    if not any(map(str.isdigit, reference_of(row) or "")):
        words = [word for word in words if not word.isdigit()] or words
    return words + [" ".join(pair) for pair in pairwise(words)]
