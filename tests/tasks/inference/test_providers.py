"""The teacher keeps to each provider's rules, and reads each one's replies."""

import json
import re
from pathlib import Path

import providers
import pytest
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from providers import asked, completion
from servers import Response, scripted_server

pytest.importorskip("openai")

AISLES = {"pear": "fruit", "leek": "vegetable", "brie": "dairy"}
GOODS = [f"Some {name} {number}" for number in range(8) for name in AISLES]
AZURE = "/deployments/big?api-version=2024-10-21"


def aisle(text):
    return AISLES[re.search("|".join(AISLES), text)[0]]


def labelled(padding=""):
    rows = [{"prompt": f"Old {name} {n}{padding}", "completion": AISLES[name]} for n in range(10) for name in AISLES]
    return write_jsonl("labelled.jsonl", rows)


def new(prompts):
    return write_jsonl("new.jsonl", [{"prompt": prompt} for prompt in prompts])


def teach(answer, prompts=GOODS, path="", **flags):
    """Return the rows that `sprout predict` writes, and its requests."""
    with scripted_server(answer) as (address, requests):
        sprout("predict", "big", new(prompts), base_url=address + path, out="taught.jsonl", **flags)
    return read_jsonl("taught.jsonl"), requests


def predictions(rows):
    return [row["prediction"] for row in rows]


def schema_file(schema):
    Path("schema.json").write_text(json.dumps(schema))
    return "schema.json"


@pytest.mark.parametrize("name", ["gpt_5", "claude", "azure", "gemini", "proxy", "ollama", "llama_cpp"])
def test_the_guides_two_commands_work_with(name, tiny, monkeypatch):
    monkeypatch.setenv("SPROUT_API_KEY", "azure-key")
    prompts = [*GOODS, "A leek as a weapon"]
    path = AZURE if name == "azure" else ""
    rows, _ = teach(getattr(providers, name)(aisle), prompts, path, examples=labelled(), system="Name the aisle.")
    assert predictions(rows) == [*map(aisle, GOODS), None if name == "gemini" else "vegetable"]
    files = ["labelled.jsonl", "taught.jsonl"]
    sprout("sft", model_name_or_path=tiny, dataset_name=files, max_steps=1, output_dir="run")
    trained = json.loads(Path("run/run.json").read_text())["data"]["train"]["kept"]
    assert trained + len(read_jsonl("run/validation.jsonl")) == 30 + len(prompts) - (name == "gemini")
    assert json.loads(Path("run/task.json").read_text())["labels"] == sorted(AISLES.values())


@pytest.mark.parametrize("provider", [providers.gpt_5, providers.claude])
def test_a_refused_temperature_is_left_out_with_one_note(provider, capsys):
    rows, requests = teach(provider(aisle), examples=labelled(), temperature=0.3, repetition_penalty=1.1)
    assert predictions(rows) == list(map(aisle, GOODS)) and "temperature" not in requests[-1]
    assert capsys.readouterr().err.count("refuses the parameter temperature") == 1


def test_the_temperature_stays_where_only_top_p_beside_it_is_refused(capsys):
    rows, requests = teach(providers.claude(aisle, takes_temperature=True), examples=labelled(), temperature=0.3)
    assert predictions(rows) == list(map(aisle, GOODS))
    assert requests[-1]["temperature"] == 0.3 and "top_p" not in requests[-1]
    assert capsys.readouterr().err.count("refuses the parameter") == 1


def test_an_error_that_quotes_a_row_costs_the_others_no_parameter():
    def answer(request):
        return (400, {}, f"Flagged: {asked(request)}") if "seed" in asked(request) else "Fine."

    rows, requests = teach(answer, ["A poppy seed at room temperature", "A pear"], batch_size=1)
    assert predictions(rows) == [None, "Fine."] and requests[-1].keys() >= {"seed", "temperature"}


ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "grams": {"type": "integer", "default": 0}},
    "required": ["name"],
}
ORDER = {
    "type": "object",
    "$defs": {"Item": ITEM},
    "properties": {
        "gift": {"oneOf": [{"$ref": "#/$defs/Item", "description": "A present."}, {"type": "null"}]},
        "size": {"enum": ["small", "large"]},
        "note": {"type": "string", "nullable": True},
    },
    "required": ["gift"],
}
ITEMS = {"type": "array", "items": {"$ref": "#/$defs/Item"}, "uniqueItems": True, "$defs": {"Item": ITEM}}


@pytest.mark.parametrize("provider", [providers.gpt_5, providers.claude])
@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (
            ORDER,
            {"gift": {"name": "fig", "grams": None}, "size": None, "note": None},
            {"gift": {"name": "fig"}, "note": None},
        ),
        (ORDER, {"gift": None, "size": None, "note": "Hi"}, {"gift": None, "note": "Hi"}),
        (ITEMS, [{"name": "fig", "grams": None}], [{"name": "fig"}]),
        ({"type": "integer"}, 7, 7),
    ],
)
def test_a_schema_is_sent_in_its_strict_form_and_the_answer_has_the_stated_one(provider, schema, written, expected):
    rows, requests = teach(provider(lambda text: written), ["An order"], schema=schema_file(schema))
    assert requests[-1]["response_format"]["json_schema"]["strict"] is True
    assert predictions(rows) == [json.dumps(expected)]


def test_examples_of_a_list_are_shown_in_the_object_that_is_asked_for():
    examples = write_jsonl("own.jsonl", [{"prompt": f"No. {n}", "completion": f"[{n}, 2]"} for n in range(6)])
    rows, requests = teach(providers.gpt_5(lambda text: [9, 2]), ["No. 9"], examples=examples)
    assert predictions(rows) == ["[9, 2]"] and list(json.loads(requests[-1]["messages"][1]["content"])) == ["answer"]


def test_a_schema_without_a_strict_form_is_still_sent_or_else_stated_and_checked_here(capsys):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    answers = {"A": {"pears": 2}, "B": {"pears": "two"}}
    rows, requests = teach(providers.claude(answers.get), answers, schema=schema_file(schema), system="Count.")
    assert requests[0]["response_format"]["json_schema"] == {"name": "answer", "schema": schema}
    assert predictions(rows) == ['{"pears": 2}', None] and "two" in rows[1]["prediction_invalid"]
    system = requests[-1]["messages"][0]["content"]
    assert system.startswith("Count.") and system.endswith(json.dumps(schema))
    assert capsys.readouterr().err.count("refuses this response_format") == 1


@pytest.mark.parametrize("provider", [providers.gpt_5, providers.claude])
@pytest.mark.parametrize("labels", [['12" pizza', "salad", "soup"], [f"shelf_{n}" for n in range(2100)]], ids=len)
def test_labels_that_a_strict_enum_may_not_hold_still_work(provider, labels):
    examples = write_jsonl("own.jsonl", [{"prompt": f"No. {n}", "completion": own} for n, own in enumerate(labels)])
    answers = {"A": labels[0], "B": labels[-1], "C": "no_such_label"}
    rows, requests = teach(provider(answers.get), answers, examples=examples, constrain="true")
    assert predictions(rows) == [labels[0], labels[-1], None] and rows[2]["prediction_invalid"]
    assert ("response_format" in requests[-1]) == (provider is providers.claude)


def test_json_is_read_from_one_fence_but_not_guessed_from_two():
    answers = {
        "A": '```json\n{"name": "fig"}\n```',
        "B": '```\n{"name": "fig"}\n```',
        "C": '{"name": "```1```"}',
        "D": '```json\n{"name": "fig"}\n``` or ```json\n{"name": "date"}\n```',
        "E": '{"name": null}',
    }
    rows, _ = teach(lambda request: answers[asked(request)], answers, schema=schema_file(ITEM))
    assert predictions(rows) == ['{"name": "fig"}', '{"name": "fig"}', answers["C"], None, None]


@pytest.mark.parametrize(
    ("context", "fingerprint", "words"),
    [(4096, "fp_ollama", 128), (3000, "fp_ollama", 90), (4096, None, 128), (2048, None, 300)],
)
def test_a_prompt_that_ollama_cuts_stops_the_job(context, fingerprint, words, refused):
    """The examples only just exceed the context, except in the last case."""
    contexts = [context]

    def answer(request):
        return providers.ollama(aisle, contexts[-1], fingerprint)(request)

    with scripted_server(answer) as (address, requests):
        flags = {"base_url": address, "examples": labelled(" so" * words), "out": "taught.jsonl"}
        assert "OLLAMA_CONTEXT_LENGTH" in refused("predict", "big", new(GOODS), **flags)
        assert len({asked(request) for request in requests}) < len(GOODS) and not Path("taught.jsonl").exists()
        contexts.append(16384)
        sprout("predict", "big", "new.jsonl", **flags)
    assert predictions(read_jsonl("taught.jsonl")) == list(map(aisle, GOODS))


def test_a_prompt_that_nearly_fills_ollamas_context_is_checked_once_and_only_a_longer_row_is_refused():
    prompts = [*GOODS, "A pear" + " so" * 200]
    rows, requests = teach(providers.ollama(aisle), prompts, examples=labelled(" so" * 122))
    assert predictions(rows) == [*map(aisle, GOODS), None] and "OLLAMA_CONTEXT_LENGTH" in rows[-1]["prediction_refusal"]
    assert len(requests) == len(prompts) + 2


def test_the_probability_is_that_of_the_answer_without_its_reasoning():
    rows, _ = teach(providers.llama_cpp(aisle), GOODS[:2], examples=labelled())
    assert [row["probability"] for row in rows] == [0.8, 0.8]


def test_reasoning_is_left_out_of_the_probability_in_other_forms_too():
    inline = [("<think>", 1), ("Yes", 0.1), ("</think>", 1), ("Yes", 0.7)]
    channels = [("<|analysis|>", 1), ("Yes", 0.1), ("<|final|>", 1), ("Yes", 0.6)]
    answers = {
        "A": completion("<think>Yes</think>Yes", tokens=inline),
        "B": completion("Yes", tokens=channels, reasoning="Yes"),
        "C": completion("Yes", tokens=[("Hm", 0.1)], reasoning="Hm"),
    }
    rows, _ = teach(lambda request: answers[asked(request)], answers)
    assert [(row["prediction"], row["probability"]) for row in rows] == [("Yes", 0.7), ("Yes", 0.6), ("Yes", None)]


def test_a_model_that_only_thinks_stops_the_job_and_can_be_told_not_to(refused):
    with scripted_server(providers.llama_cpp(aisle, thought=5000)) as (address, requests):
        flags = {"base_url": address, "examples": labelled(), "out": "taught.jsonl"}
        assert "--reasoning_effort" in refused("predict", "big", new(GOODS), **flags, batch_size=1)
        assert len(requests) == 11
        sprout("predict", "big", "new.jsonl", **flags, reasoning_effort="none")
    assert predictions(read_jsonl("taught.jsonl")) == list(map(aisle, GOODS))


def test_reasoning_effort_is_passed_on_and_never_dropped(refused):
    rows, requests = teach(providers.gpt_5(aisle), examples=labelled(), reasoning_effort="low")
    assert predictions(rows) == list(map(aisle, GOODS)) and requests[-1]["reasoning_effort"] == "low"
    with scripted_server(providers.gpt_5(aisle)) as (address, _):
        error = refused("predict", "big", "new.jsonl", base_url=address, reasoning_effort="lots", out="other.csv")
    assert "takes 'minimal'" in error
    assert "needs --base_url" in refused("predict", "big", "new.jsonl", reasoning_effort="low", out="other.csv")


def test_content_may_be_a_list_of_parts():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]
    parts += [{"type": "text", "text": "Good "}, {"type": "text", "text": "day."}]
    assert predictions(teach(lambda request: completion(parts), ["Hi"])[0]) == ["Good day."]


def test_arguments_may_be_an_object_or_empty():
    tools = [{"name": "stock", "parameters": {"type": "object", "properties": {"shelf": {"type": "integer"}}}}]
    Path("tools.json").write_text(json.dumps(tools))
    written = {"A": {"shelf": 3}, "B": "", "C": '{"shelf": 3}', "D": '{"shelf": ', "E": {"shelf": "3"}}

    def answer(request):
        call = {"id": "1", "type": "function", "function": {"name": "stock", "arguments": written[asked(request)]}}
        return completion(None, "tool_calls", tool_calls=[call])

    rows, _ = teach(answer, written, tools="tools.json")
    assert [row["prediction.arguments"] for row in rows] == [{"shelf": 3}, {}, {"shelf": 3}, None, None]
    assert [bool(row["prediction_invalid"]) for row in rows] == [False, False, False, True, True]


def test_each_tool_result_in_the_history_names_its_call():
    def calls(*names):
        return assistant("") | {"tool_calls": [{"name": name, "arguments": {}} for name in names]}

    def result(tool, **more):
        return {"role": "tool", "content": f"From {tool}", **more}

    history = [user("Pears?"), calls("price", "stock"), result("stock", name="stock"), result("price")]
    history += [assistant("Plenty."), user("When?"), calls("hours"), result("hours")]
    rows, requests = teach(providers.gpt_5(lambda text: 9), [history])
    messages = requests[-1]["messages"]
    names = {call["id"]: call["function"]["name"] for turn in messages for call in turn.get("tool_calls", ())}
    paired = [(names[turn["tool_call_id"]], turn["content"]) for turn in messages if turn["role"] == "tool"]
    assert paired == [(name, f"From {name}") for name in ("stock", "price", "hours")] and rows[0]["prediction"]


@pytest.mark.parametrize("path", [AZURE, AZURE.replace("?", "/chat/completions?")])
def test_a_query_in_the_address_stays_behind_the_path(path, monkeypatch):
    monkeypatch.setenv("SPROUT_API_KEY", "azure-key")
    rows, _ = teach(providers.azure(aisle), GOODS[:1], path, examples=labelled())
    assert predictions(rows) == ["fruit"]


def test_azures_key_does_not_follow_a_redirect(monkeypatch, refused):
    monkeypatch.setenv("SPROUT_API_KEY", "azure-key")
    with (
        scripted_server(lambda request: "Hello.") as (elsewhere, strays),
        scripted_server(lambda request: Response("", 307, {"Location": elsewhere})) as (address, _),
    ):
        assert "status 307" in refused("predict", "big", new(["Hi"]), base_url=address + AZURE, out="taught.csv")
    assert not strays
