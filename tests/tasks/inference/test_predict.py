import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import answer_logprobs, assistant, greedy_answer, read_jsonl, snapshot, sprout, user, write_jsonl
from transformers import AutoModelForCausalLM

from sprout_hf.tasks.inference import jobs
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.tables import TableWriter


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_every_row_and_column_comes_back_in_order(labeller, tokenizer, capsys):
    header = ["Ticket ID", "Thing", "Note"]
    rows = [["007", "The box 3", "-1 °C"], ["2", "", "empty"], ["3", "The cat 4", 'a,\n"b"'], ["007", "The box 3", ""]]
    rows += [["5", "<|end|>", ""], ["6", "long " * 300, ""], ["7", "short"]]
    with Path("in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    sprout("predict", labeller, "in.csv", out="out.csv")
    model = AutoModelForCausalLM.from_pretrained(labeller)
    assert [greedy_answer(model, tokenizer, [user(rows[n][1])]) for n in (0, 2)] == ["=thing", "animal"]
    predictions = ["'=thing", "", "animal", "'=thing", "", "", ""]
    expected = [[*[*row, ""][:3], own] for row, own in zip(rows, predictions, strict=True)]
    assert [row[:-1] for row in read_csv("out.csv")] == [[*header, "prediction"], *expected]
    assert [bool(row[-1]) for row in read_csv("out.csv")[1:]] == list(map(bool, predictions))
    assert "4 rows: no prediction (first: line 3" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_values_keep_their_types(labeller):
    rows = [
        {"Prompt": "The cat 0", "n": 1, "tags": ["a"], "mixed": 1},
        {"Prompt": "The rose 1", "n": 2.5, "mixed": "x", "Late": {"a": 1}},
    ]
    for out in ("out.jsonl", "out.parquet"):
        sprout("predict", labeller, write_jsonl("in.jsonl", rows), out=out)
    sure = pytest.approx(1, abs=0.2)
    added = [{"prediction": own, "probability": sure} for own in ("animal", "plant")]
    assert read_jsonl("out.jsonl") == [rows[0] | added[0], rows[1] | added[1]]
    assert pq.read_table("out.parquet").to_pydict() == {
        **{"Prompt": ["The cat 0", "The rose 1"], "n": [1.0, 2.5], "tags": [["a"], None], "mixed": ["1", "x"]},
        **{"Late": [None, {"a": 1}], "prediction": ["animal", "plant"], "probability": [sure, sure]},
    }
    pq.write_table(table := pa.table({"text": ["The cat 0"], "day": [datetime.date(2020, 1, 2)]}), "in.parquet")
    sprout("predict", labeller, "in.parquet", out="again.parquet")
    assert pq.read_table("again.parquet").drop(["probability"]) == table.append_column("prediction", [["animal"]])


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"messages": [user("The rose 1"), assistant("?")]}),
        json.dumps({"prompt": "The rose 1", "completion": ""}),
        json.dumps({"chosen": [user("The rose 1"), assistant("a")], "rejected": [user("The rose 1"), assistant("b")]}),
        "The rose 1\nThe rose 5\n\n",
    ],
)
def test_a_rows_own_answer_is_no_part_of_its_prompt(labeller, text):
    Path("in.txt").write_text(text)
    sprout("predict", labeller, "in.txt", out="out.jsonl")
    assert {row["prediction"] for row in read_jsonl("out.jsonl")} == {"plant"}


@torch.no_grad()
def test_choices_get_their_share_of_the_probability(tiny, tokenizer):
    prompts, choices = [f"Here is a long start that all share. Thing {n}?" for n in (1, 22)], ["cat", "cat, dog", "x"]
    sprout(
        "predict", tiny, write_jsonl("in.jsonl", [{"prompt": own} for own in prompts]), out="out.jsonl", choices=choices
    )
    model = AutoModelForCausalLM.from_pretrained(tiny)
    for row in read_jsonl("out.jsonl"):
        shares = torch.stack([answer_logprobs(model, tokenizer, row["prompt"], own).sum() for own in choices]).softmax(
            0
        )
        assert row["prediction"] == choices[shares.argmax()]
        assert row["probability"] == pytest.approx(shares.max().item(), abs=1e-4)


def test_no_cell_opens_as_a_formula():
    formulas, others = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "＝1"], ["-3", "+1.5e3", "a=b", ""]
    writer, rows = TableWriter(".csv"), [{"=name": own} for own in formulas + others]
    writer.survey(rows)
    writer.write(Path("a.csv"), rows)
    assert [cell for (cell,) in read_csv("a.csv")] == [f"'{own}" for own in ["=name", *formulas]] + others


def test_a_stopped_job_goes_on_to_the_same_file(tiny, labeller, refused, monkeypatch, capsys):
    words, flags = ("predict", tiny, labeller.with_name("data.csv")), {"columns": "prompt=thing", "max_new_tokens": 3}
    flags |= {"temperature": 1}
    monkeypatch.setattr(jobs, "LOCAL_CHUNK_ROWS", 16)
    sprout(*words, out="whole.csv", **flags)
    answer, firsts = LocalModel.answer, []

    def interrupted(*args):
        firsts.append(args[-2][0])
        if firsts == [0, 16]:
            raise KeyboardInterrupt
        return answer(*args)

    monkeypatch.setattr(LocalModel, "answer", interrupted)
    with pytest.raises(SystemExit):
        sprout(*words, out="out.csv", **flags)
    assert not Path("out.csv").exists()
    with Path("out.csv.partial").open("a") as file:
        file.write('[{"text": "torn')
    assert "--seed changed" in refused(*words, out="out.csv", seed=1, **flags)
    assert "the model changed" in refused("predict", labeller, words[2], out="out.csv", **flags)
    sprout(*words, out="out.csv", **flags)
    assert firsts == [0, 16, 16, 32] and Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"columns": []}, "name it with --columns prompt=ticket"),
        ({"columns": "prompt=nope"}, "no column 'nope'"),
        ({"out": "in.csv"}, "is the input"),
        ({"out": "mine.csv"}, "already exists"),
        ({"out": "other.csv"}, "other.csv.partial is in the way"),
        ({"out": "out.ods"}, "must end in .csv, .jsonl, .parquet"),
        ({"prediction_column": "id"}, "already has a column 'id'"),
        ({"columns": "prompt=note"}, "has no usable prompt (first: line 2"),
        ({"choices": "a"}, "two or more"),
        ({"choices": "a,b", "temperature": 1}, "no use for --temperature"),
        ({"sheet": "A"}, "--sheet is for a workbook"),
    ],
)
def test_what_is_refused_changes_nothing(tiny, refused, flags, cause):
    for name in ("in.csv", "mine.csv", "other.csv.partial"):
        Path(name).write_text("ID,Ticket,Note\n1,It is broken,\n")
    before, flags = snapshot(), {"columns": "prompt=ticket", "out": "out.csv"} | flags
    assert cause in refused("predict", tiny, "in.csv", **{name: own for name, own in flags.items() if own})
    assert snapshot() == before


@pytest.mark.parametrize(("choices", "nearest"), [(["animal,", "plant"], "animal"), ("animal,Plant", "plant")])
def test_choices_that_the_model_was_not_trained_on_are_refused(labeller, refused, choices, nearest):
    data = labeller.with_name("data.csv")
    assert refused("predict", labeller, data, out="out.csv", choices=choices).endswith(f"nearest label is {nearest!r}")


def test_stray_quotes_and_blank_rows_keep_their_cells_and_places(labeller):
    Path("in.csv").write_text('ID,Thing,Note\n1,"The" cat 0,"a, ""b"""\n\n,,\n4,"So, a" rose,c\n5,The rose 1,\n\n')
    sprout("predict", labeller, "in.csv", out="out.csv")
    _, *rows = read_csv("out.csv")
    blank = ["", "", ""]
    expected = [["1", '"The" cat 0', 'a, "b"'], blank, blank, ["4", '"So, a" rose', "c"], ["5", "The rose 1", ""]]
    assert [row[:3] for row in rows] == expected and [bool(row[3]) for row in rows] == [True, False, False, True, True]
    Path("in.txt").write_text("The cat 0\n\nThe rose 1\n")
    Path("in.jsonl").write_text('{"prompt": "The cat 0"}\n{"prompt": broken}\n')
    for name in ("in.txt", "in.jsonl"):
        sprout("predict", labeller, name, out=f"{name}.jsonl")
    assert [row["prediction"] for row in read_jsonl("in.txt.jsonl")] == ["animal", None, "plant"]
    assert read_jsonl("in.jsonl.jsonl")[1] == {
        "unread_text": '{"prompt": broken}',
        "prediction": None,
        "probability": None,
    }


def test_a_workbooks_number_keeps_the_digits_that_its_format_hides(labeller):
    book = openpyxl.Workbook()
    for row in [("Thing", "Price"), ("The cat 0", 3.14159)]:
        book.active.append(row)
    book.active["B2"].number_format = "0.00"
    book.save("in.xlsx")
    sprout("predict", labeller, "in.xlsx", out="out.csv")
    assert read_csv("out.csv")[1][:3] == ["The cat 0", "3.14159", "animal"]


def test_a_workbooks_cells_come_out_as_they_are_shown(labeller):
    book = openpyxl.Workbook()
    for row in [
        ("Thing", "Zip", "Card", "Share", "Lookup"),
        (),
        ("The cat 0", 713, 9876543210987654 // 2, 0.4, "#REF!"),
    ]:
        book.active.append(row)
    book.active["B3"].number_format, book.active["D3"].number_format = "00000", "0%"
    book.save("in.xlsx")
    sprout("predict", labeller, "in.xlsx", out="out.csv")
    assert [row[:6] for row in read_csv("out.csv")[1:]] == [
        [""] * 6,
        ["The cat 0", "00713", "4938271605493827", "40%", "#REF!", "animal"],
    ]


def test_an_answer_that_was_cut_off_is_marked_in_its_row(labeller, tokenizer):
    lengths = [len(tokenizer.encode(label)) + 1 for label in ("animal", "=thing")]
    data = write_jsonl("in.jsonl", [{"prompt": "The cat 0"}, {"prompt": "The box 3"}])
    sprout("predict", labeller, data, out="out.jsonl", max_new_tokens=min(lengths))
    marks = [row["prediction_cut_off"] for row in read_jsonl("out.jsonl")]
    assert marks == [length > min(lengths) for length in lengths] and any(marks)


def test_the_batch_size_has_no_say_in_sampled_answers(tiny):
    data = write_jsonl("in.jsonl", [{"prompt": f"Thing {n}" * (n % 7 > 0)} for n in range(140)])
    for size in (8, 200):
        sprout("predict", tiny, data, out=f"{size}.jsonl", temperature=1, max_new_tokens=2, batch_size=size)
    # A matmul's rounding depends on its shape, and can tip the last of a probability's four digits.
    for small, large in zip(read_jsonl("8.jsonl"), read_jsonl("200.jsonl"), strict=True):
        one, other = small.pop("probability"), large.pop("probability")
        assert small == large and (one == other or one == pytest.approx(other, rel=1e-3, abs=0))


def test_a_workbook_keeps_text_as_text_and_numbers_as_numbers(labeller):
    row = {"Thing": "The box 3", "zip": "007", "n": 2.5, "card": 12345678901234567, "odd": "a\x1bb", "no": None}
    sprout("predict", labeller, write_jsonl("in.jsonl", [row | {"tags": ["a"]}]), out="out.xlsx")
    header, cells = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == [*row, "tags", "prediction", "probability"]
    values = ["The box 3", "007", 2.5, "12345678901234567", "a_x001B_b", None, '["a"]', "=thing"]
    assert [cell.value for cell in cells[:-1]] == values and cells[-2].data_type == "s"


@torch.no_grad()
def test_the_probability_is_the_models_own_before_any_constraint(labeller, tokenizer):
    prompts = ["The cat 0", "Once upon a time, what is the weather?"]
    sprout("predict", labeller, write_jsonl("in.jsonl", [{"prompt": own} for own in prompts]), out="out.jsonl")
    model, rows = AutoModelForCausalLM.from_pretrained(labeller), read_jsonl("out.jsonl")
    for row in rows:
        expected = answer_logprobs(model, tokenizer, row["prompt"], row["prediction"]).sum().exp().item()
        assert row["probability"] == pytest.approx(expected, rel=1e-3)
    assert rows[1]["probability"] < rows[0]["probability"]
