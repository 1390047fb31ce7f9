"""Compare the entries that two models have in a report, row by row."""

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind
from sprout_hf.tasks.scoring.answers import paired_difference, score_answer


def differences(first: Json, second: Json) -> Json:
    """Compare two models row by row, in each score that single rows have."""
    before = {sample["row"]: sample["score"] for sample in first["samples"] if "row" in sample}
    pairs = [(before[sample["row"]], sample["score"]) for sample in second["samples"] if sample.get("row") in before]
    estimates = {name: paired_difference(pairs, name) for name in second["scores"]}
    return {name: estimate for name, estimate in estimates.items() if estimate}


def differing_rows(local: Json, served: Json) -> Json:
    """Return the rows on which two models answer differently. JSON is compared by value, as servers rewrite calls."""
    before = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in local["samples"]}
    after = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in served["samples"]}
    scores = {row: score_answer(after[row], before[row], AnswerKind("json")) for row in after if row in before}
    return {"rows": [row for row, score in scores.items() if not score["json_equal"]], "of": len(scores)}
