"""Several and nested columns, the suggested `--columns`, and files as other tools export them."""

import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import assistant, sprout, user, write_jsonl
from reading import read_split

from sprout_hf.errors import SproutError

TICKETS = "Subject,Body,Team,Urgent,Refund\nNo towels,Nobody has come since noon,rooms,no,4.50\nFlood,The bath is overflowing,repairs,yes,\n"  # noqa: E501
PRICE = {"type": "function", "function": {"name": "price", "arguments": {"item": "tea"}}}


def rows(data, **options):
    return read_split(data, "supervised", **options)[0]


def pairs(data, **options):
    return [(row["prompt"][-1]["content"], row["completion"][-1]["content"]) for row in rows(data, **options)]


def hint(data):
    with pytest.raises(SproutError) as error:
        rows(data)
    return shlex.split(re.search(r"--columns (\S+)", str(error.value))[1])[0].rstrip(",")


def reply(text):
    choice = {"index": 0, "message": assistant(text) | {"refusal": None}, "finish_reason": "stop"}
    return {"id": f"reply-{text}", "object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 9}}


def test_several_inputs_are_named_lines_and_several_answers_one_object():
    Path("a.csv").write_text(TICKETS + "Thanks,Not yet answered,,,\n")
    assert pairs("a.csv", columns="prompt=Subject+Body,completion=Team + Urgent+Refund") == [
        ("Subject: No towels\nBody: Nobody has come since noon", '{"Team": "rooms", "Urgent": "no", "Refund": "4.50"}'),
        ("Subject: Flood\nBody: The bath is overflowing", '{"Team": "repairs", "Urgent": "yes", "Refund": null}'),
    ]
    Path("a.csv").write_text(TICKETS)
    assert hint("a.csv") == "prompt=subject+body,completion=team+urgent+refund"
    with pytest.raises(SproutError, match="no column 'Title'"):
        rows("a.csv", columns="prompt=Title+Body,completion=Team")


def test_a_path_names_a_nested_field_unless_a_column_has_that_name():
    record = {"Ticket": {"Body": "nested"}, "choices": [{"text": "first"}, {"text": "second"}], "a": "1", "b": "2"}
    assert pairs([record], columns="prompt=ticket.body,completion=choices.1.text") == [("nested", "second")]
    named = record | {"ticket.body": "own", "a+b": "3"}
    assert pairs([named], columns="prompt=ticket.body,completion=a+b") == [("own", "3")]
    Path("a.csv").write_text('ticket,team\n"{""body"": ""in a cell""}",x\n')
    assert pairs("a.csv", columns="prompt=ticket.body,completion=team") == [("in a cell", "x")]


def test_the_hint_for_a_labelling_tools_export_trains_on_the_label():
    def task(number, text, label):
        result = {"from_name": "mood", "type": "choices", "value": {"choices": [label]}}
        return {"id": number, "data": {"text": text}, "annotations": [{"id": 7 + number, "result": [result]}]}

    data = [task(0, "The lift is broken.", "sad"), task(1, "What a fine pool.", "glad")]
    assert pairs(data, columns=hint(data)) == [("The lift is broken.", "sad"), ("What a fine pool.", "glad")]


def test_the_hint_skips_an_answer_that_is_the_same_in_every_row():
    spans = [[{"start": 0, "end": 3, "label": "NAME"}], [{"start": 0, "end": 2}, {"start": 7, "end": 10}]]
    data = [
        {"text": text, "spans": own, "answer": "accept"}
        for text, own in zip(["Ada ran.", "Bo met Cal."], spans, strict=True)
    ]
    assert [json.loads(answer) for _, answer in pairs(data, columns=hint(data))] == spans


def test_a_batchs_results_have_answers_and_no_prompt_to_suggest():
    data = [{"custom_id": text, "response": {"status_code": 200, "body": reply(text)}} for text in ("Oak.", "Elm.")]
    assert hint(data) == "prompt=A,completion=response.body.choices.0.message.content"
    joined = [row | {"topic": "A tree?"} for row in data]
    assert pairs(joined, columns="prompt=topic,completion=response.body") == [("A tree?", "Oak."), ("A tree?", "Elm.")]


@pytest.mark.parametrize("stored", [lambda value: value, json.dumps])
def test_an_api_reply_gives_its_message(stored):
    assert pairs([{"prompt": "A tree?", "response": stored(reply("Oak."))}]) == [("A tree?", "Oak.")]


def test_squads_flat_rows_are_read_and_its_nested_file_is_refused_with_the_cause():
    flat = {"context": "Pip is two.", "question": "How old?", "answers": {"text": ["two"], "answer_start": [7]}}
    assert pairs([flat]) == [("How old?\n\nPip is two.", "two")]
    nested = {"version": "1", "data": [{"paragraphs": [{"context": "Pip is two.", "qas": [{"question": "How old?"}]}]}]}
    Path("a.json").write_text(json.dumps(nested))
    with pytest.raises(SproutError, match=r"rows nested in lists \(data > paragraphs > qas\)"):
        rows("a.json")


def test_calls_and_tools_as_json_text_become_real_ones():
    tools = [{"name": "price", "description": "Costs", "parameters": {"item": {"type": "str, optional"}}}]
    (row,) = rows([{"query": "Tea?", "answers": json.dumps([PRICE["function"]]), "tools": json.dumps(tools)}])
    assert row["completion"] == [assistant("") | {"tool_calls": [PRICE]}]
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}}
    assert row["tools"] == [{"type": "function", "function": tools[0] | {"parameters": parameters}}]


def test_calls_and_results_among_a_messages_parts_become_real_ones():
    call = {"type": "tool_use", "id": "c1", "name": "price", "input": {"item": "tea"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "3"}]}
    turns = [user("Tea?"), assistant([{"type": "text", "text": "Wait."}, call]), user([result]), assistant("Three.")]
    assert rows([{"messages": turns}])[0]["completion"] == [
        assistant("Wait.") | {"tool_calls": [{"id": "c1"} | PRICE]},
        {"role": "tool", "content": "3", "tool_call_id": "c1"},
        assistant("Three."),
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_the_output_of_predict_trains_on_the_prediction(labeller, suffix):
    Path("in.csv").write_text("Thing\nThe box 3\nThe cat 4\n")
    sprout("predict", labeller, "in.csv", out=(out := f"out.{suffix}"))
    assert pairs(out, columns=hint(out)) == [("The box 3", "=thing"), ("The cat 4", "animal")]


def test_a_correction_overrules_a_prediction_and_a_doubtful_one_is_dropped():
    row = {"prompt": "Tea?", "prediction": '{"n": 1}', "prediction.n": "1", "probability": 0.5, "correction": ""}
    edits = [{"prediction.n": "1.0"}, {"correction": '{"n": 2}'}, {"prediction.n": "3"}, {"prediction_cut_off": True}]
    kept, account = read_split([row | edit for edit in edits], "supervised")
    assert [own["completion"][0]["content"] for own in kept] == ['{"n": 1}', '{"n": 2}']
    assert ["prediction.n differs" in account.drops[0].cause, "cut off" in account.drops[1].cause] == [True, True]
    assert pairs([row | edits[1]], columns="prompt=prompt,completion=correction") == [("Tea?", '{"n": 2}')]


def test_a_recipe_reads_several_files(tiny):
    names = [write_jsonl(f"{n}.jsonl", [{"prompt": f"Hi {n}", "completion": "Yes"}] * n) for n in (1, 2)]
    sprout("sft", model_name_or_path=tiny, dataset_name=names, max_steps=1, output_dir="out")
    data = json.loads(Path("out/run.json").read_text())["data"]
    assert (data["name"], data["train"]["kept"]) == ("1.jsonl + 2.jsonl", 3)
