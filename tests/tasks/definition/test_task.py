"""The task that is learnt from rows or stated with flags, and the chat template that carries it."""

import json
from copy import deepcopy
from pathlib import Path

import jsonschema
import pytest
from helpers import assistant, user
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read_split
from templates import NAMES, tokenizer_for

from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.schemas import acceptor
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import add_tools, with_defaults
from sprout_hf.tokenization.chat import ChatFormat

HOSTILE = 'Be "kind" {{ 7*7 }} {% generation %} {# a #} \\n it\'s é\r\n"""\n```\nstrftime_now(\'%Y\') {'
PROPERTIES = {"note": {"type": "string"}, "city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "description": "", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": WEATHER}]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats(-99, 99, width=16) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b", "é"]), inner),
    max_leaves=6,
)


def system(content):
    return {"role": "system", "content": content}


def calling(content="", **arguments):
    return assistant(content) | {
        "tool_calls": [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    }


def learn(answers, prompt="Row {}", inherited=None, trains_on_answers=True, **columns):
    turns = [own if isinstance(own, dict) else assistant(own) for own in answers]
    rows = [{"prompt": [user(prompt.format(n))], "completion": [turn], **columns} for n, turn in enumerate(turns)]
    return learn_task(lambda: iter(rows), Task(), inherited or Task(), trains_on_answers)


def read(rows, purpose="supervised", **options):
    for name in options.keys() & {"tools", "schema"}:
        Path(name).write_text(json.dumps(options[name]))
        options[name] = name
    return read_split(rows, purpose, **options)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), JSON_VALUES), min_size=1, max_size=6),
    st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}, {"ensure_ascii": False}]),
)
def test_a_learnt_schema_allows_every_answer_as_it_was_written(values, style):
    task = learn(texts := [json.dumps(value, **style) for value in values])
    assert task.kind == "json" and task.constrained and all(map(acceptor(task.answer_grammar()), texts))
    for value in values:
        jsonschema.validate(value, task.schema)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ('{"team": "a", "name": "Zed", "n": 7}', True),
        ('{"team": "b", "name": null}', True),
        ("none", True),
        ('{"team": "c", "name": null}', False),
        ('{"name": null, "team": "a"}', False),
        ('{"team":"a","name":null}', False),
        ('{"team": "a"}', False),
        ('{"team": "a", "name": null, "n": "7"}', False),
        ('{"team": "a", "name": null, "other": 1}', False),
    ],
)
def test_the_grammar_has_the_trained_keys_order_types_and_spacing(text, allowed):
    values = [
        {"team": "xy"[n % 2], "name": f"N{n}" if n % 3 else None} | ({"n": n} if n % 4 else {}) for n in range(30)
    ]
    task = learn([*map(json.dumps, values), "none", "none"])
    assert acceptor(task.answer_grammar())(text.replace('"a"', '"x"').replace('"b"', '"y"')) == allowed


def test_what_a_new_row_may_vary_is_left_open():
    assert not learn([str(n % 12) for n in range(40)] + ["70", "81"]).constrained  # sums
    assert learn([str(n % 12) for n in range(40)]).constrained  # classes with numbers
    copied = learn([json.dumps({"city": ("Oslo", "Rome")[n % 2]}) for n in range(40)], "Oslo or Rome, {}")
    keys_are_data = learn([json.dumps({f"word{n}": "noun"}) for n in range(40)])
    assert acceptor(copied.answer_grammar())('{"city": "Bern"}') and acceptor(keys_are_data.answer_grammar())(
        '{"x": 1}'
    )
    assert not learn([json.dumps({"a": n}) for n in range(20)] + [f"I cannot say {n}." for n in range(5)]).constrained
    assert not learn(
        ["yes", "no"] * 5, trains_on_answers=False
    ).constrained  # GRPO's answers are not what the model writes


def test_the_kind_comes_from_all_rows():
    assert learn(["a", "b"] * 1500 + ["late"]).labels == ["a", "b", "late"]
    assert learn([f"A sentence, number {n}." for n in range(9)]).kind == "text"
    calls = learn([calling(city="Oslo")] * 3, tools=TOOLS)
    assert (calls.kind, calls.tools, calls.constrained, calls.has_preamble) == ("tool_calls", TOOLS, True, False)
    assert learn([calling(city="Oslo")] * 3 + ["No."], tools=TOOLS).has_preamble
    assert not learn([calling(town="Oslo")] * 3, tools=TOOLS).constrained


def test_further_training_keeps_the_task():
    first = Task("labels", ["a", "b", "c"], constrained=True, system="Sort.", columns={"prompt": "Thing"})
    later = learn(["a", "a", "d"], inherited=first)
    assert (later.labels, later.system, later.columns) == (["a", "b", "c", "d"], "Sort.", first.columns)
    assert learn([f"A sentence, number {n}." for n in range(9)], inherited=first).kind == "text"


def test_further_training_makes_no_labels_of_open_answers_or_of_a_chat():
    sums = [str(n % 12) for n in range(40)] + ["70", "81"]
    assert not learn(sums, inherited=learn(sums)).constrained
    chat = ["a", "b"] * 6 + [
        f"A whole reply, number {n}, that runs on for much longer than a label would." for n in range(8)
    ]
    assert learn(chat, inherited=learn(["a", "b"] * 6)) == Task()
    assert not learn(["a", "b"] * 30 + [f"Reply {n}." for n in range(25)]).constrained


def test_an_answer_takes_the_order_of_the_alternative_that_it_fits():
    first, second = (
        {"properties": dict.fromkeys(keys, True), "additionalProperties": False} for keys in ("kxn", "kny")
    )
    schema = {"anyOf": [{"$ref": "#/$defs/first"}, second], "$defs": {"first": first}}
    rows, _ = read([{"prompt": "Hi", "completion": dict.fromkeys(keys, 1)} for keys in ("nxk", "ykn")], schema=schema)
    assert ["".join(json.loads(row["completion"][0]["content"])) for row in rows] == ["kxn", "kny"]


def test_the_name_of_a_template_argument_is_never_code():
    tokenizer = deepcopy(tokenizer_for("qwen3"))
    expected = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, enable_thinking=False)
    tokenizer.chat_template = with_defaults(
        tokenizer, Task(chat_template_kwargs={"a-b %}": 1, "enable_thinking": False})
    )
    assert tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True) == expected


def test_only_a_system_message_that_all_rows_share_is_the_tasks():
    rows = [{"prompt": [system(text), user("Hi")], "completion": [assistant("Yes")]} for text in ("A", "A", "B")]
    assert learn_task(lambda: iter(rows[:2]), Task(), Task(), True).system == "A"
    assert learn_task(lambda: iter(rows), Task(), Task(), True).system is None


def test_stated_tools_and_system_reach_every_row_and_arguments_take_the_schemas_order():
    tools = deepcopy(TOOLS)
    tools[0]["function"]["parameters"]["required"] = ["city"]
    as_text = {"prompt": "Rain?", "completion": '{"name": "weather", "arguments": {"days": 2, "city": "Oslo"}}'}
    own_system = {"prompt": [system("Old."), user("Sun?")], "completion": [calling(days=1, note="x", city="Rome")]}
    rows, account = read([as_text, own_system], system="New.", tools={"tools": tools})
    assert [(row["prompt"][0], len(row["prompt"]), row["tools"]) for row in rows] == [(system("New."), 2, tools)] * 2
    arguments = [row["completion"][0]["tool_calls"][0]["function"]["arguments"] for row in rows]
    assert list(map(list, arguments)) == [["city", "days"], ["city", "note", "days"]]
    assert "--system replaces" in "".join(account.notes.lines())


def test_a_stated_schema_orders_the_answers_and_drops_those_that_break_it():
    answers = ['{"days":2.0,"city":"é"}', '{"days": "two"}', "Sorry."]
    schema = {"type": "object", "properties": PROPERTIES | {"days": {"type": "number"}}}
    rows, account = read([{"prompt": "Hi", "completion": own} for own in answers], schema=schema)
    assert [row["completion"][0]["content"] for row in rows] == ['{"city": "é", "days": 2.0}']
    assert len(account.drops) == 2 and "--schema" in account.drops[0].cause


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [1]}, "does not hold a list of tools"),
        ({"tools": TOOLS * 2}, "a name of its own"),
        ({"schema": {"type": "thing"}}, "no grammar can be made"),
        ({"schema": []}, "cannot read schema"),
        ({"system": "Stop <|end|>"}, "control token"),
        ({"system": "Be kind.", "purpose": "text"}, "--system is for prompts and answers"),
    ],
)
def test_what_cannot_be_stated_is_refused(options, cause):
    with pytest.raises(SproutError, match=cause):
        read([{"prompt": "Hi", "completion": "Yes"}], **options)


@pytest.mark.parametrize("name", NAMES[::6])
def test_a_bare_message_gets_the_trained_prompt_and_a_callers_own_wins(name):
    trained = deepcopy(tokenizer_for(name))
    add_tools(trained)
    saved, chat = deepcopy(trained), ChatFormat(trained)
    saved.chat_template = with_defaults(saved, Task(system="Earlier."))
    saved.chat_template = with_defaults(saved, Task(system=HOSTILE, tools=TOOLS))
    other, bare = [{"type": "function", "function": WEATHER | {"name": "other"}}], ChatFormat(saved, chat.date)
    if not chat._probe([system("A"), user("B")], chat.layout):
        pytest.skip("this template takes no system message")
    assert bare.prompt([user("Hi")], {}) == chat.prompt([system(HOSTILE), user("Hi")], {"tools": TOOLS})
    given = [system("Mine."), user("Hi")], {"tools": other}
    assert bare.prompt(*given) == chat.prompt(*given)


def test_a_template_without_tools_gets_them_in_the_hermes_form():
    tokenizer, result = deepcopy(tokenizer_for("phi3")), {"role": "tool", "content": "rain"}
    plain = tokenizer.apply_chat_template([user("Hi"), assistant("Yes")], tokenize=False)
    add_tools(tokenizer)
    assert tokenizer.apply_chat_template([user("Hi"), assistant("Yes")], tokenize=False) == plain
    text = tokenizer.apply_chat_template([user("Hi"), calling(city="é"), result, result], TOOLS, tokenize=False)
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in text
    assert '<|assistant|>\n<tool_call>\n{"name": "weather", "arguments": {"city": "é"}}\n</tool_call><|end|>' in text
    assert "<|user|>\n" + "\n".join(["<tool_response>\nrain\n</tool_response>"] * 2) + "<|end|>" in text
    add_tools(with_own := deepcopy(tokenizer_for("qwen2_5")))
    assert with_own.chat_template == tokenizer_for("qwen2_5").chat_template
