"""Each score against a count by hand or another library's, and the baselines that a model must beat."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_jsonl, sprout, write_jsonl
from rouge_score.rouge_scorer import RougeScorer
from servers import scripted_server
from sklearn.metrics import f1_score

from sprout_hf.tasks.definition.answers import AnswerKind
from sprout_hf.tasks.scoring.answers import paired_difference, score_predictions
from sprout_hf.tasks.scoring.baselines import baseline_predictions


def values(predictions, answers, kind, *more):
    texts = ([own if isinstance(own, str) else json.dumps(own) for own in side] for side in (predictions, answers))
    scores = score_predictions(*texts, kind, *more)[0]["scores"]
    return {name: score["value"] if isinstance(score, dict) else score for name, score in scores.items()}


@pytest.mark.parametrize(
    ("prediction", "answer", "right", "predicted", "expected"),
    [
        ({"a": 1.0, "b": "x", "c": None}, {"a": 1, "b": None, "c": "y", "d": "z"}, 1, 2, 3),
        ({"a": {"b": 1, "c": 2}, "e": []}, {"a": {"c": 2, "b": 3}, "b": 1, "e": ""}, 1, 2, 3),
        ({"tags": ["b", "a", "a"]}, {"tags": ["a", "b", "c", "d"]}, 2, 3, 4),
        ([{"n": "tea", "p": 2}, {"n": "egg", "p": 1}], [{"n": "egg", "p": 2}, {"n": "tea", "p": 1}], 2, 4, 4),
        ({"a": 0, "b": False}, {"a": False, "b": False}, 1, 2, 2),
    ],
)
def test_fields_are_counted_at_any_depth(prediction, answer, right, predicted, expected):
    scores = values([prediction, "no JSON"], [answer, {"a": 1}], AnswerKind("json"))
    assert (scores["field_precision"], scores["field_recall"]) == (right / predicted, right / (expected + 1))
    assert scores["field_f1"] == pytest.approx(2 * right / (predicted + expected + 1)) and "token_f1" not in scores


def test_calls_are_scored_in_any_order():
    def call(name, **arguments):
        return {"name": name, "arguments": arguments}

    pairs = [
        ([call("b"), call("a", y=2, x=1)], [call("a", x=1, y=2), call("b")]),
        ([call("a", x=1, y=3, z=4)], [call("a", x=1, y=2)]),
        ([call("b", x=1)], [call("a", x=1)]),
        ("I cannot.", [call("b")]),
        ("Hello.", "Hi."),
    ]
    scores = values(*zip(*pairs, strict=True), AnswerKind("tool_calls"))
    assert (scores["right_tool"], scores["calls_equal"]) == (3 / 5, 2 / 5)
    assert (scores["argument_precision"], scores["argument_recall"], scores["argument_f1"]) == (3 / 6, 3 / 5, 6 / 11)
    assert values(['<tool_call>{"name": "a"'], ["Hi."], AnswerKind("tool_calls"))["calls_equal"] == 0


def test_rouge_equals_the_librarys_and_reads_other_scripts():
    predictions, answers = ["The cat's hat_stand fell, twice.", "b a"], ["Twice the CAT fell on a hat stand", "a b c"]
    scores, scorer = values(predictions, answers, AnswerKind()), RougeScorer(["rouge1", "rouge2", "rougeL"])
    for name in scorer.rouge_types:
        own = [scorer.score(*pair)[name].fmeasure for pair in zip(answers, predictions, strict=True)]
        assert scores[name] == pytest.approx(np.mean(own))
    assert values(["кот спит"], ["Кот ест"], AnswerKind())["rouge1"] == 0.5
    assert values(["दिन"], ["दान"], AnswerKind())["rouge1"] == 0


def test_labels_and_what_their_probability_is_worth():
    answers, predictions = list("aabbccabca"), list("aabcccbbaa")
    probabilities = [0.9, 0.8, 0.7, 0.1, 0.6, 0.3, 0.95, 0.5, 0.2, 0.4]
    scores = values(predictions, answers, AnswerKind.of(answers), probabilities)
    assert scores["macro_f1"] == pytest.approx(f1_score(answers, predictions, average="macro"))
    assert [scores[f"most_certain_{share}"] for share in (50, 75, 90)] == [4 / 5, 7 / 8, 7 / 9]
    assert [scores[f"threshold_{share}"] for share in (50, 75, 90)] == [0.6, 0.3, 0.2]
    assert "most_certain_50" not in values(predictions, answers, AnswerKind.of(answers), [None] * 10)


def test_the_difference_in_f1_is_that_of_the_pooled_scores():
    answers = ['{"a": 1, "b": 2, "c": 3}', '{"a": null}'] * 20
    (_, nulls), (_, some) = (score_predictions([own] * 40, answers, AnswerKind("json")) for own in ("{}", '{"a": 1}'))
    lead = paired_difference(list(zip(nulls, some, strict=True)), "field_f1")
    assert 0 < lead["low"] < lead["value"] == 2 * 20 / (40 + 60) < lead["high"]


def test_the_baselines():
    def rows(*pairs):
        return [
            {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": answer}]}
            for prompt, answer in pairs
        ]

    training = rows(("the tap leaks", "repairs"), ("a wrong invoice", "billing"))
    asked = rows(("Invoices, e.g. mine. Help!", "billing"), ("Leaking taps", "repairs"), ("Tap", "repairs"))
    assert baseline_predictions(asked, training, AnswerKind("labels", ["billing", "repairs"])) == {
        "commonest answer": ["repairs"] * 3,
        "TF-IDF classifier": ["billing", "repairs", "repairs"],
    }
    for_text = baseline_predictions(asked, training, AnswerKind())
    assert for_text["first sentence"][0] == "Invoices, e.g. mine."
    told = rows(("Summarise this. One. Two.", "1"), ("Summarise this. Other text. More.", "2"))
    assert baseline_predictions(told, [], AnswerKind())["first sentence"] == ["One.", "Other text."]
    assert for_text["nearest training row"] == ["billing", "repairs", "repairs"]


def test_a_model_that_answers_only_nulls_is_no_better_than_the_baseline(capsys):
    pytest.importorskip("openai")
    nulls = dict.fromkeys("abcde")
    rows = [{"prompt": f"Row {n}", "completion": json.dumps(nulls | ({"a": n} if n % 3 else {}))} for n in range(60)]
    with scripted_server(lambda request: json.dumps(nulls)) as (address, _):
        sprout("evaluate", "nulls", base_url=address, prompts=write_jsonl("a.jsonl", rows), out="report.json")
    sentence = "On field F1, nulls (served) is no better than the best baseline, the commonest answer"
    assert sentence in capsys.readouterr().out and sentence in Path("report.html").read_text("utf-8")
    assert json.loads(Path("report.json").read_text())["models"][0]["scores"]["field_f1"]["value"] == 0


def test_a_run_reports_the_score_that_evaluate_gives(labeller):
    held_out = json.loads((labeller / "run.json").read_text())["results"]["held_out"]
    sprout("evaluate", labeller, prompts=labeller / "validation.jsonl", out="report.json")
    report = json.loads(Path("report.json").read_text())
    assert held_out["score"] == report["models"][0]["scores"]["accuracy"]
    assert held_out["score"]["n"] == len(read_jsonl(labeller / "validation.jsonl"))
    best = report["baselines"][0]
    assert held_out["baseline"] == {
        "name": "TF-IDF classifier",
        "score": best["scores"]["accuracy"],
        "lead": best["lead"],
    }
    assert f"accuracy {held_out['score']['value']:.0%} [" in (labeller / "README.md").read_text("utf-8")


def test_a_baseline_is_fitted_to_the_rows_that_are_named(tiny):
    rows = [{"prompt": f"The {name} {n}", "completion": name[0]} for n in range(5) for name in ("cat", "rose")]
    sprout(
        "evaluate",
        tiny,
        prompts=write_jsonl("a.jsonl", rows[:4]),
        baseline_data=write_jsonl("b.jsonl", rows[4:]),
        max_new_tokens=1,
        out="report.json",
    )
    baselines = json.loads(Path("report.json").read_text())["baselines"]
    assert {own["name"]: own["scores"]["accuracy"]["value"] for own in baselines} == {
        "TF-IDF classifier": 1,
        "commonest answer": 0.5,
    }
