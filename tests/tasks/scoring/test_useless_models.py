"""Models that have learnt nothing must score badly, and a verdict must say no more than the rows show."""

import json
import random
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from servers import scripted_server

import sprout_hf

pytest.importorskip("openai")

RANDOM = random.Random(0)
WORDS = "amber brook cedar dune ember fjord grove heath islet jetty knoll ledge marsh nook oasis".split()  # noqa: SIM905
NAMES = ["Ada Kowal", "Ben Ortiz", "Cleo Nagy", "Dev Singh", "Eva Lund"]
TOOLS = [{"name": name, "parameters": {"type": "object", "properties": {"what": {}, "where": {}}}} for name in "ab"]
NUMBERS = count()


def words(number):
    return " ".join(RANDOM.sample(WORDS, number))


def call(name, **arguments):
    return json.dumps([{"name": name, "arguments": arguments}])


def one_hot(index):
    return json.dumps([int(place == index % 4) for place in range(4)])


def entities(texts, types):
    return json.dumps([{"text": text, "type": kind} for text, kind in zip(texts, types, strict=True)])


def example(kind, n):
    """Return a prompt, its answer, and an answer with the same parts in the wrong places."""
    first, second, third = RANDOM.sample(WORDS, 3)
    prompt = f"From {first} by {second} to {third}, case {n}"
    if kind == "rewrite":
        rest = f"The {words(5 + n % 7)} was late. Please tell"
        return f"{rest} {NAMES[n % 5]} today.", f"{rest} [NAME] today.", f"[NAME] {rest} {NAMES[n % 5]} today."
    if kind == "summary":
        answer = words(12)
        return f"{words(15)}. {words(15)}. {words(15)}.", answer, " ".join(reversed(answer.split()))
    return prompt, *{
        "labels": ("xyz"[n % 3], "yzx"[n % 3]),
        "rare labels": ("ok", "spam") if n % 10 else ("spam", "ok"),
        "rare spans": ("none", first) if n % 8 else (first, "none"),
        "fields": (json.dumps({"from": first, "to": third}), json.dumps({"from": third, "to": first})),
        "flags": tuple(json.dumps({key: key == "pqrst"[(n + step) % 5] for key in "pqrst"}) for step in (0, 1)),
        "word tags": tuple(
            json.dumps(["X" if place == (n + step) % 9 else "O" for place in range(9)]) for step in (0, 1)
        ),
        "checks": tuple(
            json.dumps([{"name": key, "ok": key != "pqrst"[(n + step) % 5]} for key in "pqrst"]) for step in (0, 1)
        ),
        "mostly one tag": ('{"tags": ["ok"]}', '{"tags": []}')[:: 1 if n % 5 else -1],
        "steps": tuple(json.dumps({"steps": WORDS[n % 5 : 7 + n % 3][::step]}) for step in (1, -1)),
        "template": tuple(f"We have noted that your parcel goes to {place} today" for place in (third, first)),
        "whole numbers": (("1", "1.0")[n % 2], "0") if n % 10 else ("0", "1"),
        "one-hot": (one_hot(n), one_hot(n + 1)),
        "route": tuple(json.dumps({"stops": [first, second, third][::step]}) for step in (1, -1)),
        "entities": (entities([first, third], ["start", "end"]), entities([first, third], ["end", "start"])),
        "calls": (call("ab"[n % 2], what=first, where=third), call("ab"[n % 2], what=third, where=first)),
        "rare calls": ("Fine.", call("a", what=first)) if n % 5 else (call("a", what=first), "Fine."),
    }[kind]


def evaluate(rows, answer, *models, **flags):
    """Return the report of a served model that gives `answer(message)`, which may be an error."""
    out, data = f"{next(NUMBERS)}.json", rows if isinstance(rows, str) else write_jsonl("test.jsonl", rows)
    with scripted_server(lambda request: answer(request["messages"][-1]["content"])) as (address, _):
        sprout("evaluate", *models, "served", base_url=address, prompts=data, out=out, **flags)
    return json.loads(Path(out).read_text("utf-8"))


def main_value(report, model=-1):
    return report["models"][model]["scores"][report["main_score"]]["value"]


def table(pairs, **columns):
    return [{"prompt": prompt, "completion": answer, **columns} for prompt, answer in pairs]


KINDS = [
    *("labels", "rare labels", "whole numbers", "rare spans", "rewrite", "summary", "template", "calls", "rare calls"),
    *("fields", "flags", "checks", "one-hot", "route", "steps", "word tags", "mostly one tag", "entities"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_has_learnt_nothing_scores_badly_and_a_perfect_one_fully(kind, capsys):
    prompts, answers, misplaced = zip(*(example(kind, n) for n in range(40)), strict=True)
    rows = table(zip(prompts, answers, strict=True), **({"tools": TOOLS} if "calls" in kind else {}))
    useless = {
        "copies its input": lambda prompt: prompt,
        "gives the commonest answer": lambda prompt: max(answers, key=answers.count),
        "misplaces the parts": dict(zip(prompts, misplaced, strict=True)).get,
        "never calls a tool": lambda prompt: "Fine.",
    }
    for name, answer in useless.items():
        # The words of a summary come from a short list, so even a copy of the input shares some in order.
        assert main_value(evaluate(rows, answer)) < 0.4, name
        assert "beats" not in capsys.readouterr().out, name
    assert main_value(evaluate(rows, dict(zip(prompts, answers, strict=True)).get)) == 1
    assert "gets 40 of 40 rows wholly right" in capsys.readouterr().out


def test_the_order_of_tags_and_of_entities_does_not_count():
    answers = {}
    for n in range(30):
        found = RANDOM.sample(WORDS, 2)
        areas = [area for area, bit in zip("xyz", f"{n % 7 + 1:03b}", strict=True) if bit == "1"]
        answers[f"{n}: {' and '.join(found)}"] = {"areas": areas, "found": json.loads(entities(found, "PQ"))}
    report = evaluate(table(answers.items()), lambda own: json.dumps({k: v[::-1] for k, v in answers[own].items()}))
    assert main_value(report) == report["models"][0]["scores"]["json_equal"]["value"] == 1


def test_a_missing_item_costs_an_ordered_list_only_that_item():
    rows = table((f"Trip {n}", {"stops": [f"A{n}", f"B{n}", f"C{n}"]}) for n in range(3))
    report = evaluate(rows, lambda own: json.dumps({"stops": [f"B{own[-1]}", f"C{own[-1]}"]}))
    assert main_value(report) == 2 * 2 / (2 + 3)


def test_a_rewrite_is_scored_by_its_edits_whatever_stands_around_its_input():
    texts = [f"{words(7)}, says {NAMES[n % 5]}, on extension {n}." for n in range(12)]
    answers = [f"{text.partition(', says')[0]}, says [NAME], on extension [NUMBER]." for text in texts]
    for layout in ("Redact this: {}", "{}\nRedact that.", "id: {n}\nbody: {}"):
        prompts = [layout.format(text, n=n) for n, text in enumerate(texts)]
        rows = table(zip(prompts, answers, strict=True))
        assert main_value(evaluate(rows, dict(zip(prompts, texts, strict=True)).get)) == 0
        with_surnames = [text.replace("[NAME]", f"[NAME] {NAMES[n % 5].split()[1]}") for n, text in enumerate(answers)]
        report = evaluate(rows, dict(zip(prompts, with_surnames, strict=True)).get)
        assert main_value(report) == 0.5 and "input itself" in [own["name"] for own in report["baselines"]]


def test_every_turn_is_scored_after_its_true_history():
    def conversation(n):
        calling = assistant("") | {"tool_calls": json.loads(call("a", what=WORDS[n]))}
        turns = [user(f"Fetch {n}"), calling, {"role": "tool", "content": "done"}, assistant("Here.")]
        skipped = [user("Joke?"), assistant("No.") | {"weight": 0}]
        return {"messages": [*turns, *skipped, user("Thanks"), assistant("Welcome.")], "tools": TOOLS}

    report = evaluate([conversation(n) for n in range(12)], lambda message: "Welcome.")
    samples = report["models"][0]["samples"]
    assert main_value(report) == 0 and len(samples) == 36
    assert [len(sample["prompt"]) for sample in samples[:3]] == [1, 3, 7]
    assert samples[2]["prompt"][3] == assistant("Here.")


@pytest.mark.parametrize(
    ("sentences", "particle"),
    [
        (
            [
                "火车今天早上晚点了整整两个小时呢",
                "这本书的结尾让所有读者都非常意外",
                "明天下午我们一起去图书馆看书好吗",
            ],
            "啊",
        ),
        (["รถไฟขบวนเช้ามาสายไปสองชั่วโมงเต็ม", "หนังสือเล่มนี้จบแบบที่ไม่มีใครคาดคิด", "พรุ่งนี้บ่ายเราไปห้องสมุดด้วยกันไหม"], "นะ"),
    ],
)
def test_sentences_without_spaces_are_free_text(sentences, particle):
    rows = table((str(n), sentences[n % 3]) for n in range(6))
    report = evaluate(rows, lambda n: sentences[int(n) % 3] + particle)
    assert 0.94 < main_value(report) < 1 and "accuracy" not in report["models"][0]["scores"]


@pytest.mark.parametrize("column", ["prompt", "Thing"])
def test_only_a_persons_answers_are_references(column, capsys):
    rows = [{column: f"Case {n}", "prediction": "x", "correction": "y" * (n < 3)} for n in range(30)]
    pd.DataFrame(rows).to_csv("predicted.csv", index=False)
    flags = {"columns": "prompt=Thing,completion=Kind"} if column == "Thing" else {}
    report = evaluate("predicted.csv", lambda prompt: "x", **flags)
    assert main_value(report) == 0 and len(report["models"][0]["samples"]) == 3
    assert "27 predicted" in capsys.readouterr().err
    agreement = evaluate("predicted.csv", lambda prompt: "x", columns=f"prompt={column},completion=prediction")
    assert len(agreement["models"][0]["samples"]) == 30


def test_a_row_outside_the_schema_or_refused_by_the_server_is_wrong():
    Path("schema.json").write_text(json.dumps({"type": "object", "properties": {"size": {"enum": ["S", "M"]}}}))
    rows = table((f"{n} {size}", {"size": size}) for n, size in enumerate("SMLX" * 5))
    report = evaluate(rows, lambda prompt: json.dumps({"size": prompt[-1]}), schema="schema.json")
    assert report["models"][0]["scores"]["json_equal"]["value"] == 0.5
    report = evaluate(rows, lambda own: (400, {}, "Too long.") if own == "1 M" else json.dumps({"size": own[-1]}))
    assert report["models"][0]["scores"]["json_equal"]["value"] == 19 / 20


def test_a_row_that_the_model_cannot_take_is_wrong(labeller, capsys):
    rows = table([("The cat 0", "animal"), ("The cat " * 300, "animal"), ("The cat <|end|>", "animal")])
    sprout("evaluate", labeller, prompts=write_jsonl("a.jsonl", rows), out="report.json")
    assert main_value(json.loads(Path("report.json").read_text())) == 1 / 3
    assert "2 rows got no answer, which counts as wrong" in capsys.readouterr().err


def test_a_runs_own_score_counts_the_held_out_rows_that_it_could_not_train_on(tiny):
    Path("schema.json").write_text(json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}}))
    held_out = table([("A", {"n": 1}), ("B " * 400, {"n": 1}), ("C", {"n": "one"}), ("D <|end|>", {"n": 1})])
    flags = {"dataset_name": write_jsonl("a.jsonl", table([("E", {"n": 1})] * 4)), "schema": "schema.json"}
    sprout(
        "sft",
        model_name_or_path=tiny,
        validation=write_jsonl("b.jsonl", held_out),
        max_steps=1,
        output_dir="run",
        **flags,
    )
    assert json.loads(Path("run/run.json").read_text())["results"]["held_out"]["score"]["n"] == 4
    assert len(read_jsonl("run/validation.jsonl")) == 4


def test_without_prompts_a_run_is_scored_on_its_held_out_rows(labeller, refused, capsys):
    sprout("evaluate", labeller, out="report.json")
    assert json.loads(Path("report.json").read_text())["main_score"] == "accuracy"
    assert str(labeller / "validation.jsonl") in capsys.readouterr().out
    sprout("export", labeller, "merged")
    assert "--prompts" in refused("evaluate", "merged")


def test_the_best_model_is_named_and_worse_is_called_worse(tiny, labeller, capsys):
    data = str(labeller.with_name("data.csv"))
    evaluate(data, lambda prompt: "plant", tiny, labeller, max_new_tokens=8)
    output = capsys.readouterr().out
    name = Path(*labeller.parts[-2:])
    assert f"The best of these models on accuracy is {name}." in output and f"The labels of {name}:" in output
    assert f"On accuracy, {name} " in output.partition("The labels of")[2]
    evaluate(table((f"Case {n}", "ab"[n % 2]) for n in range(40)), lambda prompt: "c")
    assert "is worse than the best baseline" in capsys.readouterr().out


def test_a_few_rows_are_too_few_to_say(capsys):
    evaluate(table((str(n), f"Answer {n}") for n in range(6)), lambda n: f"Answer {n}")
    output = capsys.readouterr().out
    assert "too few" in output and "beats" not in output


def test_a_field_that_is_no_better_than_its_baseline_is_named(capsys):
    rows = table((str(n), {"code": f"C{n}", "city": f"T{n}", "mood": "xyz"[n % 3]}) for n in range(60))
    evaluate(rows, lambda n: json.dumps({"code": f"C{n}", "city": f"T{n}", "mood": "x"}))
    assert "But it has no clear lead on the field 'mood'.\n" in capsys.readouterr().out


def test_whole_numbers_are_one_label_however_pandas_saved_them(tiny):
    frame = pd.DataFrame({"Thing": [f"The {('cat', 'rose')[n % 2]}" + "!" * (n // 2) for n in range(25)]})
    frame["Class"] = [n % 2 + 1 for n in range(24)] + [None]
    columns = {"prompt": "Thing", "completion": "Class"}
    run = sprout_hf.fit(tiny, frame.dropna(), columns=columns, max_steps=60, learning_rate=1e-2, validation_fraction=0)
    assert json.loads((run.path / "task.json").read_text())["labels"] == ["1", "2"]
    frame.to_csv("floats.csv")
    assert [sprout_hf.evaluate(run.path, data)["accuracy"] for data in (frame, "floats.csv")] == [1, 1]
    assert main_value(evaluate(table((str(n), n % 2) for n in range(12)), lambda n: f"{int(n) % 2}.0")) == 1
