"""Score sets of tags: each row's, and each tag's over all rows."""

from collections.abc import Sequence

import numpy as np

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, as_calls
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.scoring.intervals import Estimate, bootstrap
from sprout_hf.tasks.scoring.pooling import MEASURES, pooled_score, with_f1


def tags_of(answer: str, tag_sets: Sequence[TagSet]) -> set[str]:
    """Return all tags of an answer. Where several fields have tags, each is named with its field."""
    named = len(tag_sets) > 1
    return {f"{own.key}: {tag}" if named else tag for own in tag_sets for tag in own.in_answer(answer)}


def labels_of(answer: str, kind: AnswerKind) -> set[str]:
    """Return an answer's label, or its tags, or the tools that it calls. Other answers have none."""
    if kind.name == "labels":
        return {kind.label_of(answer) or answer} if answer else set()
    return tags_of(answer, kind.tags) | {call["name"] for call in as_calls(answer) if kind.name == "tool_calls"}


def tag_names(tag_sets: Sequence[TagSet]) -> set[str]:
    """Return every known tag, named as by `tags_of`."""
    named = len(tag_sets) > 1
    return {f"{own.key}: {tag}" if named else tag for own in tag_sets for tag in own.names}


def score_tags(prediction: str, answer: str, tag_sets: Sequence[TagSet]) -> Json:
    given, expected = tags_of(prediction, tag_sets), tags_of(answer, tag_sets)
    is_equal = bool(prediction) and given == expected  # no answer is not the same as an answer without tags
    return {"tags_equal": is_equal} | with_f1("tag", len(given & expected), len(given), len(expected))


def score_each_tag(
    predictions: Sequence[str], answers: Sequence[str], tag_sets: Sequence[TagSet]
) -> tuple[Estimate, dict[str, Json]]:
    """Return the macro F1, and the precision, recall, F1 and support of each tag, the commonest first."""
    given, expected = ([tags_of(text, tag_sets) for text in texts] for texts in (predictions, answers))
    # A model without a grammar may write anything. That lowers its micro F1, but gets no line of its own.
    names = sorted(tag_names(tag_sets).intersection(set().union(*given)).union(*expected))
    is_given, is_expected = (
        np.array([[name in row for name in names] for row in rows], bool).reshape(len(rows), len(names))
        for rows in (given, expected)
    )
    counts = np.stack([is_given & is_expected, is_given, is_expected], -1)  # by row and tag

    def macro_f1(rows: np.ndarray) -> float:
        right, made, wanted = counts[rows].sum(0).T
        occurs = made + wanted > 0
        return float((2 * right[occurs] / (made + wanted)[occurs]).mean()) if occurs.any() else 0.0

    table = {}
    for index in np.argsort(-is_expected.sum(0), kind="stable"):
        scores = {measure: pooled_score(counts[:, index], measure) for measure in MEASURES}
        table[names[index]] = scores | {"support": int(is_expected[:, index].sum())}
    return bootstrap(macro_f1, len(answers)), table
