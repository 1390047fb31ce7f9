"""A correction overrules the data that it is trained beside."""

import shlex
from pathlib import Path

import openpyxl
import pytest
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from reading import read_split

from sprout_hf.data.corrections import correction_row

COLUMNS = "prompt=Thing,completion=Kind"


def answers(*names, **options):
    rows, _ = read_split(list(names), "supervised", validation_fraction=0, **options)
    return [(row["prompt"][-1]["content"], row["completion"][0]["content"]) for row in rows]


def corrections(*rows):
    return write_jsonl("fixed.jsonl", [correction_row({"prompt": prompt}, {}, answer, "m") for prompt, answer in rows])


@pytest.mark.parametrize("order", [1, -1])
def test_the_last_correction_overrules_every_other_answer(order):
    Path("data.csv").write_text("Thing,Kind\nA cat,plant\nA rose,plant\na  CAT,thing\n")
    fixed = corrections(
        ([user("A cat")], "thing"), ([user("A cat")], "animal"), ([user("A rose")], None), ([user("New")], "x")
    )
    expected = [("A cat", "animal"), ("A rose", "plant"), ("New", "x")]
    assert sorted(answers(*["data.csv", fixed][::order], columns=COLUMNS)) == expected


def test_a_correction_is_for_its_own_system_message_and_history():
    def system(text):
        return {"role": "system", "content": text}

    prompts = [
        [system("A"), user("Hi")],
        [system("B"), user("Hi")],
        [system("A"), user("1"), assistant("2"), user("Hi")],
    ]
    data = write_jsonl(
        "a.jsonl", [{"prompt": own, "completion": [assistant(f"old {n}")]} for n, own in enumerate(prompts)]
    )
    assert [answer for _, answer in answers(data, corrections((prompts[0], "new")))] == ["old 1", "old 2", "new"]
    assert [answer for _, answer in answers(data, corrections((prompts[2], "new")))] == ["old 0", "old 1", "new"]


def test_a_corrected_sheet_trains_and_the_run_is_compared_with_the_one_before(tiny, labeller, capsys, refused):
    data = Path("data.csv")
    data.write_text(
        labeller.with_name("data.csv").read_text().replace("The cat 0,animal", "The cat 0,plant") + "\n99,=1+1,odd"
    )
    sprout("evaluate", labeller, prompts=data, wrong_rows="wrong.xlsx")
    assert "wrong.xlsx" in refused("evaluate", labeller, prompts=data, wrong_rows="wrong.xlsx")
    book = openpyxl.load_workbook("wrong.xlsx")
    header, *rows = book.active.iter_rows()
    named = [dict(zip((cell.value for cell in header), row, strict=True)) for row in rows]
    cells = {row["prompt"].value: row for row in named}
    assert [cells["The cat 0"][name].value for name in ("expected", "predicted")] == ["plant", "animal"]
    assert cells["=1+1"]["prompt"].data_type == "s"
    cells["The cat 0"]["corrected_answer"].value = "animal"
    book.save("wrong.xlsx")
    trained = dict(answers(data, "wrong.xlsx", columns=COLUMNS))
    assert (trained["The cat 0"], trained["=1+1"], len(trained)) == ("animal", "odd", 41)

    flags = {"columns": COLUMNS, "max_steps": 1, "output_dir": "new", "validation_fraction": 0.5}
    sprout("sft", "--dataset_name", data, "wrong.xlsx", model_name_or_path=tiny, **flags)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
    assert (Path(words[1]).resolve(), words[2]) == (labeller.resolve(), "new")
    sprout(*words)
    seen = {row["prompt"][0]["content"] for row in read_jsonl(labeller / "training-sample.jsonl")}
    unseen = [row for row in read_jsonl("new/validation.jsonl") if row["prompt"][0]["content"] not in seen]
    assert (
        f"Leaving out {len(read_jsonl('new/validation.jsonl')) - len(unseen)} rows"
        in (output := capsys.readouterr()).out
    )
    assert "was trained on" not in output.err


def test_rows_with_other_documents_stay_and_a_skipped_row_is_no_error():
    rows = [
        {"prompt": [user("Sum up")], "documents": [{"text": text}], "completion": [assistant(text)]} for text in "ab"
    ]
    fixed = [correction_row(rows[0], {}, "new", "m"), correction_row(rows[1], {}, None, "m")]
    assert answers(write_jsonl("a.jsonl", rows), write_jsonl("b.jsonl", fixed), strict=True) == [
        ("Sum up", "b"),
        ("Sum up", "new"),
    ]
