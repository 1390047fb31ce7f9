"""Next month's rows: a run that continues a task."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import read_jsonl, same_weights, sprout, trainer_for, write_jsonl
from shop import shop_rows
from tickets import FEBRUARY, JANUARY, read_csv, tickets, write_csv

import sprout_hf
from sprout_hf.tasks.definition.files import load_task


def prompts_in(path):
    return {row["prompt"][0]["content"]: row["completion"][0]["content"] for row in read_jsonl(path)}


def trained_by(model, file, **data_settings):
    """What a run would train on, and hold out."""
    _, examples = trainer_for(
        "sft", model, None, None, {"dataset_name": str(file), "validation_fraction": None} | data_settings
    )
    train, validation = (
        [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows or ()]
        for rows in (examples.train, examples.validation)
    )
    return train, validation, "\n".join(examples.notes)


@pytest.mark.long
def test_a_tag_that_the_new_month_lacks_is_not_forgotten(january, capsys):
    flags = {"model_name_or_path": january, "learning_rate": 5e-3, "max_steps": 300}
    february, test = (
        write_csv("february.csv", tickets(150, FEBRUARY, 1)),
        write_csv("test.csv", tickets(100, [*JANUARY, "warranty"], 2)),
    )
    sprout("sft", dataset_name=february, output_dir="february", **flags)
    said = "".join(capsys.readouterr())
    assert "tags that are new since january: warranty" in said and "absent from the new rows: login" in said
    assert "earlier held-out rows" in said and "Switch to february" in said
    sprout("sft", dataset_name=february, output_dir="forgetful", earlier_rows=0, **flags)
    assert f"Keep {january}: forgetful" in capsys.readouterr().out
    report = sprout_hf.evaluate(["february", "forgetful"], str(test), progress=False).report
    replayed, forgetful = (model["tags"] for model in report["models"])
    assert min(replayed[tag]["recall"] for tag in ("login", "warranty")) > 0.8 > 0.2 > forgetful["login"]["recall"]

    update = json.loads(Path("february/run.json").read_text())["results"]["update"]
    for group, rows in {"earlier": january / "validation.jsonl", "new": "february/validation.jsonl"}.items():
        scores = sprout_hf.evaluate([january, "february"], str(rows), progress=False).report["models"]
        assert [update[group][side]["value"] for side in ("old", "new")] == pytest.approx(
            [own["scores"]["tag_f1"]["value"] for own in scores], abs=0.02
        )


def test_new_answers_corrections_and_exclusions_overrule_the_earlier_rows(january):
    earlier = prompts_in(january / "training-sample.jsonl")
    relabelled, corrected, excluded, *others = earlier
    rows = [*tickets(5, FEBRUARY, 1), {"id": "", "body": relabelled.upper(), "lang": "", "tags": ["warranty"]}]
    corrections = write_jsonl("corrections.jsonl", [{"prompt": corrected, "corrected_answer": "warranty"}])
    exclude = write_csv("exclude.csv", [{"body": excluded}])
    sprout("sft", "--dataset_name", write_csv("february.csv", rows), corrections, model_name_or_path=january,
           exclude=exclude, output_dir="february", max_steps=1, eval_strategy="no")  # fmt: skip
    # Two months on, January's rows are still there, and those that were overruled stay so.
    train, _, _ = trained_by("february", write_csv("march.csv", tickets(5, FEBRUARY, 2)))
    answers = {
        own: [answer for prompt, answer in train if prompt.lower() == own] for own in (relabelled, corrected, excluded)
    }
    assert list(answers.values()) == [["warranty"], ["warranty"], []]
    assert {(prompt, earlier[prompt]) for prompt in others} < set(train)


def test_a_prompt_that_any_earlier_run_held_out_stays_out(tiny):
    flags = {"max_steps": 1, "eval_strategy": "no"}
    months = [write_csv(f"{seed}.csv", tickets(60, seed=seed)) for seed in range(3)]
    sprout(
        "sft",
        model_name_or_path=tiny,
        dataset_name=months[0],
        validation=months[2],
        columns="prompt=body,completion=tags",
        output_dir="january",
        **flags,
    )
    sprout("sft", model_name_or_path="january", dataset_name=months[1], output_dir="february", **flags)
    sprout("export", "february", "exported")
    held_out = {row["body"] for row in read_csv(months[2])} | prompts_in("february/validation.jsonl").keys()
    again = write_csv("again.csv", [*tickets(60, seed=2), *tickets(60, seed=1), *tickets(30, seed=3)])
    for model in ("february", "exported"):
        for fraction in (None, 0):
            train, validation, notes = trained_by(model, again, validation_fraction=fraction)
            assert len(train) > 60 and held_out.isdisjoint(dict(train))
            assert held_out <= dict(validation).keys() if fraction is None else not validation
            assert ("has none of its training rows" in notes) == (model == "exported")
    assert len(read_jsonl("february/earlier-validation.jsonl")) == 60


def test_every_tag_is_among_a_few_earlier_rows(january):
    write_csv("february.csv", [row | {"tags": ["warranty"]} for row in tickets(3, seed=1)])
    _, examples = trainer_for("sft", january, None, None, {"dataset_name": "february.csv"}, earlier_rows=5)
    tags = {tag for row in examples.train for tag in row["completion"][0]["content"].split(";")}
    assert len(examples.train) == 8 and set(JANUARY) < tags


def test_another_job_gets_no_earlier_rows(january, refused):
    file = write_csv("languages.csv", tickets(30, seed=1))
    train, validation, _ = trained_by(january, file, columns="prompt=body,completion=lang")
    assert len(train) + len(validation) == 30
    flags = {"model_name_or_path": january, "dataset_name": file, "columns": "prompt=body,completion=lang"}
    assert "--earlier_rows has no use" in refused("sft", earlier_rows=9, **flags)


def test_a_later_run_of_another_job_gets_only_that_jobs_rows(january):
    sprout("sft", model_name_or_path=january, dataset_name=write_csv("first.csv", tickets(30, seed=1)),
           columns="prompt=body,completion=lang", output_dir="languages", max_steps=1)  # fmt: skip
    train, _, _ = trained_by("languages", write_csv("second.csv", tickets(5, seed=2)))
    assert {answer for _, answer in train} == {"en", "de"} and len(train) > 20


def test_sentences_are_not_more_tags(january):
    rows = [{"prompt": f"Who is {n}?", "completion": f"That is Ann {n}, who lives by the sea."} for n in range(30)]
    sprout(
        "sft", model_name_or_path=january, dataset_name=write_jsonl("rows.jsonl", rows), output_dir="run", max_steps=1
    )
    assert load_task("run").kind == "text" and "Ann" not in Path("run/task.json").read_text()


def test_new_tags_may_come_in_another_spelling_and_with_another_separator(january):
    cells = ["Battery", "battery", "battery,gps", "login,gps"]
    file = write_csv("february.csv", [{"body": f"Ticket {n}", "tags": cell} for n, cell in enumerate(cells)])
    train, _, _ = trained_by(january, file)
    assert [answer for _, answer in train[:4]] == ["battery", "battery", "battery;gps", "login;gps"]


def test_a_few_new_rows_are_compared_on_the_earlier_rows(january, capsys, refused):
    sprout(
        "sft",
        model_name_or_path=january,
        dataset_name=write_csv("few.csv", tickets(5, seed=1)),
        output_dir="run",
        max_steps=1,
        learning_rate=1e-6,
    )
    assert "too few were held out to tell" in capsys.readouterr().out
    held_out = [{"prompt": prompt, "corrected_answer": "login"} for prompt in prompts_in(january / "validation.jsonl")]
    assert "held out every one" in refused(
        "sft", model_name_or_path=january, dataset_name=write_jsonl("fixes.jsonl", held_out)
    )


def test_a_new_answer_column_is_trained_without_the_rows_that_lack_it(tiny):
    def wide(seed):
        rows = [row | {tag: int(tag in row["tags"]) for tag in JANUARY} for row in tickets(30, seed=seed)]
        return write_csv(f"{seed}.csv", rows)

    columns = f"prompt=body,completion={'+'.join(JANUARY)}"
    sprout("sft", model_name_or_path=tiny, dataset_name=wide(0), columns=columns, output_dir="run", max_steps=1)
    train, _, notes = trained_by("run", wide(1), columns=f"{columns}+lang")
    assert {tuple(json.loads(answer)) for _, answer in train} == {("tags", "lang")} and "cannot be mixed in" in notes


def test_an_earlier_call_keeps_its_own_tools(tiny):
    rows = shop_rows("calls")[::7]
    for row in rows:
        name = row["messages"][1]["tool_calls"][0]["function"]["name"]
        row["tools"] = [{"type": "function", "function": {"name": name}}]
    sprout(
        "sft",
        model_name_or_path=tiny,
        dataset_name=write_jsonl("first.jsonl", rows[1:]),
        output_dir="first",
        max_steps=1,
    )
    _, examples = trainer_for("sft", "first", rows[:1])
    assert len(examples.train) == len(rows) and not load_task("first").tools
    for row in examples.train:
        assert [tool["function"]["name"] for tool in row["tools"]] == [
            row["completion"][0]["tool_calls"][0]["function"]["name"]
        ]


def test_an_update_resumes_bit_for_bit(january):
    shutil.copytree(january, "january")
    flags = {
        "model_name_or_path": "january",
        "dataset_name": write_csv("february.csv", tickets(30, FEBRUARY, 1)),
        "max_steps": 4,
    }
    sprout("sft", output_dir="whole", **flags)
    sprout("sft", output_dir="paused", stop_after=2, **flags)
    sprout("sft", output_dir="paused", resume=True, **flags)
    assert same_weights("whole", "paused")
