"""`fit`, `predict` and `evaluate` give what the commands give, from whatever holds the rows."""

import csv
import io
import json
import logging
import os
import shutil
import sys
import threading
from datetime import date, time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from helpers import read_jsonl, same_weights, sprout
from servers import scripted_server
from transformers import AutoModelForCausalLM, AutoTokenizer

import sprout_hf
from sprout_hf import SproutError
from sprout_hf.api.frames import as_data
from sprout_hf.api.keywords import build_settings
from sprout_hf.api.messages import in_keywords
from sprout_hf.data.records import as_text
from sprout_hf.tasks.inference.predictor import SETTINGS

COLUMNS = {"prompt": "Thing", "completion": "Kind"}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def frame(labeller):
    return pd.read_csv(labeller.with_name("data.csv")).set_axis([f"row {n // 2}" for n in range(40)])


def test_the_three_calls_give_the_commands_numbers(tiny, labeller, frame):
    before, data = frame.copy(), labeller.with_name("data.csv")
    run = sprout_hf.fit(tiny, frame, columns=COLUMNS, learning_rate=1e-2, max_steps=60)
    record = json.loads((labeller / "run.json").read_text())
    assert run.finished and same_weights(run.path, labeller)
    assert run.score == record["results"]["held_out"]["score"]["value"]

    sprout("predict", labeller, data, out="out.jsonl")
    predicted = sprout_hf.predict(run.path, frame)
    assert predicted.index.equals(frame.index) and list(predicted) == [*frame, "prediction", "probability"]
    assert predicted[["prediction", "probability"]].to_dict("records") == [
        {key: row[key] for key in ("prediction", "probability")} for row in read_jsonl("out.jsonl")
    ]

    sprout("evaluate", labeller, prompts=data, out="report.json")
    scores, report = sprout_hf.evaluate(run.path, frame), json.loads(Path("report.json").read_text())
    assert scores.report["models"][0]["scores"] == report["models"][0]["scores"]
    assert scores["accuracy"] == (predicted.prediction == frame.Kind).mean() and "TF-IDF" in scores._repr_html_()
    pd.testing.assert_frame_equal(frame, before)


def test_predict_takes_any_rows_and_a_loaded_model(labeller, frame):
    frame, expected = frame[:6], list(sprout_hf.predict(labeller, frame[:6]).prediction)
    frame.to_csv("rows.csv")
    model = AutoModelForCausalLM.from_pretrained(labeller).train()
    for rows in (frame.to_dict("records"), Dataset.from_pandas(frame), "rows.csv", frame.Thing, list(frame.Thing)):
        assert list(sprout_hf.predict(model, rows, progress=False).prediction) == expected
    assert model.training and sprout_hf.predict(model, frame.Thing).index.equals(frame.index)
    assert list(sprout_hf.predict(model, frame.Thing.iloc[1]).prediction) == expected[1:2]
    blank = sprout_hf.predict(model, pd.DataFrame({"Thing": [None, frame.Thing.iloc[0]]})).prediction
    assert pd.isna(blank[0]) and blank[1] == expected[0]


def test_a_loaded_adapter_needs_its_tokenizer(adapter):
    model = AutoModelForCausalLM.from_pretrained(adapter)
    with pytest.raises(SproutError, match="tokenizer="):
        sprout_hf.predict(model, ["Hi"])
    loaded = sprout_hf.predict(model, ["Hi"], tokenizer=AutoTokenizer.from_pretrained(adapter), max_new_tokens=8)
    assert loaded.prediction[0] == sprout_hf.predict(adapter, ["Hi"], max_new_tokens=8).prediction[0]


def test_a_frame_reads_as_its_csv_file_does():
    frame = pd.DataFrame({"Day, or night": pd.to_datetime(["2020-01-02", "2020-01-03", None]), "N": [1, None, 3]})
    options = sprout_hf.DataOptions(columns="prompt=Day, or night,completion=N")
    sprout_hf.prepare_dataset(frame, "out", options)
    (row,) = pd.read_parquet(next(Path("out/data").glob("train*"))).to_dict("records")
    assert (row["prompt"][0]["content"], row["completion"][0]["content"]) == ("2020-01-02", "1")


DAYS = pd.to_datetime(["2021-03-04", None, "2021-03-05"])
TYPED_COLUMNS = {
    "float32": np.array([4.35, np.nan, 3e10], "float32"),
    "float64": [0.1 + 0.2, 1e-20, np.inf],
    "whole floats": [1.0, 2.0, 3.0],
    "nullable float32": pd.array([4.35, None, 2], "Float32"),
    "nullable integers": pd.array([2**60 + 1, None, 2], "Int64"),
    "categorical integers": pd.Categorical([7, None, 8]),
    "categorical days": pd.Categorical(DAYS),
    "days": DAYS,
    "moments": DAYS + pd.to_timedelta([0, 0, 1500], "ms"),
    "days in a zone": DAYS.tz_localize("UTC"),
    "objects": [date(2021, 3, 4), time(9, 30), np.float32(4.35)],
    "timedeltas": pd.to_timedelta(["1 day", None, "2 days"]),
    "periods": DAYS.to_period("M"),
    "intervals": pd.cut([1, np.nan, 9], 2),
    "decimals": [Decimal("4.50"), None, Decimal("12345678901234567890.1")],
    "text": ['a "b",\r\nc', None, "NA"],
    "Arrow floats": pd.array([4.35, None, 2], "float32[pyarrow]"),
    "Arrow days": pd.array([date(2021, 3, 4), None, date(2021, 3, 5)], "date32[pyarrow]"),
    "Arrow moments": pd.array(DAYS, "timestamp[us][pyarrow]"),
    "Arrow decimals": pd.array([Decimal("4.50"), None, Decimal(3)], pd.ArrowDtype(pa.decimal128(5, 2))),
}


@pytest.mark.parametrize("name", TYPED_COLUMNS)
def test_each_cell_has_the_text_of_the_frames_csv_file(name):
    frame = pd.DataFrame({"id": range(3), name: TYPED_COLUMNS[name]}).set_axis([5, 5, 1])
    expected = [row[name] for row in csv.DictReader(io.StringIO(frame.to_csv(), newline=""))]
    assert [as_text(row[name]) for row in as_data(frame).value] == expected
    assert [as_text(row["prompt"]) for row in as_data(frame[name]).value] == expected


def test_structures_numbers_and_booleans_in_a_frame_stay_what_they_are():
    columns = {
        "nested": [{"at": (np.int64(1), np.nan)}, np.array([4.35], "float32")],
        "arrow": pd.array([["a"], None], pd.ArrowDtype(pa.list_(pa.string()))),
        "price": np.array([4.35, 1], "float32"),
        "count": [3, None],
        "rank": pd.Series([3, None]).astype("category"),
        "paid": pd.array([True, None], "boolean"),
    }
    assert json.dumps(as_data(pd.DataFrame(columns)).value) == (
        '[{"nested": {"at": [1, null]}, "arrow": ["a"], "price": 4.35, "count": 3, "rank": 3, "paid": true}, '
        '{"nested": [4.35], "arrow": null, "price": 1.0, "count": null, "rank": null, "paid": null}]'
    )
    with pytest.raises(SproutError, match="same name"):
        as_data(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_other_data_and_a_schema_may_be_in_memory_too(tiny, frame):
    frame, schema = frame.assign(Kind='{"a": 1}'), {"type": "object", "properties": {"a": {"type": "integer"}}}
    run = sprout_hf.fit(
        tiny, [frame[:9], frame[9:30]], columns=COLUMNS, validation=frame[30:], schema=schema, max_steps=1
    )
    assert len(read_jsonl(run.path / "validation.jsonl")) == 10
    assert json.loads((run.path / "task.json").read_text())["schema"] == schema


def test_a_served_job_resumes(frame):
    pytest.importorskip("openai")
    failures = [(402, {}, "No credit.")]
    with scripted_server(lambda own: failures.pop() if failures and len(requests) == 9 else "plant") as (url, requests):
        settings = {"base_url": url, "examples": frame[:9], "columns": COLUMNS, "batch_size": 1}
        with pytest.raises(SproutError, match="No credit"):
            sprout_hf.predict("big", frame, **settings)
        assert set(sprout_hf.predict("big", frame, **settings).prediction) == {"plant"} and len(requests) == 41


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tiny, frame: sprout_hf.fit(tiny, frame), "columns={'prompt': 'thing', 'completion': 'kind'}"),
        (lambda tiny, frame: sprout_hf.fit(tiny, frame, columns=["Thing"]), "columns must be a dict"),
        (lambda tiny, frame: sprout_hf.fit(tiny, frame, columns=COLUMNS, epochs=0), "`epochs` must be above 0"),
        (lambda tiny, frame: sprout_hf.fit(tiny, frame, columns=COLUMNS, lora_r=4), "lora=True"),
        (lambda tiny, frame: sprout_hf.fit(tiny, {"a": [1]}), "not dict"),
        (lambda tiny, frame: sprout_hf.predict(tiny, frame), "columns={'prompt': 'thing'}"),
        (lambda tiny, frame: sprout_hf.predict(tiny, "absent.cvs"), "no such file"),
        (lambda tiny, frame: sprout_hf.evaluate(tiny, frame, half="First"), "half is one of 'first', 'second'"),
        (lambda tiny, frame: sprout_hf.predict(tiny, ["Hi"], top=3), "no setting 'top'"),
        (lambda tiny, frame: sprout_hf.predict(None, ["Hi"]), "not NoneType"),
        (lambda tiny, frame: sprout_hf.evaluate(tiny, frame, columns={"prompt": "X"}), "no column 'X'"),
    ],
)
def test_mistakes_are_told_in_pythons_words(tiny, frame, call, message):
    with pytest.raises(SproutError) as error:
        call(tiny, frame)
    assert message in str(error.value) and "--" not in str(error.value)


@pytest.fixture
def known_settings():
    build_settings("predict", SETTINGS, {})


def test_a_suggested_command_keeps_its_flags(known_settings):
    message = "pass --constrain false for '--mine', or run sprout push run --public"
    assert in_keywords(message) == "pass constrain=False for '--mine', or run sprout push run --public"


def test_the_package_lists_its_public_names():
    assert {name for name in dir(sprout_hf) if not name.startswith("_")} == set(sprout_hf.__all__)
    assert {"fit", "__version__"} < set(dir(sprout_hf))


def test_a_call_without_progress_prints_no_notes(tiny, frame, monkeypatch, capsys, caplog):
    def fit_and_predict(progress):
        sprout_hf.fit(tiny, frame, columns=COLUMNS, max_steps=1, progress=progress)
        sprout_hf.predict(tiny, ["Hi", ""], max_new_tokens=1, progress=progress)
        return capsys.readouterr()

    with monkeypatch.context() as without_logging:
        without_logging.setattr(logging.getLogger(), "handlers", [])
        without_logging.setattr("transformers.utils.logging._tqdm_active", True)  # any command has turned it off
        assert fit_and_predict(progress=False) == ("", "")
        printed = fit_and_predict(progress=True).err
        assert "Note: " in printed and "Loading weights" in printed
    fit_and_predict(progress=False)
    assert "Note: " in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        repr("run it with --seed 3"),
        repr("it's the --seed flag"),
        repr('"it\'s" --seed'),
        repr("the sprout tray is dry"),
        "the model's data/--seed/a.csv",
        "old --seed.csv",
        "the server says: start it with --jinja",
    ],
)
def test_only_the_packages_own_flags_are_reworded(known_settings, text):
    assert in_keywords(f"{text}; pass --constrain false") == f"{text}; pass constrain=False"


def test_the_users_names_reach_an_error_as_they_are(tiny):
    with pytest.raises(SproutError, match="no column 'With --seed 3'"):
        sprout_hf.predict(tiny, [{"a": "Hi"}], columns={"prompt": "With --seed 3"})
    with pytest.raises(SproutError) as error:
        sprout_hf.predict(tiny, [{"guest's,note": "Hi"}])
    assert str(error.value).endswith("""columns={'prompt': "guest's,note"}""")
    assert in_keywords("go on with --resume --output_dir my run") == "go on with resume=True output_dir='my run'"


@pytest.mark.parametrize(
    ("call", "settings", "message"),
    [
        ("evaluate", {"metric": lambda answers: 1}, "metric must be a list of strings, not a function"),
        (
            "evaluate",
            {"metric": [lambda answers: 1]},
            "metric must be a list of strings, not a list that holds function",
        ),
        ("evaluate", {"half": np.arange(2)}, "half is one of 'first', 'second', not array([0, 1])"),
        ("fit", {"learning_rate": [0.1, 0.2]}, "learning_rate must be a number, not [0.1, 0.2]"),
        ("fit", {"epochs": "3"}, "epochs must be a number, not '3'"),
        ("fit", {"batch_size": 2.5}, "batch_size must be a whole number, not 2.5"),
        ("fit", {"lora": "false"}, "lora must be True or False, not 'false'"),
        ("fit", {"schema": dict}, "schema must be a path or a dict, not a class"),
        ("predict", {"system": pd.Series(["a", "b"])}, "system must be a string, not a Series"),
        ("predict", {"tools": pd.Series(["a", "b"])}, "tools must be a path or a list, not a Series"),
        ("predict", {"max_new_tokens": []}, "max_new_tokens must be a whole number, not []"),
    ],
)
def test_a_value_of_the_wrong_type_gets_one_line(tiny, frame, call, settings, message):
    with pytest.raises(SproutError) as error:
        getattr(sprout_hf, call)(tiny, frame, columns=COLUMNS, **settings)
    assert str(error.value) == message


def test_values_that_stand_for_the_right_type_are_taken(tiny):
    numbers = {"learning_rate": np.float32(0.5), "batch_size": np.int64(2), "max_steps": 1.0, "epochs": 1}
    others = {"lora": 1, "lora_target_modules": ("q_proj",), "report_to": [], "sheet": 0, "dtype": torch.float32}
    rows = pd.DataFrame({"prompt": list("abcdef"), "completion": list("121212")})
    run = sprout_hf.fit(tiny, rows, output_dir=Path("out"), **numbers, **others)
    assert run.steps == 1 and json.loads(Path("out/adapter_config.json").read_text())["target_modules"] == ["q_proj"]
    assert set(sprout_hf.predict(run.path, rows, choices=range(1, 3), device=torch.device("cpu")).prediction) <= {
        "1",
        "2",
    }


def notebook_client(notebook, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return nbclient.NotebookClient(notebook, timeout=600)


@pytest.mark.long
def test_the_quickstart_runs_in_a_kernel(monkeypatch):
    nbformat = pytest.importorskip("nbformat")
    text = (EXAMPLES / "quickstart.ipynb").read_text("utf-8")
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "sprout-nano"), 4)
    for table in EXAMPLES.glob("*.csv"):
        shutil.copy(table, ".")
    notebook_client(notebook, monkeypatch).execute()
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert all(shown in outputs for shown in ("\\rTraining", "held-out rows", "image/png", "<iframe", "probability"))
    (merged,) = Path("runs").glob("*-merged")
    assert AutoModelForCausalLM.from_pretrained(merged).config.model_type == "sprout"


@pytest.mark.long
def test_an_interrupted_kernel_has_saved_its_run_and_goes_on(tiny, labeller, monkeypatch):
    nbformat = pytest.importorskip("nbformat")
    data = str(labeller.with_name("data.csv"))
    call = f"sprout_hf.fit({str(tiny)!r}, {data!r}, columns={COLUMNS}, max_steps=200, output_dir='run'"
    cells = [f"import sprout_hf\n{call})", f"assert {call}, resume=True).steps == 200"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client, done = notebook_client(notebook, monkeypatch), threading.Event()
    client.allow_error_names = ["KeyboardInterrupt"]

    def interrupt():
        while not done.wait(0.02) and not (list(Path("run").glob("checkpoint-*/checkpoint.json"))):
            pass
        os.kill(client.km.provisioner.pid, 2)

    threading.Thread(target=interrupt, daemon=True).start()
    client.execute()
    first, second = (json.dumps(cell.outputs) for cell in notebook.cells)
    assert "KeyboardInterrupt" in first and "continue with resume=True" in first and "Resuming from run" in second


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sprout_hf.fit("sprout-nano", "a.csv", on_progress=3), "on_progress must be a function"),
        (lambda: sprout_hf.fit("sprout-nano", "a.csv", cancel=True), "cancel must be an event"),
        (lambda: sprout_hf.prepare_dataset("a.csv", "out", {"strict": True}), "options must be a DataOptions"),
        (lambda: sprout_hf.DataOptions(validation_fraction="a"), "validation_fraction must be a number"),
    ],
)
def test_an_object_of_the_wrong_type_is_refused_in_one_line(call, cause):
    with pytest.raises(sprout_hf.SproutError, match=cause):
        call()


def test_data_options_take_rows_in_memory_as_the_keywords_do():
    frame = pd.DataFrame({"Q": list("abcde"), "A": list("xyxyx")})
    options = sprout_hf.DataOptions(columns={"prompt": "Q", "completion": "A"}, validation=frame[3:])
    counts = sprout_hf.prepare_dataset(frame, "out", options)
    assert (counts["train"]["kept"], counts["validation"]["kept"]) == (3, 2)
