import json
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import answer_logprobs, read_jsonl, sprout, uneven_pairs, write_jsonl
from transformers import AutoModelForCausalLM

from sprout_hf.tasks.definition.answers import AnswerKind
from sprout_hf.tasks.scoring.answers import paired_difference, score_answer, summarise
from sprout_hf.tasks.scoring.intervals import difference
from sprout_hf.tasks.scoring.labels import score_labels
from sprout_hf.tasks.scoring.texts import token_f1
from sprout_hf.tokenization.rows import strip_reasoning


def evaluate(*models, **flags):
    sprout("evaluate", *models, **{"out": "report.json", "max_new_tokens": 12} | flags)
    return json.loads(Path("report.json").read_text())


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["bug", "bug", "login", "billing"], "labels"),
        ([f"intent_{n % 150}" for n in range(450)], "labels"),
        ([f"intent number {n % 77} of many" for n in range(200)], "labels"),
        (["Paris", "Rome", "Oslo"], "text"),
        (["yes"] * 9, "text"),
        (["1", "0", "1"], "labels"),
        (['{"a": 1}', '{"a": 1}', "[]", "none"], "json"),
        ([], "text"),
    ],
)
def test_the_kind_of_answers(answers, kind):
    assert AnswerKind.of(answers).name == kind


def test_token_f1():
    assert token_f1("The cat, the hat!", "a hat for the cat") == pytest.approx(2 * (3 / 4 * 3 / 5) / (3 / 4 + 3 / 5))
    assert (token_f1("黒い猫", "白い猫"), token_f1("", "a"), token_f1("?", "?")) == (pytest.approx(2 / 3), 0, 1)
    assert strip_reasoning("<think>\nbug?\n</think>\n\nlogin\n") == "login"


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        ('{"b":null,\n "a":1.0}', [True, True, True, True]),
        ('{"a": true, "b": null}', [True, False, False, True]),
        ('{"a": 1}', [True, False, True, False]),
        ('Sure: {"a": 1, "b": null}', [False] * 4),
        ('{"a": NaN}', [False] * 4),
        ("[1]", [True, False, False, False]),
    ],
)
def test_json_scores(prediction, expected):
    scores = score_answer(prediction, answer := '{"a": 1, "b": null}', AnswerKind.of([answer]))
    assert [scores[name] for name in ("json_parses", "json_equal", "key_accuracy/a", "key_accuracy/b")] == expected


def test_label_scores():
    scores, confusion = score_labels(["a", "A.", "b", "b", "what?", "a"], list("aaabbc"), list("abc"))
    assert scores["macro_f1"]["value"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    assert scores["macro_f1"]["low"] < scores["macro_f1"]["value"] < scores["macro_f1"]["high"]
    assert scores["majority_baseline"]["value"] == 0.5 and confusion["b"] == {"a": 0, "b": 1, "c": 0, "(other)": 1}


def test_rows_that_are_all_right_leave_room_for_doubt():
    scores = summarise([{"token_f1": 1.0, "exact_match": True}] * 10) | score_labels("ab" * 5, "ab" * 5, "ab")[0]
    for name in ("token_f1", "exact_match", "macro_f1"):
        assert scores[name] == {"value": 1, "low": pytest.approx(0.7, abs=0.03), "high": 1, "n": 10}


@pytest.mark.parametrize(("gains", "losses"), [(0.1, 0.1), (0.3, 0.05), (0.02, 0)])
def test_the_paired_interval_covers_the_truth(gains, losses):
    draws = np.random.default_rng(0).choice([1, -1, 0], (1000, 30), p=[gains, losses, 1 - gains - losses])
    intervals = [difference((own < 0, own > 0) for own in draw) for draw in draws]
    assert np.mean([own["low"] <= gains - losses <= own["high"] for own in intervals]) > 0.93
    assert np.mean([own["high"] - own["low"] for own in intervals]) < 0.45


def test_the_command_that_a_run_prints_evaluates_it(tiny, labeller, capsys):
    flags = {"dataset_name": labeller.with_name("data.csv"), "columns": "prompt=Thing,completion=Kind"}
    sprout("sft", model_name_or_path=labeller, output_dir="my run", max_steps=1, **flags)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words[:3] == ["next", "sprout", "evaluate"]
    sprout(*words[2:])
    output, report = capsys.readouterr(), json.loads(Path("my run/report.json").read_text())
    assert "could be noise" in output.out and "commonest answer" in output.out and not output.err
    assert "reward" not in output.out and report["settings"]["temperature"] == 0
    assert [model["scores"]["exact_match"]["n"] for model in report["models"]] == [
        len(read_jsonl("my run/validation.jsonl"))
    ] * 2


def test_the_scores_equal_a_count_from_predicts_file(tiny, labeller, capsys):
    data = Path("data.csv")  # with a repeated row, and one that no model gets right
    data.write_text(labeller.with_name("data.csv").read_text() + "\n0,The cat 0,animal\n99,The <b>cat</b>,plant")
    report = evaluate(tiny, labeller, prompts=data, columns="prompt=Thing,completion=Kind")
    output = capsys.readouterr()
    sprout("predict", labeller, data, out="out.jsonl")
    right = [row["prediction"] == row["Kind"] for row in read_jsonl("out.jsonl")]
    tuned = report["models"][1]
    assert (tuned["scores"]["exact_match"]["value"], tuned["scores"]["exact_match"]["n"]) == (sum(right) / 42, 42)
    by_chance = sum(own["prediction"] == own["answer"] for own in report["models"][0]["samples"])
    assert 0.7 < sum(right) / 42 < 1 and tuned["differences"]["exact_match"]["value"] == (sum(right) - by_chance) / 42
    assert sum(row[label] for label, row in tuned["confusion"].items()) == sum(right)
    assert "is more than noise" in output.out
    held_out = {row["prompt"][0]["content"] for row in read_jsonl(labeller / "validation.jsonl")}
    trained = 41 - len(held_out) - ("The cat 0" in held_out)
    assert f"trained on {trained} of these 42 rows" in output.err and "validation.jsonl" in output.err

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("report.html").read_text("utf-8"))
    marks = [text for text in texts if text in ("right", "wrong")][1::2]
    assert marks == ["wrong"] * right.count(False) + ["right"] * sum(right) and "The <b>cat</b>" in texts


@torch.no_grad()
def test_pairs_give_the_share_that_the_chosen_answer_wins(tiny, tokenizer):
    pairs, model = uneven_pairs(), AutoModelForCausalLM.from_pretrained(tiny)
    report = evaluate(tiny, prompts=write_jsonl("a.jsonl", pairs), max_new_tokens=1)
    scores = report["models"][0]["scores"]
    assert report["main_score"] == "chosen_wins_per_token"
    sides = [
        [answer_logprobs(model, tokenizer, own["prompt"], own[key]) for key in ("chosen", "rejected")] for own in pairs
    ]
    assert scores["chosen_wins"]["value"] == np.mean([a.sum() > b.sum() for a, b in sides])
    assert scores["chosen_wins_per_token"]["value"] == np.mean([a.mean() > b.mean() for a, b in sides])


@pytest.mark.parametrize("feature", ['Value("string")', 'Value("int32")'])
def test_any_evaluate_metric(labeller, refused, feature):
    Path("agree.py").write_text(f"""
import evaluate
from datasets import Features, Value

class Agree(evaluate.Metric):
    def _info(self):
        features = Features(predictions={feature}, references={feature})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {{"count": sum(a == b for a, b in zip(predictions, references)), "notes": ["text"]}}
""")
    flags = {"prompts": labeller / "validation.jsonl"}
    scores = evaluate(labeller, metric="./agree.py", **flags)["models"][0]["scores"]
    assert scores["agree/count"] == len(read_jsonl(flags["prompts"])) * scores["accuracy"]["value"] > 0
    assert "cannot load the metric" in refused("evaluate", labeller, metric="./absent.py", **flags)


def test_labelled_text_is_not_taken_for_stories(tiny, refused):
    data = write_jsonl("a.jsonl", [{"text": f"The little cat {n}", "label": "ab"[n % 2]} for n in range(4)])
    columns = refused("evaluate", tiny, prompts=data).split("--columns ")[1].split(", ")[0]
    assert "macro_f1" in evaluate(tiny, prompts=data, columns=columns)["models"][0]["scores"]


def test_the_card_describes_the_users_task(labeller):
    card = (labeller / "README.md").read_text("utf-8")
    assert "Given a `Thing`, it answers with its `Kind`, which is one of 3 labels: `=thing`, `animal`, `plant`." in card
    assert "stor" not in card.lower() and "The cat" not in card and "do_sample=False" in card


def test_labels_that_differ_in_the_data_stay_different():
    answers = ["+", "*", "**", "Bb", "BB", "bb.", "other"] * 2
    kind, wrong = AnswerKind.of(answers), [*answers[1:], answers[0]]
    assert not any(score_answer(*pair, kind)["accuracy"] for pair in zip(wrong, answers, strict=True))
    assert score_labels(wrong, answers, kind.labels)[0]["macro_f1"]["value"] == 0
    assert [score_answer(own, answer, kind)["accuracy"] for own, answer in (("Other.", "other"), ("", "*"))] == [1, 0]


def test_a_sorted_file_is_scored_whole_or_on_a_sample_of_all_of_it(labeller):
    rows = [{"prompt": "The cat 0", "completion": "animal" if n < 200 else "plant"} for n in range(500)]
    data = write_jsonl("a.jsonl", rows)
    whole = evaluate(labeller, prompts=data)["models"][0]["scores"]["accuracy"]
    assert (whole["value"], whole["n"]) == (0.4, 500)
    drawn = evaluate(labeller, prompts=data, num_prompts=100)["models"][0]["scores"]["accuracy"]
    assert drawn["low"] < 0.4 < drawn["high"] and drawn["n"] == 100


def test_a_runs_own_labels_are_labels_in_a_file_too_small_to_tell(labeller, refused):
    rows = [{"prompt": "The cat 0", "completion": "animal"}, {"prompt": "The rose 1", "completion": "plant"}]
    assert evaluate(labeller, prompts=write_jsonl("a.jsonl", rows))["models"][0]["scores"]["accuracy"]["value"] == 1
    assert "--guide is for stories" in refused("evaluate", labeller, prompts="a.jsonl", guide=True)


def test_a_score_that_is_named_like_a_pooled_one_is_compared_by_its_own_values():
    before, after = ({"edit_counts": [1, 2, 2], "edit_overlap": overlap} for overlap in (0.25, 0.75))
    assert paired_difference([(before, after)] * 10, "edit_overlap")["value"] == 0.5
