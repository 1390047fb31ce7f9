import json
from pathlib import Path

import pytest
from datasets import load_dataset
from helpers import assistant, read_jsonl, sprout, user, write_jsonl

from sprout_hf import SproutError
from sprout_hf.stories.reading import StoryCorpus, StoryOptions

SYSTEM = {"role": "system", "content": "s"}
ANSWERED = {"prompt": [user("q")], "completion": [assistant("a")]}
PAIR = {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}


def convert(record, purpose="any", **options):
    corpus = StoryCorpus.of([record], purpose, options=StoryOptions(**options))
    rows = [example.row for example in corpus.examples("train")]
    return rows[0] if rows else next(iter(corpus.tallies["train"].reasons))


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"messages": [user("q"), assistant("\n a")], "text": "ignored"}, ANSWERED),
        ({"messages": [user([{"type": "text", "text": "q"}]), assistant("a")]}, ANSWERED),
        ({"messages": json.dumps([user("q"), assistant("a")])}, ANSWERED),
        ({"conversations": [HUMAN, GPT], "system": "s"}, ANSWERED | {"prompt": [SYSTEM, user("q")]}),
        ({"instruction": "q", "input": "", "output": "a"}, ANSWERED),
        ({"instruction": "q", "input": "i", "output": "a"}, ANSWERED | {"prompt": [user("q\n\ni")]}),
        ({"instruction": "q", "output": "a", "history": [["x", "y"]]},
         ANSWERED | {"prompt": [user("x"), assistant("y"), user("q")]}),
        (ANSWERED, ANSWERED),
        ({"text": "plain", "summary": "ignored"}, {"text": "plain"}),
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
        ({"prompt": {"a": 1}, "completion": "a"}, "malformed"),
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
    record = {"Question": "q", "answer": "a"}
    with pytest.raises(SproutError, match=r"question, answer.*--columns"):
        convert(record)
    with pytest.raises(SproutError, match="no column 'reply'"):
        convert(record, columns="prompt=question,completion=reply")
    assert convert(record, columns="prompt=Question,completion=answer") == ANSWERED
    both = {"prompt": "q", "completion": "a", "instruction": "x", "output": "y"}
    with pytest.raises(SproutError, match=r"fit both.*--columns"):
        convert(both)
    assert convert(both, columns="prompt=prompt,completion=completion") == ANSWERED


LAST_TEXT = {  # for each public file, how to find the text that ends a record's row
    "alpaca_rasbt.json": lambda record: record["output"],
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
    texts = [row["text"] if "text" in row else (row.get("rejected") or row["completion"])[0]["content"] for row in rows]
    assert texts == [LAST_TEXT[name](record).strip() for record in usable]
    assert len(Path("out/dropped.jsonl").read_text().splitlines()) == len(records) - len(usable)


@pytest.mark.parametrize("text", ['[{"value": 1}, {"value": 2}', '[{"value": "a"}]', '[{"role": "admin", "id": 7}]'])
def test_an_answer_that_is_json_stays_text(text):
    sprout("prepare", write_jsonl("a.jsonl", [{"prompt": text, "completion": text}]), out="out")
    assert load_dataset("out")["train"][0] == {"prompt": [user(text)], "completion": [assistant(text)]}


def test_the_public_tool_call_file_is_refused_with_the_reason(outside, refused):
    assert "tool calls" in refused("prepare", outside / "data/formats/messages_toolcalls.jsonl", out="out")
