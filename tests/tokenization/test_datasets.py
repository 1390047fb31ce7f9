import os
import shutil
import tempfile
from pathlib import Path

import datasets
import pytest
from helpers import losses, posix_only, python, read_jsonl, same_weights, sprout, trainer_for, uneven_rows, write_jsonl
from transformers import AutoTokenizer

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.storage import read_json
from sprout_hf.tokenization import datasets as staging
from sprout_hf.utils import arrow


@pytest.fixture
def readings(monkeypatch, tmp_path):
    """It grows by one each time that data is tokenized."""
    calls, real = [], staging.TokenizeJob._tokenize_batch
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(staging, "_CACHED_BYTES", 0)
    monkeypatch.setattr(staging.TokenizeJob, "_tokenize_batch", lambda *inputs: calls.append(1) or real(*inputs))
    write_jsonl("rows.jsonl", [{**row, "id": 1} for row in [*uneven_rows(12), *uneven_rows(1), {"prompt": "Alone"}]])
    return calls


def run(model, out, **flags):
    sprout("sft", model_name_or_path=model, dataset_name="rows.jsonl", output_dir=out, max_steps=2, **flags)


def test_a_second_run_tokenizes_nothing_and_is_the_same_run(tiny, readings, capsys):
    said = []
    for out in "ab":
        run(tiny, out, replay_dataset=SAMPLE_STORIES, word_weight=2)
        said.append([line for line in capsys.readouterr().err.splitlines() if line.startswith(("Dropped", "Note"))])
    assert len(readings) == 2 and same_weights("a", "b") and losses("a") == losses("b")
    assert said[0] == said[1] != []
    assert read_json(Path("a/run.json"))["data"] == read_json(Path("b/run.json"))["data"]
    assert read_jsonl("a/dropped.jsonl") == read_jsonl("b/dropped.jsonl") != []


def test_whatever_shapes_the_tokens_is_in_the_key(tiny, tmp_path, readings):
    def read(model=tiny, data=None, **settings):
        before = len(readings)
        trainer_for("sft", model, None, data_settings={"dataset_name": "rows.jsonl"} | (data or {}), **settings)
        return len(readings) > before

    assert read() and not read(learning_rate=0.5)
    assert read(max_length=100) and read(word_weight=3) and read(completion_only_loss=False)
    assert read(data={"validation_fraction": 0.3}) and read(data={"keep_duplicates": False})
    for count in (1, 2):
        assert read(data={"exclude": str(write_jsonl("other.jsonl", uneven_rows(count)))})
    shutil.copytree(tiny, "copy")
    assert not read("copy")  # the tokenizer counts, and not its folder
    tokenizer = AutoTokenizer.from_pretrained("copy")
    tokenizer.chat_template = "Well. " + tokenizer.chat_template
    tokenizer.save_pretrained("copy")
    assert read("copy")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("story 3", "story 7"))
    assert read("copy")
    assert len(list((tmp_path / "cache/sprout_hf").iterdir())) == arrow._CACHE_ENTRIES


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny, tmp_path, readings, monkeypatch):
    run(tiny, "a")
    (tokens,) = tmp_path.glob("cache/sprout_hf/*/tokens.arrow")
    tokens.write_bytes(tokens.read_bytes()[:-500])
    run(tiny, "b")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "rows.jsonl")
    run(tiny, "c")
    assert len(readings) == 3 and same_weights("a", "b") and same_weights("a", "c")


def test_datasets_own_switch_turns_it_off(tiny, tmp_path, readings, monkeypatch):
    monkeypatch.setattr(datasets.fingerprint, "_CACHING_ENABLED", False)
    run(tiny, "a")
    assert not (tmp_path / "cache").exists()


@posix_only
@pytest.mark.long
def test_rows_that_a_killed_process_left_go_with_the_next_and_those_of_a_living_one_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    living, killed = (arrow._temporary_folder.__wrapped__(process) for process in (1, 2))
    killed[1].release()  # as the system does
    for folder, _ in (living, killed):
        Path(folder.name, "rows").touch()
        Path(folder.name, "lock").touch()
        os.utime(Path(folder.name, "lock"), (0, 0))
    code = "from sprout_hf.utils.arrow import temporary_path; temporary_path().touch()"
    python(code, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert list(tmp_path.glob("sprout-data-*")) == [Path(living[0].name)] and Path(living[0].name, "rows").exists()
