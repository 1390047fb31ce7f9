"""What a run saves of its rows: the grammar, the notes on it, and none of the values that it need not keep."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import openpyxl
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Features, Value
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from pydantic import BaseModel, Field
from servers import scripted_server

import sprout_hf
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.schemas import acceptor
from sprout_hf.tasks.definition.tools import argument_schemas, arguments_grammar


@pytest.fixture
def train(capsys):
    """Train for a step, and return the task, each trained row, and the run's notes."""

    def run(data, base="sprout-nano", out="run", **flags):
        for name in flags.keys() & {"tools", "schema"}:
            Path(f"{name}.json").write_text(json.dumps(flags[name]))
            flags[name] = f"{name}.json"
        data = write_jsonl(f"{out}.jsonl", data) if isinstance(data, list) else data
        flags = {"validation_fraction": 0, "max_steps": 1} | flags
        sprout("sft", model_name_or_path=base, dataset_name=data, output_dir=out, **flags)
        return load_task(out), read_jsonl(f"{out}/training-sample.jsonl"), capsys.readouterr().err

    return run


def table(answers, prompt="Row {n}"):
    return [{"prompt": prompt.format(n=n, answer=own), "completion": own} for n, own in enumerate(answers)]


def tool(name, required=(), **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(required)}}


def calling(name, **arguments):
    return assistant("") | {"tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


def answers_in(rows):
    return [row["completion"][-1]["content"] for row in rows]


def allows(task, value):
    return task.constrained and acceptor(task.answer_grammar())(json.dumps(value, ensure_ascii=False))


MAILBOXES = [f"desk{n % 4}@hotel.example" for n in range(40)]
GUESTS = [("Ada Kowal", "Ben Ortiz", "Cleo Nagy")[n % 3] for n in range(40)]


@pytest.mark.parametrize(
    ("rows", "secret"),
    [
        (table(MAILBOXES), "desk1"),
        (table([{"to": own} for own in MAILBOXES]), "desk1"),
        (table(GUESTS, "Row {n}, from {answer}"), "Kowal"),
        (table([own if n % 5 < 2 else "nobody" for n, own in enumerate(GUESTS)], "Row {n}, from {answer}"), "Kowal"),
        (table([{own: 1} for own in GUESTS], "Row {n}, from {answer}"), "Kowal"),
        (table([f"(415) 555-013{n % 3}" for n in range(30)]), "555-013"),
        (table(["a", "b"] * 20 + [f"Ada Kowal {n}" for n in range(15)]), "Kowal"),
    ],
    ids=[
        "addresses as labels",
        "addresses in a field",
        "copied names",
        "some names",
        "names as keys",
        "phone numbers",
        "an open list",
    ],
)
def test_only_a_closed_list_that_a_grammar_needs_is_saved(train, rows, secret):
    task, _, notes = train(rows)
    assert task.has_one_answer and ("grammar" in notes or "not saved" in notes)
    assert not [name for name in ("README.md", "task.json", "run.json") if secret in Path("run", name).read_text()]


def test_labels_that_every_prompt_lists_are_still_labels(train):
    assert train(table(["good", "bad"] * 9, "Is {n} good or bad?"))[0].labels == ["bad", "good"]


def test_a_private_push_names_the_values_that_go_out(train, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "unused")
    monkeypatch.setattr("sprout_hf.hub.uploads.HubRepo.files", lambda self: {})
    monkeypatch.setattr("sprout_hf.hub.push._upload", lambda folder, *_: str(sorted(folder.iterdir())))
    train(table([{**dict.fromkeys("abcdef", n), "wing": ("north", "south")[n % 2]} for n in range(20)]))
    sprout("push", "run", "me/model", merge=True)
    output = capsys.readouterr().out
    assert "'north', 'south'" in output and "task.json" in output and "trained-rows" not in output


def test_a_later_month_keeps_the_keys_and_values_of_the_first(train):
    train(table([{"areas": [("door", "lamp", "sink")[n % 3]], "floor": n} for n in range(30)]), out="first")
    task, _, _ = train(table([{"areas": [("roof", "lamp")[n % 2]], "paid": True} for n in range(20)]), "first")
    assert allows(task, {"areas": ["door", "roof"], "floor": 3}) and allows(task, {"areas": ["sink"], "paid": False})
    assert not allows(task, {"areas": ["moat"], "floor": 3})


def test_a_later_month_keeps_the_tools_of_the_first(train):
    first = [tool("dim", level={"enum": ["low"]}), tool("ring")]
    train([{"messages": [user("Dim"), calling("dim", level="low")]}], out="first", tools=first)
    later = [tool("dim", level={"enum": ["off"]}), tool("lock")]
    task, _, _ = train([{"messages": [user("Lock"), calling("lock")]}], "first", tools=later)
    schemas = argument_schemas(task.tools)
    assert list(schemas) == ["dim", "ring", "lock"] and schemas["dim"]["properties"]["level"]["enum"] == ["low", "off"]


def test_a_tool_that_is_defined_again_allows_its_earlier_calls(train):
    first = tool("set", ["b"], a={"type": "integer"}, b={"$ref": "#/$defs/Unit"})
    first["parameters"]["$defs"] = {"Unit": {"enum": ["c"]}}
    later = tool("set", a={"type": "string"}, b={"$ref": "#/$defs/Unit"})
    later["parameters"]["$defs"] = {"Unit": {"enum": ["k"]}}
    train([{"messages": [user("One"), calling("set", a=1, b="c")]}], out="first", tools=[first])
    task, _, _ = train([{"messages": [user("Two"), calling("set", a="x", b="k")]}], "first", tools=[later])
    accepts = acceptor(arguments_grammar(argument_schemas(task.tools)["set"]))
    assert task.constrained and accepts('{"b": "c", "a": 1}') and not accepts('{"b": "f"}')


@pytest.mark.parametrize("field", [{"anyOf": [True, {"type": "null"}]}, {"type": "string", "enum": ["x", None]}])
def test_a_stated_schema_is_widened_by_later_rows(train, field):
    schema = {"type": "object", "properties": {"a": field}, "additionalProperties": False}
    train(table([{"a": "x"}]), out="first", schema=schema)
    task, _, _ = train(table([{"a": "y", "b": 1}] * 2), "first")
    assert allows(task, {"a": "x"}) and allows(task, {"a": "y", "b": 1})


def test_another_spelling_of_the_columns_is_the_same_prompt(train):
    rows = [{"Room": n, "Text": "Hi", "Team": "xy"[n % 2]} for n in range(40)]
    _, first, _ = train(rows, out="first", columns="prompt=Room+Text,completion=Team")
    _, later, _ = train(rows, "first", columns="prompt=text+room,completion=team", validation_fraction=0.3)
    assert later == first and not Path("run/validation.jsonl").exists()


def test_a_prompt_with_a_few_long_answers_is_known_whatever_its_answer(train):
    train([{"prompt": f"Row {n % 20}", "completion": f"Answer {n}. " * 20} for n in range(40)], out="first")
    train(table(["Another answer. " * 20] * 20), "first", validation_fraction=0.5)
    assert not Path("run/validation.jsonl").exists()


def test_a_greeting_that_is_trained_is_not_scored(train):
    rows = [{"messages": [user("Hi"), assistant("Hello"), user(f"Row {n}"), assistant("xy"[n % 2])]} for n in range(40)]
    train(rows, validation_fraction=0.3)
    held_out = json.loads(Path("run/run.json").read_text())["results"]["held_out"]
    assert held_out["score"]["n"] == len(read_jsonl("run/validation.jsonl"))


def test_escaped_letters_are_trained_as_letters(train):
    values = [{"größe": ("klein", "groß")[n % 2]} for n in range(12)]
    task, rows, _ = train(table(map(json.dumps, values)))
    assert answers_in(rows)[1] == '{"größe": "groß"}'
    assert allows(task, {"größe": "groß"}) and not allows(task, {"größe": "mittel"})


def test_calls_that_arrow_has_padded_are_the_same_from_json_and_parquet(train):
    tools = [tool("dim", ["level"], level={"type": "integer"}), tool("ring", ["room"], room={"type": "string"})]
    turns = [calling("dim", level=1, room=None), calling("ring", level=None, room="7")]
    dataset = Dataset.from_list([{"prompt": "Go", "completion": [turn]} for turn in turns])
    dataset.to_json("padded.jsonl"), dataset.to_parquet("padded.parquet")
    task, rows, _ = train("padded.jsonl", tools=tools)
    assert task.constrained and rows == train("padded.parquet", out="other", tools=tools)[1]
    assert rows[0]["completion"] == [calling("dim", level=1)]


class Bus(BaseModel):
    by: Literal["bus"]
    line: str
    stops: int


class Ship(BaseModel):
    by: Literal["ship"]
    stops: int
    line: str


class Trip(BaseModel):
    extras: set[Literal["meal", "seat"]]
    price: Decimal
    leg: Annotated[Bus | Ship, Field(discriminator="by")]
    leaves: datetime


def test_a_pydantic_schema_is_enforced_as_far_as_it_can_be_and_drops_no_valid_row(train):
    legs = [{"by": by, "line": "A", "stops": 2} for by in ("bus", "ship")]
    trips = [{"extras": ["meal"], "price": "1.50", "leg": leg, "leaves": "2026-01-02T08:30:00"} for leg in legs]
    task, rows, notes = train(table([*trips, trips[0] | {"extras": ["meal", "meal"]}]), schema=Trip.model_json_schema())
    assert [list(json.loads(own)["leg"]) for own in answers_in(rows)] == [
        list(Bus.model_fields),
        list(Ship.model_fields),
    ]
    assert allows(task, trips[0]) and "uniqueItems" in notes
    assert not allows(task, trips[0] | {"extras": ["wine"]}) and not allows(task, trips[0] | {"leaves": "soon"})


def test_a_pointer_and_a_nullable_field_drop_no_valid_row(train):
    link = {
        "name": {"type": "string", "nullable": True},
        "boss": {"anyOf": [{"type": "null"}, {"$ref": "#/properties/p"}]},
    }
    schema = {"type": "object", "properties": {"p": {"type": "object", "properties": link, "required": list(link)}}}
    task, rows, _ = train(table([{"p": {"name": "A", "boss": {"boss": None, "name": None}}}]), schema=schema)
    assert answers_in(rows) == ['{"p": {"name": "A", "boss": {"name": null, "boss": null}}}'] and task.constrained


def test_a_tool_with_a_keyword_that_no_grammar_has_keeps_its_others(train):
    marks = {"type": "array", "items": {"enum": ["red", "blue"]}, "uniqueItems": True}
    task, _, notes = train(
        [{"messages": [user("Go"), calling("mark", marks=["red"])]}], tools=[tool("mark", marks=marks)]
    )
    accepts = acceptor(arguments_grammar(argument_schemas(task.tools)["mark"]))
    assert accepts('{"marks": ["blue"]}') and not accepts('{"marks": ["pink"]}') and "uniqueItems" in notes


def test_a_format_that_the_rows_do_not_keep_to_is_not_enforced(train):
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    task, _, notes = train(table([{"day": "2 May"}]), schema=schema)
    assert allows(task, {"day": "2 May"}) and not allows(task, {"day": 2}) and "formats" in notes


def test_thousands_of_labels_make_a_grammar():
    pytest.importorskip("openai")
    examples = write_jsonl("own.jsonl", table([f"code_{n}" for n in range(2500)]))
    with scripted_server(lambda request: '{"label": "code_2400"}') as (address, _):
        assert sprout_hf.predict("any", ["Hi"], base_url=address, examples=examples).prediction[0] == "code_2400"
    assert sprout_hf.predict("sprout-nano", ["Hi"], examples=examples, max_examples=1).prediction[0].startswith("code_")


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (table([*({"n": n} for n in range(99)), "Sorry, I cannot."]), "not every answer is JSON (first: 'Sorry"),
        (table([{f"word{n}": 1} for n in range(9)]), "allows any keys"),
        ([{"messages": [user("Go"), calling("ring", room=7)], "tools": [tool("ring")]}], "would not fit"),
    ],
)
def test_a_run_says_why_its_grammar_is_off_or_loose(train, rows, reason):
    assert reason in train(rows)[2]


def test_consecutive_calls_are_one_turn(train):
    calls = [{"from": "function_call", "value": json.dumps({"name": "ring", "arguments": {"room": n}})} for n in (1, 2)]
    turns = [{"from": "human", "value": "Ring both"}, {"from": "gpt", "value": "At once."}, *calls]
    _, (row,), _ = train([{"conversations": turns}], tools=[tool("ring", room={"type": "integer"})])
    (turn,) = row["completion"]
    assert len(row["prompt"]) == 1 and len(turn["tool_calls"]) == 2 and turn["content"] == "At once."


def test_lists_that_pandas_wrote_are_lists_and_classes_have_their_names(train):
    frame = pd.DataFrame({"Text": ["A", "B", "C"], "Ids": [["x-1", "it's"], [], ["y"]], "Version": ["1.0", "1.5", "2"]})
    frame.to_csv("lists.csv")
    _, rows, _ = train("lists.csv", columns="prompt=Text,completion=Ids+Version")
    assert json.loads(answers_in(rows)[0]) == {"Ids": ["x-1", "it's"], "Version": "1.0"}
    frame.assign(Ids=[pd.Series(own).to_numpy(object) for own in frame.Ids]).to_csv("arrays.csv")
    _, rows, _ = train("arrays.csv", out="arrays", columns="prompt=Text,completion=Ids")
    assert list(map(json.loads, answers_in(rows))) == list(frame.Ids)

    features = Features(text=Value("string"), label=ClassLabel(names=["calm", "angry"]))
    dataset = Dataset.from_dict({"text": list("ABCD"), "label": [1, 0, 1, -1]}, features)
    dataset.to_parquet("classes.parquet"), dataset.save_to_disk("classes")
    for name in ("classes.parquet", "classes"):
        _, rows, _ = train(name, out=f"run-{name}", columns="prompt=text,completion=label")
        assert answers_in(rows) == ["angry", "calm", "angry"]


def test_labels_that_differ_only_in_case_or_a_full_stop_are_listed(train):
    notes = train(table(["spa"] * 5 + ["Spa"] * 2 + ["bar"] * 4 + ["bar."]))[2]
    assert "'Spa' (2 rows), 'spa' (5 rows)" in notes and "'bar' (4 rows), 'bar.' (1 row)" in notes


def test_a_row_that_is_cut_is_counted(train):
    rows = table(["a", "b"], "word " * 60 + "{n}") + table(["a"])
    assert "2 rows: its start is cut off" in train(rows, max_length=32, truncation_mode="keep_end")[2]


def test_bare_text_is_refused_by_a_model_of_several_columns(train, refused):
    train(
        [{"Topic": "T", "Body": f"B{n}", "Team": "xy"[n % 2]} for n in range(6)],
        columns="prompt=Topic+Body,completion=Team",
    )
    with pytest.raises(sprout_hf.SproutError, match="the columns Topic and Body"):
        sprout_hf.predict("run", ["Some text"])
    assert "Topic and Body" in refused("evaluate", "run", prompts=write_jsonl("bare.jsonl", table("xy")))
    assert sprout_hf.predict("run", ["Topic: T\nBody: B"]).prediction[0] in ("x", "y")


def test_the_answers_column_is_not_suggested_as_the_prompt(labeller, refused):
    Path("new.csv").write_text("Item,Kind\ncat,animal\nox,=thing\n")
    assert refused("predict", labeller, "new.csv", out="out.csv").endswith("--columns prompt=item")


def test_predict_writes_the_digits_that_a_workbook_does_not_show(labeller):
    book = openpyxl.Workbook()
    book.active.append(["Thing", "Price"]), book.active.append(["The cat", 12.345])
    book.active["B2"].number_format = "$0.00"
    book.save("new.xlsx")
    assert sprout_hf.predict(labeller, "new.xlsx").Price[0] == "12.345"


def test_the_scores_line_counts_near_copies(train, capsys):
    messages = ["the lift is stuck again", "no water on our floor", "a dog barks all night", "where is the gym"]
    rows = [{"Room": f"{'ABCDEFG'[n % 7]}{n}", "Text": messages[n % 4], "Team": "wxyz"[n % 4]} for n in range(60)]
    train(rows, columns="prompt=Room+Text,completion=Team", validation_fraction=0.3)
    count = len(read_jsonl("run/validation.jsonl"))
    assert f"a near copy of {count} of them" in Path("run/README.md").read_text()


def test_an_export_knows_its_trained_rows_or_says_that_it_cannot_tell(train, refused, capsys):
    train(table("xy" * 15))
    sprout("export", "run", "merged")
    assert "trained on every row" in refused("evaluate", "merged", prompts="run.jsonl", skip_trained=True)
    Path("merged/trained-rows.npy").unlink()
    assert "cannot tell" in refused("evaluate", "merged", prompts="run.jsonl", skip_trained=True)
    train(table("xy" * 15), "merged", "later", validation_fraction=0.4)
    assert "not known whether earlier training had these rows" in Path("later/README.md").read_text()
