"""Score JSON and tool calls, as a whole and field by field."""

from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, as_calls
from sprout_hf.tasks.definition.tags import as_trained
from sprout_hf.tasks.scoring.fields import canonical, comparable, count_fields, count_right, without_usual
from sprout_hf.tasks.scoring.pooling import with_f1
from sprout_hf.tokenization.rows import as_json


def comparable_json(text: str, kind: AnswerKind) -> object:
    """Parse an answer, with any tags as lists. Return None if it is not JSON."""
    return comparable(as_json(text) and as_json(as_trained(text, kind.tags, as_lists=True)), kind)


def score_json(prediction: str, answer: str, kind: AnswerKind) -> Json:
    parsed, expected = (comparable_json(text, kind) for text in (prediction, answer))
    if expected is None:  # such as "none", which has no fields
        return {"json_equal": prediction == answer} | _score_fields("field", parsed, None, kind)
    scores = {"json_parses": parsed is not None, "json_equal": canonical(parsed) == canonical(expected)}
    given = parsed if isinstance(parsed, dict) else {}
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key in kind.keys:
                scores[f"key_accuracy/{key}"] = key in given and canonical(given[key]) == canonical(value)
    return scores | _score_fields("field", parsed, expected, kind)


def score_calls(prediction: str, answer: str, kind: AnswerKind) -> Json:
    """Calls may come in any order, and an argument counts only under the right tool."""
    predicted, expected = as_calls(prediction), as_calls(answer)
    if not predicted and ("<tool_call>" in prediction or not prediction):
        # A broken call, or no answer, is not the same as an answer in words.
        predicted = [{"name": "", "arguments": {}}]
    made = [comparable({call["name"]: call["arguments"]}, kind) for call in predicted]
    wanted = [comparable({call["name"]: call["arguments"]}, kind) for call in expected]
    right = Counter(map(canonical, made)) & Counter(map(canonical, wanted))

    right_by_pair = [[count_right(one, other, kind) for other in wanted] for one in made]
    fields = np.array(right_by_pair).reshape(len(made), len(wanted))
    right_fields = int(fields[linear_sum_assignment(fields, maximize=True)].sum())
    made_fields = sum(count_fields(call, kind) for call in made)
    wanted_fields = sum(count_fields(call, kind) for call in wanted)
    return {
        "right_tool": sorted(call["name"] for call in predicted) == sorted(call["name"] for call in expected),
        "calls_equal": right.total() == len(made) == len(wanted),
        **with_f1("call", right.total(), len(made), len(wanted)),
        **with_f1("argument", right_fields, made_fields, wanted_fields),
    }


def _score_fields(name: str, predicted: object, expected: object, kind: AnswerKind) -> Json:
    predicted, expected = without_usual(predicted, kind), without_usual(expected, kind)
    right = count_right(predicted, expected, kind)
    return with_f1(name, right, count_fields(predicted, kind), count_fields(expected, kind))
