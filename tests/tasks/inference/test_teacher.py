"""A teacher labels rows from a few examples, and `sprout sft` trains on its file."""

import csv
import json
import threading
from pathlib import Path

import jsonschema
import pytest
from helpers import read_jsonl, sprout, write_jsonl
from reading import read_split
from servers import scripted_server

pytest.importorskip("openai")

KINDS = {"cat": "animal", "rose": "plant", "box": "thing"}
COLUMNS = "prompt=Thing,completion=Kind"


def write_csv(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def things(numbers):
    return [(f"The {name} {n}", KINDS[name]) for n in numbers for name in [list(KINDS)[n % 3]]]


def label(request):
    return json.dumps({"label": KINDS[request["messages"][-1]["content"].split()[1]]})


@pytest.fixture
def files():
    write_csv("labelled.csv", [("Thing", "Kind"), *sorted(things(range(30)), key=lambda row: row[1])])
    write_csv("new.csv", [("Thing",), *((thing,) for thing, _ in things(range(100, 140)))])


def flags(address, **more):
    return {"base_url": address, "examples": "labelled.csv", "columns": COLUMNS, "out": "out.jsonl"} | more


def test_the_examples_go_into_the_prompt_and_give_the_labels(files, capsys):
    together = threading.Barrier(4, timeout=20)  # broken unless four requests wait at once
    with scripted_server(lambda request: (together.wait(), label(request))[1]) as (address, requests):
        sprout("predict", "big", "new.csv", **flags(address, system="Sort it.", max_examples=3))
    assert [row["prediction"] for row in read_jsonl("out.jsonl")] == [kind for _, kind in things(range(100, 140))]
    assert len(requests) == 40
    system, *turns, _ = requests[0]["messages"]
    schema = requests[0]["response_format"]["json_schema"]["schema"]
    shown = [json.loads(turn["content"]) for turn in turns[1::2]]
    assert system["content"] == "Sort it." and sorted(own["label"] for own in shown) == sorted(KINDS.values())
    assert all(jsonschema.Draft202012Validator(schema).is_valid(own) for own in shown)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"label": "stone"})
    output = capsys.readouterr().out
    assert f"Sending 40 rows to {address[7:-3]}." in output and "4,000 tokens in the prompts and 80 in" in output


def test_no_row_is_paid_for_twice(files, refused, capsys):
    def failing(request):
        return (402, {}, "No credit.") if request["messages"][-1]["content"].endswith("125") else label(request)

    script = [failing]
    with scripted_server(lambda request: script[0](request)) as (address, requests):
        assert "No credit" in refused("predict", "big", "new.csv", **flags(address))
        paid, script[0] = len(requests) - 1, label
        sprout("predict", "big", "new.csv", **flags(address))
    output = capsys.readouterr().out
    assert (
        25 <= paid < 39 and len(requests) == 41 and f"Sending {40 - paid} rows" in output and "4,000 tokens" in output
    )
    assert [row["prediction"] for row in read_jsonl("out.jsonl")] == [kind for _, kind in things(range(100, 140))]


def test_retry_after_is_honoured_and_logprobs_are_optional(files):
    limits = [(429, {"Retry-After": "1"}, "Slow down.")]

    def answer(request):
        refusal = (400, {}, "logprobs is not supported") if "logprobs" in request else None
        return limits.pop() if limits else refusal or label(request)

    with scripted_server(answer, logprobs=False) as (address, requests):
        sprout("predict", "big", "new.csv", **flags(address, batch_size=1))
    assert len(requests) == 42 and requests[1]["time"] - requests[0]["time"] >= 1
    assert {row["probability"] for row in read_jsonl("out.jsonl")} == {None}


@pytest.mark.parametrize("key", ["", "own-secret"])
def test_only_its_own_key_is_sent_and_none_is_shown_or_stored(files, monkeypatch, refused, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "openai-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer openai-secret\nX-Key: openai-secret")
    monkeypatch.setenv("SPROUT_API_KEY", key)
    with scripted_server(lambda own: label(own) if len(requests) < 3 else (401, {}, f"Bad key {key}")) as (
        url,
        requests,
    ):
        error = refused("predict", "big", "new.csv", **flags(url, batch_size=1))
    assert requests[0]["headers"].get("Authorization") == (f"Bearer {key}" if key else None)
    assert "openai-secret" not in str(requests) and "secret" not in error + Path("out.jsonl.partial").read_text()


def test_json_is_asked_for_by_its_schema_and_an_answer_that_fails_it_is_not_trained(capsys):
    rows = [
        {"prompt": thing, "completion": f'{{"name":"{thing}","legs":{n}}}'}
        for n, (thing, _) in enumerate(things(range(9)))
    ]
    answers = {"A": '{\n "legs": 4, "name": "é"}', "B": '{"name": "b", "legs": "four"}', "C": "Sorry."}
    new = write_jsonl("new.jsonl", [{"prompt": prompt} for prompt in answers])
    with scripted_server(lambda request: answers[request["messages"][-1]["content"]]) as (address, requests):
        sprout("predict", "big", new, base_url=address, examples=write_jsonl("own.jsonl", rows), out="out.csv")
    assert requests[0]["response_format"]["json_schema"]["schema"]["properties"]["legs"] == {"type": "integer"}
    assert "2 rows: no prediction, since the answer does not fit" in capsys.readouterr().err
    rows, account = read_split(["own.jsonl", "out.csv"], "supervised")
    assert [row["completion"][0]["content"] for row in rows][9:] == ['{"name":"é","legs":4}']
    assert len(account.drops) == 2


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["card_lost", "card_late", "fee"], "one of 3 labels"),
        (["a", "b", "c", "a"], "one of 3 labels"),
        (["Rome", "Oslo"], None),
    ],
)
def test_one_example_of_each_label_is_enough(answers, kind, tiny, refused, capsys):
    write_jsonl("own.jsonl", [{"prompt": f"No. {n}", "completion": answer} for n, answer in enumerate(answers)])
    words, given = (
        ("predict", tiny, write_jsonl("new.jsonl", [{"prompt": "Hi"}])),
        {"examples": "own.jsonl", "out": "out.jsonl"},
    )
    if not kind:
        assert "--constrain true" in refused(*words, **given)
        given["constrain"] = "true"
    sprout(*words, **given)
    assert (kind or "one of 2 labels") in capsys.readouterr().out and read_jsonl("out.jsonl")[0][
        "prediction"
    ] in answers


@pytest.mark.parametrize("header", [("Thing",), ("Thing", "Kind")])
def test_a_teachers_file_trains_beside_the_labelled_one_which_alone_is_validated_on(files, header, tiny, refused):
    write_csv("new.csv", [header, *((thing, "")[: len(header)] for thing, _ in things([*range(30), *range(100, 160)]))])
    with scripted_server(lambda request: "plant") as (address, _):
        sprout("predict", "big", "new.csv", **flags(address, out="taught.csv"))
    alone, _ = read_split("labelled.csv", "supervised", "validation", columns=COLUMNS)
    sprout(
        "sft",
        "--dataset_name",
        "labelled.csv",
        "taught.csv",
        model_name_or_path=tiny,
        columns=COLUMNS,
        max_steps=1,
        output_dir="run",
    )
    held_out = read_jsonl("run/validation.jsonl")
    assert held_out == list(alone) and held_out
    assert json.loads(Path("run/run.json").read_text())["data"]["train"]["kept"] == 30 - len(held_out) + 60
    assert "Kind" in refused("evaluate", tiny, prompts="taught.csv", columns=COLUMNS) or len(header) == 2
    assert "no column 'Kinds'" in refused("sft", dataset_name="taught.csv", columns="prompt=Thing,completion=Kinds")


def test_a_row_that_the_server_refuses_does_not_hold_up_the_others(files, capsys, refused):
    def answer(request):
        if "max_tokens" in request:
            return 400, {}, "Use max_completion_tokens in place of max_tokens."
        return (400, {}, "Too long.") if request["messages"][-1]["content"].endswith("125") else label(request)

    with scripted_server(answer) as (address, requests):
        sprout("predict", "big", "new.csv", **flags(address))
    assert [n for n, row in enumerate(read_jsonl("out.jsonl")) if not row["prediction"]] == [25]
    assert "Too long" in capsys.readouterr().err and requests[-1]["max_completion_tokens"] == 1024
    with scripted_server(lambda request: (400, {}, "No such schema.")) as (address, _):
        assert "No such schema" in refused("predict", "big", "new.csv", **flags(address, out="other.csv"))


def test_a_call_that_does_not_fit_its_tool_is_invalid():
    tool = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    Path("tools.json").write_text(json.dumps([tool]))
    calls = [json.dumps({"name": name, "arguments": {"n": n}}) for name, n in (("add", 1), ("add", "1"), ("sub", 1))]
    with scripted_server(lambda request: request["messages"][-1]["content"].removeprefix("Say ")) as (address, _):
        new = write_jsonl("new.jsonl", [{"prompt": f"Say {call}"} for call in calls])
        sprout("predict", "big", new, base_url=address, tools="tools.json", out="out.jsonl")
    assert [bool(row["prediction_invalid"]) for row in read_jsonl("out.jsonl")] == [False, True, True]


def test_predictions_are_not_passed_off_as_answers(tiny, refused, capsys):
    data = write_jsonl("a.jsonl", [{"prompt": thing, "prediction": kind} for thing, kind in things(range(40))])
    assert "a model's predictions" in refused("evaluate", tiny, prompts=data)
    sprout("sft", model_name_or_path=tiny, dataset_name=data, max_steps=1, output_dir="run")
    assert "rows that a model labelled" in Path("run/README.md").read_text("utf-8")
