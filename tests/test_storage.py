"""A command replaces only what it wrote, and never an input."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import posix_only, snapshot, sprout, uneven_rows, write_jsonl

from sprout_hf import SproutForCausalLM
from sprout_hf.storage import write_text
from sprout_hf.utils.outputs import staged_folder


@pytest.fixture
def rows():
    return write_jsonl("rows.jsonl", uneven_rows())


@pytest.fixture
def untouched(refused):
    """A refusal that leaves every file as it was."""

    def run(*words, **flags):
        before = snapshot()
        line = refused(*words, **flags)
        assert snapshot() == before
        return line

    return run


@pytest.mark.parametrize("stats", [{"visitors": 3}, {"format_version": 1}])
def test_a_folder_of_the_users_is_not_overwritten(rows, untouched, stats):
    Path("mine").mkdir()
    Path("mine/stats.json").write_text(json.dumps(stats))
    assert "did not write stats.json" in untouched("prepare", rows, out="mine", overwrite=True)


def test_prepared_data_is_overwritten_until_the_user_adds_to_it(rows, untouched):
    sprout("prepare", rows, out="data")
    Path("data/data/notes.txt").write_text("mine")
    assert "data/notes.txt" in untouched("prepare", rows, out="data", overwrite=True)
    Path("data/data/notes.txt").rename("data/.DS_Store")
    assert "--overwrite" in untouched("prepare", rows, out="data")
    sprout("prepare", write_jsonl("few.jsonl", uneven_rows(3)), out="data", overwrite=True)
    assert json.loads(Path("data/stats.json").read_text())["train"]["kept"] == 3


def test_an_edited_card_is_the_users(rows, untouched):
    sprout("prepare", rows, out="data")
    Path("data/README.md").write_text("My own words.")
    assert "README.md" in untouched("prepare", rows, out="data", overwrite=True)


@posix_only
@pytest.mark.parametrize("spelling", ["data", "./data/../data/", "link", "data/data", "links"])
@pytest.mark.parametrize("command", [["prepare"], ["pairs", "--prompts"]], ids=" ".join)
def test_an_input_is_not_replaced_by_any_spelling(rows, untouched, command, spelling):
    sprout("prepare", rows, out="data")
    Path("link").symlink_to("data")
    Path("links").mkdir()
    Path("links/train.parquet").symlink_to(next(Path("data/data").resolve().iterdir()))
    assert "the input" in untouched(*command, spelling, out="data", overwrite=True)


def test_a_report_replaces_only_an_earlier_report(tiny, untouched):
    flags = {"num_prompts": 1, "max_new_tokens": 2}
    Path("k.json").write_text(json.dumps(uneven_rows()))
    os.link("k.json", "same.json")
    Path("page.html").write_text("mine")
    assert "is the input" in untouched("evaluate", tiny, prompts="k.json", out="same.json", **flags)
    assert "k.json already exists" in untouched("evaluate", tiny, out="k.json", **flags)
    assert "page.html already exists" in untouched("evaluate", tiny, out="page.json", **flags)
    for seed in (1, 2):
        sprout("evaluate", tiny, prompts="k.json", out="report.json", seed=seed, **flags)
    assert json.loads(Path("report.json").read_text())["settings"]["seed"] == 2


def test_an_export_replaces_nothing(tiny, untouched):
    shutil.copytree(tiny, "model")
    Path("a.gguf").write_text("mine")
    assert "already exists" in untouched("export", "model", "model")
    assert "already exists" in untouched("export", "model", "a.gguf")
    assert "cannot write" in untouched("export", "model", "a.gguf/inside")


def test_an_export_on_a_full_disk(tiny, untouched, monkeypatch):
    def fill(model, folder):
        Path(folder, "model.safetensors").write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(SproutForCausalLM, "save_pretrained", fill)
    assert "No space left" in untouched("export", tiny, "new/out") and not Path("new").exists()


WRITER = """
import sys
from pathlib import Path
from sprout_hf.storage import staged_file
from sprout_hf.utils.outputs import staged_folder

with globals()[sys.argv[1]](Path("data")) as staging:
    half = staging / "half" if staging.is_dir() else staging
    half.write_text("half")
    print(half, flush=True)
    input()
"""


@pytest.mark.parametrize("staged", ["staged_folder", "staged_file"])
def test_the_next_write_removes_what_a_killed_one_left_and_not_what_a_live_one_has(rows, staged):
    command, pipes = [sys.executable, "-c", WRITER, staged], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as killed, subprocess.Popen(command, text=True, **pipes) as live:
        abandoned, in_use = (Path(writer.stdout.readline().strip()) for writer in (killed, live))
        killed.kill()
        killed.wait()
        assert abandoned.read_text() == "half"
        sprout("prepare", rows, out="data")
        assert not abandoned.exists() and in_use.read_text() == "half"
        live.kill()
    sprout("prepare", rows, out="data", overwrite=True)
    assert sorted(path.name for path in Path().iterdir()) == ["data", "rows.jsonl"]


def test_a_leftover_without_a_lock_is_removed_only_if_it_is_old_and_of_that_target():
    old, recent, other = (Path(f".tmp-0123456{name}") for name in ("a-[a].txt", "b-[a].txt", "c-b-[a].txt"))
    for path in (old, recent, other):
        path.write_text("half")
    for path in (old, other):
        os.utime(path, (0, 0))
    write_text(Path("[a].txt"), "whole")
    assert set(Path().iterdir()) == {Path("[a].txt"), recent, other}


def test_a_file_system_without_locks_is_written_to(monkeypatch):
    def refuse(lock):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    with staged_folder(Path("data")) as staging:
        write_text(staging / "a.txt", "whole")
    assert snapshot() == {Path("data/a.txt"): b"whole"}


def test_a_tilde_is_the_home_folder(rows, tiny, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").resolve()))
    sprout("prepare", rows, "--out=~/data")
    sprout("sft", "--dataset_name=~/data", "--output_dir=~/run", model_name_or_path=tiny, max_steps=1)
    assert sorted(path.name for path in Path("home").glob("[!.]*")) == ["data", "run"] and not Path("~").exists()


@posix_only
def test_an_escape_sequence_in_a_path_reaches_no_terminal_or_card(tiny, capsys, refused):
    data = write_jsonl("a\x1b[2Jb.jsonl", uneven_rows())
    sprout("prepare", data, out="data")
    sprout("sft", model_name_or_path=tiny, dataset_name=data, output_dir="out", max_steps=1)
    texts = [capsys.readouterr().out, refused("prepare", "no\x1b[2J", out="other")]
    texts += [Path(folder, "README.md").read_text("utf-8") for folder in ("data", "out")]
    assert all("\x1b" not in text and "\\x1b[2J" in text for text in texts)


def test_joiners_and_no_break_spaces_are_printed_as_they_are(tiny, capsys):
    text = "1\xa0km \U0001f469\u200d\U0001f52c"
    sprout("generate", tiny, plain=True, prompt=text, max_new_tokens=1)
    assert capsys.readouterr().out.startswith(text)
