"""What a report says, marks and advises."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import python, read_jsonl, sprout
from tickets import read_csv, tickets, write_csv

import sprout_hf
from sprout_hf.tasks.definition.answers import AnswerKind
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.evaluation.curves import certainty_chart
from sprout_hf.tasks.evaluation.marks import marked
from sprout_hf.tasks.evaluation.next_step import next_step
from sprout_hf.tasks.evaluation.ranking import ranking


@pytest.mark.parametrize(
    ("kind", "prediction", "answer", "expected"),
    [
        (AnswerKind("tags", tags=[TagSet(["a", "b", "c"], separator=";")]), "a;b", "a;c", "a, -b-, +c+"),
        (AnswerKind(are_edits=True), "Ring Ann at 555.", "Ring [NAME] at 555.", " Ring- Ann-+ [NAME]+ at 555."),
        (
            AnswerKind("json"),
            '{"a": 1, "b": 2, "c": 3}',
            '{"a": 1, "b": 5, "d": 4}',
            '{"a": 1, "b": -2- +5+, -"c": 3-, +"d": 4+}',
        ),
        (AnswerKind("json", sets={("t",)}), '{"t": ["y", "x"]}', '{"t": ["z", "x"]}', '{"t": ["x", -"y"-, +"z"+]}'),
        (
            AnswerKind("tool_calls"),
            '[{"name": "f", "arguments": {"n": 1}}]',
            '[{"name": "f", "arguments": {"n": 2}}]',
            '[{"f": {"n": -1- +2+}}]',
        ),
        (AnswerKind("json"), "no JSON", '{"a": 1}', ""),
    ],
)
def test_only_what_is_wrong_is_marked(kind, prediction, answer, expected):
    signs = {"": "", "extra": "-", "missing": "+"}
    assert "".join(f"{signs[mark]}{text}{signs[mark]}" for mark, text in marked(prediction, answer, kind)) == expected


def test_the_chart_has_the_share_that_is_right_among_the_most_certain():
    samples = [{"probability": 1 - number / 20, "is_right": number < 12} for number in reversed(range(20))]
    marks = [(mark["kept"], mark["right"], mark["threshold"]) for mark in certainty_chart(samples)["marks"]]
    assert marks == [(50, 1, 1 - 9 / 20), (75, 12 / 15, 1 - 14 / 20), (90, 12 / 18, 1 - 17 / 20)]


def test_a_run_gets_a_page_by_default_with_its_groups_and_its_rows_own_columns(january, capsys):
    shutil.copytree(january, "run")
    sprout("evaluate", "run", by="Lang")
    said, page = capsys.readouterr(), html.unescape(Path("run/evaluation.html").read_text())
    held_out = read_jsonl("run/validation.jsonl")
    rows = {row["id"]: row for row in read_csv(january.with_name("january.csv"))}
    assert all(rows[row["own_columns"]["id"]]["body"] == row["prompt"][0]["content"] for row in held_out)
    german = sum(rows[row["own_columns"]["id"]]["lang"] == "de" for row in held_out)
    assert (
        re.search(rf"\nde +{german} ", said.out) and "open run/evaluation.html" in said.out and "unused" not in said.err
    )
    assert re.search(rf"<p>run gets \d+ of {len(held_out)} rows wholly right", page.partition("<table")[0])
    assert f"id: {held_out[0]['own_columns']['id']}" in page and "most certain 50" not in page

    Path("run/evaluation.html").write_text("mine")
    sprout("evaluate", "run")
    assert Path("run/evaluation.html").read_text() == "mine" and "pass --out" in capsys.readouterr().err


def test_groups_are_scored_like_files_of_their_own(january, refused):
    rows = [row | {"tags": ["login"]} if number % 5 == 0 else row for number, row in enumerate(tickets(60, seed=5))]
    rows = [row | {"system": "<b>=1+1</b>"} for row in rows]
    file = str(write_csv("test.csv", rows))
    evaluation = sprout_hf.evaluate(january, file, by="lang", wrong_rows="wrong.csv", out="report.json", progress=False)
    (model,) = evaluation.report["models"]
    for lang, group in model["groups"].items():
        part = write_csv(f"{lang}.csv", [row for row in rows if row["lang"] == lang])
        assert group["scores"]["tag_f1"]["value"] == sprout_hf.evaluate(january, str(part), progress=False)["tag_f1"]
    wrong, bodies = read_csv("wrong.csv"), {row["id"]: row["body"] for row in rows}
    assert len(wrong) == 60 - model["wholly_right"] > 5 and all(bodies[row["id"]] == row["prompt"] for row in wrong)
    assert "system" not in wrong[0] and wrong[0]["own system"] == "<b>=1+1</b>"
    assert "<b>=1" not in Path("report.html").read_text() and "<ins>login</ins>" in Path("report.html").read_text()
    assert "no column 'country'" in refused("evaluate", january, prompts=file, by="country")
    assert "60 groups" in refused("evaluate", january, prompts=file, by="id")


def test_a_sweep_is_ranked_with_the_settings_that_differ(tiny, january):
    flags = {
        "dataset_name": january.with_name("january.csv"),
        "columns": "prompt=body,completion=tags",
        "max_steps": 30,
    }
    rates = {"middle": 1e-3, "high": 1e-2, "low": 1e-6}
    for name, rate in rates.items():
        sprout("sft", model_name_or_path=tiny, learning_rate=rate, output_dir=name, eval_strategy="no", **flags)
    evaluation = sprout_hf.evaluate(list(rates), "high/validation.jsonl", out="report.json", progress=False)
    header, *lines = evaluation.layout.ranking(evaluation.report)
    assert header == ["", "tag F1", "learning_rate"] and {line[0][3:]: float(line[2]) for line in lines} == rates
    scores = [int(line[1].partition("%")[0]) for line in lines]
    assert scores == sorted(
        scores, reverse=True
    ) and f"The best of these models on tag F1 is {lines[0][0][3:]}" in repr(evaluation)
    (chart,) = re.findall(r'(?s)aria-label="Loss by step">.*?</svg>', Path("report.html").read_text())
    assert chart.count('class="loss"') == 3


def test_the_loss_breaks_a_tie():
    results = [
        {"scores": {"accuracy": {"value": value}, "instruction_loss": loss}}
        for value, loss in ((1, 0.1), (0.9, 0), (1, 0.2))
    ]
    assert ranking(results, "accuracy") == [0, 2, 1]


def report_of(right, rows=100, lead=0.1, losses=(2, 0.5, 0.5), probability=0.5, missed=None, score=None):
    samples = [{"answer": "a", "prediction": "a", "is_right": True, "probability": 1}] * right
    for number in range(rows - right):
        samples.append(
            {"answer": missed or f"b{number}", "prediction": "a", "is_right": False, "probability": probability}
        )
    model = {
        "samples": samples,
        "wholly_right": right,
        "scores": {"accuracy": {"value": score or right / rows}},
        "trained_on": 0,
        "curves": {"eval_loss": list(enumerate(losses))},
    }
    return {
        "models": [model],
        "best_model": 0,
        "main_score": "accuracy",
        "baselines": [{"name": "TF-IDF classifier", "lead": {"value": lead}}],
    }


@pytest.mark.parametrize(
    ("report", "advice", "command"),
    [
        (report_of(3, rows=5), "5 rows cannot show", "evaluate"),
        (report_of(18, rows=18), "18 rows are few", "evaluate"),
        (report_of(95), "ready to use", "predict"),
        (report_of(60, losses=(2, 1, 0.6)), "train it longer", "sft"),
        (report_of(60, missed="spa"), "more rows of 'spa' (0 training rows)", "sft"),
        (report_of(60, probability=0.99), "Review the doubtful", "review"),
        (report_of(92, score=0.01), "Label more rows,", "sft"),
        (report_of(60), "Label more rows,", "sft"),
    ],
)
def test_the_figures_decide_the_next_step(labeller, report, advice, command):
    step = next_step(report, str(labeller), "test.csv", AnswerKind("labels"), [])
    assert advice in step["advice"] and step["command"].startswith(f"sprout {command} ")


@pytest.mark.long
def test_the_advised_commands_run(labeller):
    shutil.copytree(labeller, "my run")
    longer = next_step(report_of(60, losses=(2, 1, 0.6)), "my run", "", AnswerKind("labels"), [])
    sprout(*shlex.split(longer["command"])[1:])
    assert read_jsonl("my run-longer/training-sample.jsonl") == read_jsonl("my run/training-sample.jsonl")
    baseline = next_step(report_of(60, lead=-0.1), "my run", "", AnswerKind("labels"), [])
    assert python(baseline["command"].replace("Your text here", "The rose")).strip() == "['plant']"
