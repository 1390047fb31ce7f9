import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, load_dataset
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from reading import read_split

from sprout_hf import SproutError

SYSTEM = {"role": "system", "content": "s"}
ANSWERED = {"prompt": [user("q")], "completion": [assistant("a")]}
PAIR = {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}
CALLING = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}


def convert(record, purpose="any", **options):
    rows, account = read_split([record], purpose, **options)
    return rows[0] if rows else next(iter(account.counts["train"].reasons))


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"messages": [user("q"), assistant("a")], "text": "unused"}, ANSWERED),
        ({"messages": [user([{"type": "text", "text": "q"}]), assistant("a")]}, ANSWERED),
        ({"messages": json.dumps([user("q"), assistant("a")])}, ANSWERED),
        ({"conversations": [HUMAN, GPT], "system": "s"}, ANSWERED | {"prompt": [SYSTEM, user("q")]}),
        ({"instruction": "q", "input": "", "output": "a"}, ANSWERED),
        ({"instruction": "q", "input": "i", "output": "a"}, ANSWERED | {"prompt": [user("q\n\ni")]}),
        ({"instruction": "q", "output": "a", "history": [["x", "y"]]},
         ANSWERED | {"prompt": [user("x"), assistant("y"), user("q")]}),
        (ANSWERED, ANSWERED),
        ({"text": " plain\n", "url": "unused"}, {"text": " plain\n"}),
        ({"Question": "q", "answer": "a"}, ANSWERED),
        ({"system_prompt": "s", "question": "q", "response": "a"}, ANSWERED | {"prompt": [SYSTEM, user("q")]}),
        ({"instruction": "q", "context": "c", "response": "a"}, ANSWERED | {"prompt": [user("q\n\nc")]}),
        ({"input": "q", "output": "a"}, ANSWERED),
        ({"question": "q", "input": "c", "output": "a"}, ANSWERED | {"prompt": [user("q\n\nc")]}),
        ({"messages": [user("q")], "response": "a"}, ANSWERED),
        ([user("q"), assistant("a")], ANSWERED),
        ({"conversation": [{"speaker": "Customer", "text": "q"}, {"speaker": "AI", "text": "a"}]}, ANSWERED),
        ({"system_instruction": {"parts": [{"text": "s"}]},
          "contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]},
         ANSWERED | {"prompt": [SYSTEM, user("q")]}),
        ({"text": "Human: q\nAssistant: a"}, ANSWERED),
        ({"text": "### Human: q### Assistant: a"}, ANSWERED),
        ({"prompt": "\n\nHuman: x\n\nAssistant: y\n\nHuman: q\n\nAssistant:", "completion": " a"},
         ANSWERED | {"prompt": [user("x"), assistant("y"), user("q")]}),
        ({"prompt": "Human: x\nAssistant: y\nSum up.", "completion": "a"},
         ANSWERED | {"prompt": [user("Human: x\nAssistant: y\nSum up.")]}),
        ({"prompt": "q", "completion": "  a\n"}, ANSWERED | {"completion": [assistant("  a\n")]}),
        ({"prompt": "q", "completion": {"text": "é", "n": [1.5, None]}},
         ANSWERED | {"completion": [assistant('{"text": "é", "n": [1.5, null]}')]}),
        ({"prompt": "q", "completion": [{"role": "user", "name": "Bo"}]},
         ANSWERED | {"completion": [assistant('[{"role": "user", "name": "Bo"}]')]}),
        ({"instruction": "q", "input": float("nan"), "output": "a"}, ANSWERED),
        (ANSWERED | {"label": False}, ANSWERED | {"label": False}),
        ({"messages": [user("q"), assistant("a"), user("b"), assistant("c") | {"train": False}]}, ANSWERED),
        ({"messages": [user("q"), assistant("a") | {"weight": 0.0}]}, "untrained"),
        ({"conversations": [HUMAN, {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                            {"from": "observation", "value": "r"}, GPT]},
         ANSWERED | {"completion": [CALLING, {"role": "tool", "content": "r"}, assistant("a")]}),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "completion": "c"}, PAIR),
        (PAIR, PAIR),
        ({"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, PAIR),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, PAIR),
        ({"instruction": "q", "output": "c", "chosen": "a", "rejected": "b"}, PAIR),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "b"}}, PAIR),
        ({"input": {"messages": [user("q")]}, "preferred_output": [assistant("a")],
          "non_preferred_output": [assistant("b")]}, PAIR),
        ({"messages": [user("q"), {"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"messages": [user([{"type": "image_url"}]), assistant("a")]}, "images"),
        ({"prompt": "q <|assistant|>", "completion": "a"}, "control_token"),
        ({"text": "a<|endoftext|>b"}, "control_token"),
        ({"messages": [user("q"), assistant("a"), user("and?")]}, "malformed"),
        ({"prompt": "q", "completion": " "}, "malformed"),
        ({"messages": [{"role": "narrator", "content": "q"}, assistant("a")]}, "malformed"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "malformed"),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("r"), assistant("b")]}, "malformed"),
    ],
)  # fmt: skip
def test_each_shape(record, row):
    assert convert(record) == row


def test_a_table_of_story_fields():
    row = convert({"Features": "Twist", "Story": "It ran.", "Random Sentence": "It ran.", "Words": ["a", "b"]})
    assert row["prompt"] == [user("Write a short story.\nWords: a, b\nRandom sentence: It ran.\nFeatures: Twist")]
    assert row["completion"] == [assistant("It ran.")] and row["words"] == "a, b"


def test_text_gets_instructions_only_on_request():
    assert convert({"text": "the cat"}, derive_instructions=True)["words"] == "cat"


def test_sft_takes_a_preference_files_output_or_else_its_chosen():
    pair = {"instruction": "q", "chosen": "a", "rejected": "b"}
    assert convert(pair | {"output": "c"}, "supervised")["completion"] == [assistant("c")]
    assert convert(pair, "supervised") == ANSWERED
    assert convert({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT}, "supervised") == ANSWERED


def test_an_unclear_shape_names_the_keys_and_the_flag():
    record = {"id": 1, "Ticket": "q", "team": "a"}
    with pytest.raises(SproutError, match=r"ticket, team.*--columns prompt=ticket,completion=team"):
        convert(record)
    with pytest.raises(SproutError, match="no column 'reply'"):
        convert(record, columns="prompt=ticket,completion=reply")
    assert convert(record, columns="prompt=Ticket,completion=team") == ANSWERED
    both = {"prompt": "q", "completion": "a", "instruction": "x", "output": "y"}
    with pytest.raises(SproutError, match=r"fit both.*--columns"):
        convert(both)
    assert convert(both, columns="prompt=prompt,completion=completion") == ANSWERED


LAST_TEXT = {  # for each public file, how to find the text that ends a record's row
    "alpaca_rasbt.json": lambda record: record["output"],
    "dolly_llm_on_ray.jsonl": lambda record: record["response"],
    "message_lists_xtuner.jsonl": lambda record: record[-1]["content"],
    "messages_documents_fms.jsonl": lambda record: record["messages"][-1]["content"],
    "messages_toolcalls.jsonl": lambda record: record["messages"][-1].get("content", ""),
    "unpaired_llamafactory.json": lambda record: record["messages"][-1]["content"],
    "messages_toy_chat.jsonl": lambda record: record["messages"][-1]["content"],
    "pref_alpaca_rasbt.json": lambda record: record["rejected"],
    "pref_implicit_content_parts_llamafactory.jsonl": lambda record: record["rejected_messages"][-1]["content"][0][
        "value"
    ],
    "pref_implicit_conversational_torchtune.json": lambda record: record["rejected"][-1]["content"],
    "pref_openai_dpo_orca.jsonl": lambda record: record["non_preferred_output"][0]["content"],
    "pref_prompt_chosen_rejected_zh.jsonl": lambda record: record["rejected"],
    "prompt_completion_mlx.jsonl": lambda record: record["completion"],
    "sharegpt_fastchat.json": lambda record: record["conversations"][-1]["value"],
    "text_mlx_wikisql.jsonl": lambda record: record["text"],
}


@pytest.mark.parametrize("name", LAST_TEXT)
def test_public_files(outside, name):
    path = outside / "data/formats" / name
    records = read_jsonl(path) if name.endswith("l") else json.loads(path.read_text())
    usable = [record for record in records if "chosen" not in record or record["chosen"] != record["rejected"]]
    sprout("prepare", path, out="out", validation_fraction=0, keep_duplicates=True)
    rows = load_dataset("out")["train"]
    texts = [
        row["text"] if "text" in row else (row.get("rejected") or row["completion"])[-1]["content"] for row in rows
    ]
    assert texts == [LAST_TEXT[name](record) for record in usable]
    assert len(Path("out/dropped.jsonl").read_text().splitlines()) == len(records) - len(usable)


@pytest.mark.parametrize("text", ['[{"value": 1}, {"value": 2}', '[{"value": "a"}]', '[{"role": "admin", "id": 7}]'])
def test_an_answer_that_is_json_stays_text(text):
    sprout("prepare", write_jsonl("a.jsonl", [{"prompt": text, "completion": text}]), out="out")
    assert load_dataset("out")["train"][0] == {"prompt": [user(text)], "completion": [assistant(text)]}


def test_a_json_answer_keeps_its_numbers_as_written():
    Path("a.jsonl").write_text('{"prompt": "q", "completion": {"price": 1.50, "ok": true, "code": "007"}}')
    sprout("prepare", "a.jsonl", out="out")
    assert load_dataset("out")["train"][0]["completion"] == [assistant('{"price": 1.50, "ok": true, "code": "007"}')]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"text": "c", "summary": "a"}, "c"),
        ({"text": "c", "Response": "a"}, "c"),
        ({"story": "c", "question": "q", "answer": "a"}, "q\n\nc"),
        ({"article": "c", "question": "q", "answer": "a"}, "q\n\nc"),
        ({"problem": "q", "solution": "b", "answer": "a"}, "q"),
        ({"dialogue": "Ann: Hi.", "summary": "a"}, "Ann: Hi."),
    ],
)
def test_losing_an_answer_is_an_error_whose_flag_is_right(record, prompt):
    with pytest.raises(SproutError, match="--columns") as error:
        convert(record)
    (flag,) = shlex.split(re.search(r"--columns (\S+?),? ", f"{error.value} ")[1])
    assert convert(record, columns=flag) == ANSWERED | {"prompt": [user(prompt)]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "q", "replies": [{"text": "a", "replies": []}]}, "trees of replies"),
        ({"thread": 1, "role": "user", "text": "q"}, "one message in each row"),
        ({"prompt": "q"}, "prompts and no answers"),
    ],
)
def test_what_holds_no_conversations_is_refused(record, cause):
    with pytest.raises(SproutError, match=cause):
        convert(record)


@pytest.mark.parametrize("columns", [{}, {"columns": "messages=messages"}])
def test_what_is_not_used_is_named_wherever_it_first_appears(capsys, columns):
    rows = [{"messages": [user(f"q{i}"), assistant("a")], "empty": ""} for i in range(300)]
    rows[-1] = {"messages": [user("q") | {"mood": "glad"}, assistant("a") | {"weight": 0.5}], "Source": "web"}
    sprout("prepare", write_jsonl("a.jsonl", rows), out="out", **columns)
    assert "unused: column 'source', message field 'mood', message field 'weight'\n" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [(True, False), (1, 0), ("TRUE", "FALSE")])
def test_labels_survive_prepare_and_sft_takes_the_true_rows(tiny, labels):
    rows = [{"prompt": f"q{i}", "completion": "a", "label": labels[i % 3 > 0]} for i in range(6)]
    sprout("prepare", write_jsonl("a.jsonl", rows), out="out")
    assert load_dataset("out")["train"]["label"] == [True, False, False] * 2
    for data in ("a.jsonl", "out"):
        sprout("sft", model_name_or_path=tiny, dataset_name=data, max_steps=1, output_dir=f"run-{data}")
        counts = json.loads(Path(f"run-{data}/run.json").read_text())["data"]["train"]
        assert (counts["kept"], counts["labelled_false"], counts["malformed"]) == (2, 4, 0)


def test_a_class_is_no_preference():
    records = [{"text": f"t{i}", "label": i % 2, "name": "a"} for i in range(4)]
    rows, _ = read_split(records, "supervised", columns="prompt=text,completion=name")
    assert len(rows) == 4


def test_tools_and_the_like_are_the_same_from_every_container():
    def row(name, **arguments):
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        tools = [{"type": "function", "function": {"name": name, "parameters": dict.fromkeys(arguments, "int")}}]
        answer = assistant("It's so.") | {"thinking": "Hm.", "tool_calls": [call]}
        extras = {"tools": tools, "documents": [{"text": "d"}], "chat_template_kwargs": {name: False}}
        return {"prompt": [user("q")], "completion": [answer], **extras}

    rows = [row("add", x=1), row("cut", y=2.5)]
    write_jsonl("a.jsonl", rows)
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    Dataset.from_list(rows).to_parquet("a.parquet")
    sprout("prepare", "a.jsonl", out="prepared")
    for name in ("a.jsonl", "a.csv", "a.parquet", "prepared"):
        sprout("prepare", name, out=f"from-{name}")
        assert load_dataset(f"from-{name}")["train"].to_list() == rows


def test_messages_as_pandas_writes_them_from_parquet():
    Dataset.from_list([{"messages": [user("it's\nq"), assistant('"a"')]}]).to_parquet("a.parquet")
    table = pd.read_parquet("a.parquet")
    table.to_csv("a.csv")
    for data in ("a.csv", table.to_dict("records")):
        (row,), _ = read_split(data)
        assert row == {"prompt": [user("it's\nq")], "completion": [assistant('"a"')]}


def test_every_row_of_every_public_file_is_kept_or_counted(outside):
    for path in (outside / "data/formats").iterdir():
        text, count = path.read_text().strip(), 0
        while text:
            value, end = json.JSONDecoder().raw_decode(text)
            text, count = text[end:].lstrip(), count + (len(value) if path.suffix == ".json" else 1)
        sprout("prepare", path, out=path.name)
        kept = sum(map(len, load_dataset(path.name).values()))
        assert kept >= count / 2 and kept + len(read_jsonl(f"{path.name}/dropped.jsonl")) == count
