"""`sprout predict` into a folder of parts, held to the same command into one file."""

from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import on_two_ranks, posix_only, snapshot, sprout, write_jsonl

import sprout_hf
from sprout_hf.tasks.inference import parts
from sprout_hf.tasks.inference.jobs import PredictionJob
from sprout_hf.tasks.inference.predictor import Predictor


def things(numbers):
    return [f"The {('cat', 'rose', 'box')[number % 3]} {number}" for number in numbers]


@pytest.fixture
def small_parts(monkeypatch):
    """Three files with other columns and types, and 27 rows, in parts of 4."""
    monkeypatch.setattr(parts, "LOCAL_CHUNK_ROWS", 4)
    Path("in/later").mkdir(parents=True)
    pd.DataFrame({"Thing": [*things(range(9)), ""], "id": range(10)}).to_csv("in/a.csv", index=False)
    write_jsonl("in/b.jsonl", [{"Thing": thing, "id": 1.5} for thing in things(range(10, 17))])
    pd.DataFrame({"Thing": things(range(17, 27)), "late": True}).to_parquet("in/later/c.parquet")
    Path("in/empty.tsv").write_text("Thing\tid\n")
    Path("in/README.md").write_text("About these files")


def test_every_row_appears_once_with_its_place_and_one_files_answer(labeller, small_parts):
    sprout("predict", labeller, "in", out="in/out")
    found = pd.read_parquet("in/out")
    files = {"in/a.csv": 10, "in/b.jsonl": 7, "in/later/c.parquet": 10}
    places = [(file.removeprefix("in/"), row) for file, count in files.items() for row in range(count)]
    assert list(zip(found.input_file, found.input_row, strict=True)) == places
    expected = pd.concat([sprout_hf.predict(labeller, file, progress=False) for file in files], ignore_index=True)
    columns = ["Thing", "prediction", "probability"]
    pd.testing.assert_frame_equal(found[columns], expected[columns], check_dtype=False, atol=1e-3)
    assert found.prediction_refusal.notna().tolist() == [row == 9 for row in range(27)]
    schemas = [pq.read_schema(path) for path in Path("in/out").glob("part-*")]
    assert len(schemas) == 7 and all(schema == schemas[0] for schema in schemas) and Path("in/out/_SUCCESS").exists()

    before = snapshot("in/out")
    sprout("predict", labeller, Path("in").resolve(), out="in/out")  # its own parts are no input
    assert snapshot("in/out") == before
    sprout("predict", labeller, "in/*.[cj]s*", out="globbed")
    assert len(pd.read_parquet("globbed")) == 17


def test_the_files_of_a_folder_that_are_not_read_are_named(labeller, small_parts, caplog):
    Path("in/march.zip").write_bytes(b"PK")
    for _ in range(2):  # the second time, the job's own files are in the folder too
        caplog.clear()
        sprout("predict", labeller, "in", out="in/out")
        [note] = [line for line in caplog.messages if "skipped" in line]
        assert note.endswith(f": {Path('in/README.md')}, {Path('in/march.zip')}")


@posix_only
@pytest.mark.parametrize("name", ["in", "in/*", "in/**"])
def test_a_file_is_read_once_however_it_is_reached(labeller, small_parts, name, caplog):
    Path("in/README.md").unlink()
    Path("in/latest.csv").symlink_to("a.csv")
    Path("elsewhere").mkdir()
    Path("in/later/linked").symlink_to(Path("elsewhere").resolve())
    sprout("predict", labeller, name, out="out")
    assert pd.read_parquet("out").input_file.value_counts().to_dict() == {
        "a.csv": 10,
        "b.jsonl": 7,
        "later/c.parquet": 10,
    }
    assert any(line.endswith("unsupported type: in/later/linked") for line in caplog.messages)


def test_rows_that_are_added_after_the_count_are_not_lost_in_silence(labeller, small_parts, refused, monkeypatch):
    load = Predictor.load

    def grow_and_load(predictor):
        write_jsonl("in/b.jsonl", [{"Thing": thing, "id": 1.5} for thing in things(range(40))])
        load(predictor)

    monkeypatch.setattr(Predictor, "load", grow_and_load)
    assert "the input changed" in refused("predict", labeller, "in", out="out")
    assert not Path("out/_SUCCESS").exists()


def test_files_that_spell_a_header_differently_share_its_column(labeller):
    Path("in").mkdir()
    Path("in/a.csv").write_text("Thing,Order id\nThe cat,A\n")
    Path("in/b.csv").write_text("THING ,order_id\nThe rose,B\n")
    write_jsonl("in/c.jsonl", [{"thing": "The box", "order-id": "C"}, {"order-id": "D", "ORDER ID": "named twice"}])
    sprout("predict", labeller, "in", out="out")
    found = pd.read_parquet("out")
    assert found.columns[:4].tolist() == ["Thing", "Order id", "ORDER ID", "input_file"]
    assert found["Thing"][:3].tolist() == ["The cat", "The rose", "The box"] and found.prediction[:3].notna().all()
    assert found["Order id"].tolist() == ["A", "B", "C", "D"] and found["ORDER ID"][3] == "named twice"


@pytest.mark.parametrize(
    "line", ["{'Thing': 'The cat'}", '{"Thing": "The cat", "THING": "The rose"}', "3", '{"a":' * 40 + "1" + "}" * 40]
)
def test_a_file_whose_rows_cannot_be_read_is_not_taken_for_an_empty_one(labeller, small_parts, refused, line):
    Path("in/broken.jsonl").write_text(f"{line}\n{line}\n")
    assert "broken.jsonl has no row that can be read (first: line 1" in refused("predict", labeller, "in", out="out")
    assert not Path("out").exists()


def test_a_stopped_job_can_be_read_and_goes_on_to_the_same_samples(tuned, small_parts, monkeypatch, refused):
    flags = {"columns": "prompt=Thing", "temperature": 1, "max_new_tokens": 6}
    sprout("predict", tuned, "in", out="whole", **flags)
    answered, answer = [], PredictionJob.answer_locally

    def stopping(job, records, bar):
        answered.extend(records)
        if len(answered) == 10:
            raise KeyboardInterrupt
        return answer(job, records, bar)

    monkeypatch.setattr(PredictionJob, "answer_locally", stopping)
    with pytest.raises(SystemExit):
        sprout("predict", tuned, "in", out="out", **flags)
    assert len(pd.read_parquet("out")) == 8 and not Path("out/_SUCCESS").exists()
    assert "--seed changed" in refused("predict", tuned, "in", out="out", seed=1, **flags)
    sprout("predict", tuned, "in", out="out", **flags)
    assert answered == [*range(10), *range(8, 27)] and pd.read_parquet("out").equals(pd.read_parquet("whole"))
    write_jsonl("in/b.jsonl", [{"Thing": "Other"}])
    assert "the input changed" in refused("predict", tuned, "in", out="out", **flags)


def test_what_cannot_be_shared_is_refused(labeller, small_parts, refused, monkeypatch):
    Path("blank.csv").write_text("Thing,id\n,1\n,2\n")
    before = snapshot()
    assert "no usable prompt" in refused("predict", labeller, "blank.csv", out="out")
    assert "not empty" in refused("predict", labeller, "in/a.csv", out="in")
    assert "no such file" in refused("predict", labeller, "in/*.xlsx", out="out")
    assert "one file" in refused("predict", "any", "in", out="out", base_url="http://127.0.0.1:1/v1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "give --out a folder" in refused("predict", labeller, "in/a.csv", out="out.csv")
    assert snapshot() == before and not Path("out").exists()


@pytest.mark.long
def test_two_ranks_finish_the_job_of_one(labeller):
    Path("in.txt").write_text("\n".join(things(range(2200))))
    sprout("predict", labeller, "in.txt", out="out")
    expected, kept = pd.read_parquet("out"), Path("out/part-000001.parquet").stat().st_mtime_ns
    for part in (0, 3, 4):
        Path(f"out/part-00000{part}.parquet").unlink()
    printed = on_two_ranks("-m", "sprout_hf", "predict", labeller, "in.txt", "--out", "out", "--device", "cpu")
    assert printed.count("Wrote 2,200 rows") == 1 and Path("out/part-000001.parquet").stat().st_mtime_ns == kept
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, atol=1e-3)


@pytest.mark.long
def test_ranks_with_different_copies_of_the_input_write_nothing(labeller):
    for rank, count in enumerate((600, 599)):
        Path(str(rank)).mkdir()
        Path(f"{rank}/in.txt").write_text("\n".join(things(range(count))))
    Path("own_copy.py").write_text(
        "import os, sys\n"
        "from sprout_hf.cli import main\n"
        "os.chdir(os.environ['RANK'])\n"
        "sys.stderr = open('errors', 'w', buffering=1)\n"
        "main()\n"
    )
    with pytest.raises(AssertionError):
        on_two_ranks("own_copy.py", "predict", labeller, "in.txt", "--out", Path("out").resolve(), "--device", "cpu")
    assert any("error: the input differs between the processes" in path.read_text() for path in Path().glob("?/errors"))
    assert not Path("out").exists()
