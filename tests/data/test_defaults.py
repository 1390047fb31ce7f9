"""What the reader does with a file when it is given no flags."""

import json
import random
import shlex
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from datasets import load_dataset
from helpers import STORIES, assistant, read_jsonl, sprout, trainer_for, user, write_jsonl


def prepared(rows, **flags):
    sprout("prepare", write_jsonl("rows.jsonl", rows), out="out", overwrite=True, **flags)
    return {
        split: [(row["prompt"][-1]["content"], row["completion"][-1]["content"]) for row in part]
        for split, part in load_dataset("out").items()
    }


def prompts(pairs):
    return {prompt for prompt, _ in pairs}


def log(messages, times):
    """Each message is labelled wrongly once, and first."""
    return [
        {"prompt": f"Message {n}", "completion": "ab"[n % 2] if time else "wrong"}
        for time in range(times)
        for n in range(messages)
    ]


def test_repeats_keep_their_say_and_conflicts_are_listed(capsys, tiny):
    rows = prepared([*log(5, 10), {"prompt": "Alone", "completion": "a"}])["train"]
    assert Counter(answer for _, answer in rows) == {"a": 28, "b": 18, "wrong": 5}
    assert "5 prompts have conflicting answers" in capsys.readouterr().err
    answers = [
        [own[key] for key in ("answer", "rows", "line")] for own in read_jsonl("out/conflicts.jsonl")[1]["answers"]
    ]
    assert answers == [["wrong", 1, 2], ["b", 9, 7]]
    sprout("sft", model_name_or_path=tiny, dataset_name="out", max_steps=1, output_dir="run")
    assert len(read_jsonl("run/conflicts.jsonl")) == 5
    assert len(prepared(log(5, 10), keep_duplicates="false")["train"]) == 10


def test_a_repeated_story_is_still_dropped():
    rows = [{"prompt": "Write a short story.", "completion": story} for story in STORIES[:3] * 2]
    assert len(prepared(rows)["train"]) == len(prepared([{"story": own} for own in STORIES[:3] * 2])["train"]) == 3


def test_no_prompt_is_in_both_splits():
    rows = log(40, 3) + [{"prompt": f" MESSAGE {n}", "completion": "c", "system": "Be brief."} for n in range(40)]
    train, validation = ({own.strip().lower() for own in prompts(part)} for part in prepared(rows).values())
    assert train and validation and not train & validation
    write_jsonl("held.jsonl", [{"prompt": "Message 3", "completion": "b"}])
    assert "Message 3" not in prompts(prepared(log(5, 3), validation="held.jsonl")["train"])


def test_a_conversation_stays_with_its_own_start():
    starts = [[user(f"Question {n}"), assistant("One")] for n in range(40)]
    rows = [{"messages": turns} for start in starts for turns in (start, [*start, user("And?"), assistant("Two")])]
    sprout("prepare", write_jsonl("rows.jsonl", rows), out="out")
    train, validation = ({row[0]["content"] for row in part["prompt"]} for part in load_dataset("out").values())
    assert validation and not train & validation


def test_rows_that_differ_only_in_their_system_message_can_be_split(refused):
    rows = [{"system": f"Article {n}", "prompt": "Summarise it.", "completion": f"Summary {n}"} for n in range(100)]
    assert 10 < len(prepared(rows)["validation"]) < 30
    write_jsonl("same.jsonl", [{"prompt": "Write a joke.", "completion": f"Joke {n}"} for n in range(30)])
    assert "--split_by row" in refused("prepare", "same.jsonl", out="same", validation_fraction=0.2)


def test_the_encoding_of_the_main_file_does_not_garble_an_excluded_one():
    Path("a.csv").write_text("prompt,completion\nCafé,a\nTea,b\n", "cp1252")
    Path("held.jsonl").write_text('{"prompt": "Café", "completion": "a"}', "utf-8")
    sprout("prepare", "a.csv", out="out", encoding="cp1252", exclude="held.jsonl")
    assert load_dataset("out")["train"]["prompt"] == [[user("Tea")]]


@pytest.mark.parametrize("flags", [{}, {"validation_fraction": 0.02}])
def test_corrections_and_new_rows_never_move_a_trained_prompt_into_validation(flags):
    rng, trained = random.Random(0), set()
    for size in (20, 21, 40, 40, 41, 60, 200, 500, 501, 1100, 5001):
        rows = [{"prompt": f"Ticket {n}", "completion": rng.choice("abc")} for n in rng.sample(range(size), size)]
        splits = prepared(rows, **flags)
        assert splits["validation"] and not prompts(splits["validation"]) & trained
        trained |= prompts(splits["train"])
    assert len(splits["validation"]) == pytest.approx(5001 * flags.get("validation_fraction", 0.01), rel=0.3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Oak.<|end|>Pike.<|end|>Rook.<|end|>"),
        ({"assistant_only_loss": False}, "Rook.<|end|>"),
        ({"completion_only_loss": True}, "Rook.<|end|>"),
    ],
)
def test_every_answer_of_a_conversation_is_trained(tiny, tokenizer, settings, expected):
    turns = [turn for answer in ("Oak.", "Pike.", "Rook.") for turn in (user("Name one."), assistant(answer))]
    trainer, _ = trainer_for("sft", tiny, [{"messages": turns}], **settings)
    assert tokenizer.decode([token for token in trainer.train_dataset[0]["labels"] if token >= 0]) == expected


def test_as_plain_text_every_answer_is_kept(tiny):
    write_jsonl("chat.jsonl", [{"messages": [user("q"), assistant("One."), user("r"), assistant("Two.")]}])
    settings = {"data_settings": {"replay_dataset": "chat.jsonl"}}
    _, examples = trainer_for("sft", tiny, [{"prompt": "q", "completion": "a"}], **settings)
    assert list(examples.replay["text"]) == ["One.", "Two."]


@pytest.mark.parametrize("column", ["label", "category", "Team", "spanish", "label_id"])
def test_a_label_beside_a_text_is_never_dropped(refused, column):
    Path("a.csv").write_text(f"id,text,{column},url\n1,It was late.,slow,x\n2,So kind.,praise,y\n")
    words = shlex.split(refused("prepare", "a.csv", out="out").replace(", or ", " or "))
    answering, leaving_out = (words[place + 1] for place, word in enumerate(words) if word == "--columns")
    sprout("prepare", "a.csv", out="out", columns=answering)
    assert load_dataset("out")["train"]["completion"] == [[assistant("slow")], [assistant("praise")]]
    sprout("prepare", "a.csv", out="plain", columns=leaving_out)
    assert load_dataset("plain")["train"]["text"] == ["It was late.", "So kind."]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "__label__slow It was late.\n__label__praise So kind.\n"},
        {"slow/1.txt": "It was late.", "praise/1.txt": "So kind."},
        {"a.txt": "One day late again.\tslow\nOne day they were kind.\tpraise\n"},
        {"a.txt": "Ana B-PER\nleft O\nLima B-LOC\n\nRain O\n"},
    ],
)
def test_text_becomes_a_story_only_on_evidence_or_on_request(refused, files):
    for name, text in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(text)
    assert all(choice in refused("prepare", "in", out="out") for choice in ("true", "false", "--columns"))
    sprout("prepare", "in", out="out", derive_instructions="false")
    assert load_dataset("out")["train"].column_names == ["text"]


def test_a_story_needs_no_flag_and_gets_no_note(capsys, refused, tiny):
    Path("one.txt").write_text("Once upon a time, a green frog found a shiny button.")
    Path("two.txt").write_text("<|endoftext|>".join(STORIES[:2]))
    sprout("prepare", "one.txt", "two.txt", out="out")
    assert len(load_dataset("out")["train"]["words"]) == 3 and not capsys.readouterr().err
    questions = write_jsonl("a.jsonl", [{"text": "Where is my parcel?"}])
    assert "--columns prompt=text" in refused("evaluate", tiny, prompts=questions)


def test_a_files_shape_and_task_come_from_all_of_it(tiny):
    late = [{"messages": [user(f"Late {n}"), assistant("a")]} for n in range(900)]
    assert len(prepared([*log(250, 1), *late], validation_fraction=0)["train"]) == 900
    rows = [{"prompt": f"Thing {n}", "completion": "abcde"[n // 1200]} for n in range(6000)]
    sprout("sft", model_name_or_path=tiny, dataset_name=write_jsonl("a.jsonl", rows), max_steps=1, output_dir="run")
    assert "one of 5 labels" in Path("run/README.md").read_text("utf-8")


def test_check_reads_a_sample_of_a_large_file(tiny, monkeypatch, capsys):
    monkeypatch.setattr("sprout_hf.cli.workflows._RECORDS", 100)
    rows = [{"prompt": f"Thing {n}", "completion": "a" * (n < 300)} for n in range(600)]
    sprout("check", model_name_or_path=tiny, dataset_name=write_jsonl("a.jsonl", rows))
    assert "the answer is empty" in capsys.readouterr().err


def test_exclude_is_read_with_the_columns_and_goes_by_prompt():
    Path("a.csv").write_text("Ticket,Team,text\nOne,a,x\nTwo,b,y\nThree,a,z\n")
    Path("b.csv").write_text("Ticket,Team,text\nTwo,corrected,y\n")
    write_jsonl("c.jsonl", [{"prompt": "One", "completion": "a"}])
    for name, kept in (("b.csv", ["One", "Three"]), ("c.jsonl", ["Two", "Three"])):
        sprout("prepare", "a.csv", columns="prompt=Ticket,completion=Team", exclude=name, out=f"without-{name}")
        assert [turns[0]["content"] for turns in load_dataset(f"without-{name}")["train"]["prompt"]] == kept


def test_the_sheet_is_that_of_every_workbook():
    for name in ("a", "b", "c"):
        book = openpyxl.Workbook()
        book.active.append(["A cover page"])
        sheet = book.create_sheet("Rows")
        for row in (("prompt", "completion"), (name, "1"), *[("c", "1")] * (name == "a")):
            sheet.append(row)
        book.save(f"{name}.xlsx")
    sprout("prepare", "a.xlsx", validation="b.xlsx", exclude="c.xlsx", sheet="Rows", out="out")
    assert [part["prompt"] for part in load_dataset("out").values()] == [[[user("a")]], [[user("b")]]]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (501, "00000", "00501"),
        (0.15, "0%", "15%"),
        (0.12345, "0.0%", "12.3%"),
        (2.5, "0", "3"),
        (0.5, "0.00", "0.50"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-3.5, "_(* #,##0.00_);_(* (#,##0.00)", "(3.50)"),
        (3, "[$€-407] #,##0.0#", "€ 3.0"),
        (12345678, "000-00-0000", "012-34-5678"),
        (12, '0" kg"', "12 kg"),
        (12345, "0.00E+00", "12345"),
        (1234567890123456, "General", "1234567890123456"),
        ("#N/A", "General", "#N/A"),
    ],
)
def test_a_label_is_what_its_cell_shows(value, number_format, shown):
    book = openpyxl.Workbook()
    book.active["B2"], book.active["C2"], book.active["B3"], book.active["C3"] = "prompt", "completion", "q", value
    book.active["C3"].number_format = number_format
    book.save("a.xlsx")
    sprout("prepare", "a.xlsx", out="out")
    assert load_dataset("out")["train"]["completion"] == [[assistant(shown)]]


def test_a_flag_for_the_data_is_used_or_refused(refused):
    rows = log(30, 1)
    write_jsonl("a.jsonl", rows), write_jsonl("b.jsonl", rows[:2])
    assert "has no use" in refused("prepare", "a.jsonl", validation="b.jsonl", validation_fraction=0.3, out="out")
    assert "--draws" in refused("prepare", "a.jsonl", draws=3, out="out")
    sprout("prepare", "a.jsonl", validation_fraction=0, out="whole")
    sprout("prepare", "whole", validation_fraction=0.3, out="split")
    assert json.loads(Path("split/stats.json").read_text())["validation"]["kept"] > 0
