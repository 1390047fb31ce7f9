import json
from pathlib import Path

import pytest
from helpers import STORIES, read_jsonl, sprout, trainer_for, user
from tickets import read_csv, tickets, write_csv
from transformers import AutoTokenizer

import sprout_hf
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Prompt

COLUMNS = "prompt=id+body+lang,completion=tags"
LONG = f"First words. {' '.join(' '.join(STORIES[:6]).split())} Last words."


def long_tickets(seed=0):
    return [
        row | {"body": f"{LONG} {row['body']}"} if number % 2 else row
        for number, row in enumerate(tickets(40, seed=seed))
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("long")
    sprout("sft", model_name_or_path=tiny, dataset_name=write_csv(folder / "rows.csv", long_tickets()), columns=COLUMNS,
           max_prompt_tokens=100, output_dir=folder / "run", max_steps=2)  # fmt: skip
    return folder / "run"


def test_training_and_inference_keep_the_start_and_the_end_of_the_longest_cell(tiny, run):
    data = {"dataset_name": str(run.with_name("rows.csv")), "columns": COLUMNS, "max_prompt_tokens": 100}
    _, examples = trainer_for("sft", tiny, None, None, data)
    model, tokenizer = LocalModel.load(str(run), DeviceOptions(), load_task(run)), AutoTokenizer.from_pretrained(tiny)
    for number, (row, trained) in enumerate(zip(long_tickets(), examples.train, strict=True)):
        whole = f"id: {row['id']}\nbody: {row['body']}\nlang: {row['lang']}"
        ids = tokenizer.apply_chat_template(trained["prompt"], add_generation_prompt=True)["input_ids"]
        assert model.tokenize(Prompt([user(whole)])) == ids
        start, gap, end = trained["prompt"][0]["content"].partition(" [...] ")
        assert whole.startswith(start) and whole.endswith(end) and bool(gap) == number % 2
        assert not gap or (85 < len(ids) <= 100 and "First words" in start and row["body"][-9:] in end)


def test_every_command_answers_and_marks_a_long_row(run, capsys, monkeypatch):
    file = write_csv("new.csv", long_tickets(seed=1))
    sprout("predict", run, file, out="out.csv")
    written = read_csv("out.csv")
    assert [row["prediction_input_cut"] for row in written] == ["false", "true"] * 20
    assert all(row["probability"] for row in written) and written[1]["body"].startswith(LONG)
    sprout("evaluate", run, prompts=file, out="report.json")
    samples = json.loads(Path("report.json").read_text())["models"][0]["samples"]
    assert [("input_cut" in own, "refusal" in own) for own in samples] == [(False, False), (True, False)] * 20
    capsys.readouterr()
    lines = iter([LONG, "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    sprout("chat", run)
    assert "the middle of the input is cut out" in capsys.readouterr().err


def test_a_shortened_row_is_known_by_its_whole_prompt(run):
    report = sprout_hf.evaluate(run, str(run.with_name("rows.csv")), progress=False).report
    assert report["models"][0]["trained_on"] == 40 - len(read_jsonl(run / "validation.jsonl"))
    assert "[...]" not in (run / "training-sample.jsonl").read_text()
    _, examples = trainer_for(
        "sft", run, None, None, {"dataset_name": str(write_csv("next.csv", long_tickets(seed=1)))}
    )
    assert not examples.drops and len(examples.train) > 60


def test_a_run_that_drops_long_rows_says_how_to_keep_them(tiny):
    data = {"dataset_name": str(write_csv("rows.csv", long_tickets())), "columns": COLUMNS}
    _, examples = trainer_for("sft", tiny, None, None, data)
    (advice,) = (note for note in examples.notes if "--max_prompt_tokens" in note)
    _, kept = trainer_for(
        "sft", tiny, None, None, data | {"max_prompt_tokens": int(advice.split("tokens ")[1].split()[0])}
    )
    assert (len(examples.train), len(kept.train)) == (20, 40)


def test_a_rewrite_is_never_cut(tiny, refused, capsys):
    texts = [f"{row['id']} {row['body']}" for row in long_tickets()]
    write_csv("rows.csv", [{"text": text, "clean": f"[ID] {text.partition(' ')[2]}"} for text in texts])
    flags = {"model_name_or_path": tiny, "dataset_name": "rows.csv", "columns": "prompt=text,completion=clean"}
    assert "cannot be used for rewrites" in refused("sft", max_prompt_tokens=100, **flags)
    sprout("sft", output_dir="run", max_steps=1, **flags)
    assert "--max_prompt_tokens" not in capsys.readouterr().err and load_task("run").rewrites
    assert "cannot be used for rewrites" in refused("predict", "run", "rows.csv", max_prompt_tokens=100, out="out.csv")


def test_a_message_stays_whole_if_no_cut_can_make_the_prompt_fit(run):
    model = LocalModel.load(str(run), DeviceOptions(), load_task(run))
    assert model.is_cut(Prompt([user(LONG)]))
    assert not model.is_cut(Prompt([{"role": "system", "content": LONG}, user(LONG[:200])]))
