"""A paid job survives any one row, takes no broken answer for a good one, and stops early if every row would fail."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import argv, posix_only, read_jsonl, sprout, user, write_jsonl
from providers import SIGN_IN_PAGE, SOON, asked, completion
from reading import read_split
from servers import Response, scripted_server

import sprout_hf
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.storage import sha256_of
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tasks.inference.served import ServedModel

pytest.importorskip("openai")

OVERLOADED = Response({"error": {"message": "The upstream is overloaded."}}, 200, SOON)
NO_CREDIT = (400, {}, "Your credit balance is too low.")
# What a server may send for a row, and the words with which that row is then marked.
FAULTS = {
    "error": (completion("The first half", "error"), "'error'"),
    "abort": (completion("The first half", "abort"), "'abort'"),
    "SAFETY": (completion("The first half", "SAFETY"), "'SAFETY'"),
    "refusal": (completion(None, refusal="I cannot help."), "I cannot help."),
    "refusal as a part": (completion([{"type": "refusal", "refusal": "Not that."}]), "Not that."),
    "blank": (completion(" \n"), "empty"),
    "only reasoning": (completion("<think>Well", "length"), "--max_new_tokens"),
    "half an emoji": (completion("Fine \ud83d"), "Unicode"),
    "no message": (Response({"choices": [{"finish_reason": "content_filter"}]}), "'content_filter'"),
    "no choice": (Response({"choices": []}), "empty"),
    "strange choice": (Response({"choices": ["Fine."]}), "form of OpenAI's API"),
    "403": ((403, {}, "Flagged by moderation."), "Flagged by moderation."),
    "429": ((429, SOON, "This request is too large."), "too large"),
    "500": ((500, SOON, "Cannot parse the output."), "Cannot parse the output."),
    "200 with an error": (OVERLOADED, "The upstream is overloaded."),
}


def rows_file(count):
    return write_jsonl("new.jsonl", [{"prompt": f"Row {number}"} for number in range(count)])


def failing(faults):
    """Return a script that answers each row, except those whose numbers `faults` holds at that moment."""

    def answer(request):
        number = int(asked(request).split()[1])
        return faults.get(number, f"Answer {number}.")

    return answer


def unanswered():
    rows = read_jsonl("out.jsonl")
    assert all(row["prediction"] in (None, f"Answer {number}.") for number, row in enumerate(rows))
    return [number for number, row in enumerate(rows) if row["prediction"] is None]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_row_without_a_usable_answer_is_marked_counted_and_not_trained(fault, capsys):
    response, mark = FAULTS[fault]
    with scripted_server(failing({2: response})) as (address, _):
        sprout("predict", "big", rows_file(6), base_url=address, out="out.jsonl")
    assert unanswered() == [2] and mark in read_jsonl("out.jsonl")[2]["prediction_refusal"]
    assert "1 row: no prediction, since the server gave no answer (first: line 3: " in capsys.readouterr().err
    trained = [row["completion"][0]["content"] for row in read_split("out.jsonl", "supervised")[0]]
    assert trained and set(trained) <= {f"Answer {number}." for number in (0, 1, 3, 4, 5)}


def test_many_scattered_refusals_do_not_stop_the_job():
    faults = {number: FAULTS["500" if number % 2 else "403"][0] for number in range(0, 60, 3)}
    with scripted_server(failing(faults)) as (address, _):
        sprout("predict", "big", rows_file(60), base_url=address, out="out.jsonl")
    assert unanswered() == list(faults)


def test_a_resume_gets_past_a_block_of_refused_rows(refused):
    with scripted_server(failing(dict.fromkeys(range(15), FAULTS["403"][0]))) as (address, _):
        flags = {"base_url": address, "out": "out.jsonl", "batch_size": 1}
        assert "none of 11 consecutive rows" in refused("predict", "big", rows_file(20), **flags)
        sprout("predict", "big", "new.jsonl", **flags)
    assert unanswered() == list(range(15))


@pytest.mark.parametrize(
    ("fault", "words", "rows_asked"),
    [
        ((401, {}, "Wrong key."), "Wrong key.", 1),
        ((429, {"Retry-After": "900"}, "Daily limit."), "900 seconds: status 429: Daily limit.", 1),
        ((403, {}, "Not in your region."), "Not in your region.", 11),
        ((503, SOON, "Down."), "Down.", 4),
        (OVERLOADED, "The upstream is overloaded.", 4),
        (SIGN_IN_PAGE, "Guest Wi-Fi login", 4),
    ],
)
def test_a_fault_of_every_row_stops_the_job_early_and_loses_nothing(fault, words, rows_asked, refused):
    faults = dict.fromkeys(range(5, 40), fault)
    with scripted_server(failing(faults)) as (address, requests):
        flags = {"base_url": address, "out": "out.jsonl", "batch_size": 1}
        assert words in refused("predict", "big", rows_file(40), **flags)
        assert len(set(map(asked, requests))) == 5 + rows_asked
        faults.clear()
        requests.clear()
        sprout("predict", "big", "new.jsonl", **flags)
    assert unanswered() == [] and len(requests) == 35 and not Path("out.jsonl.partial").exists()


def test_the_server_and_not_the_data_is_blamed_if_it_refuses_all_of_a_few_rows(refused):
    with scripted_server(lambda request: NO_CREDIT) as (address, _):
        error = refused("predict", "big", rows_file(3), base_url=address, out="out.jsonl")
    assert "the server answered no row" in error and "credit balance" in error


def test_a_whole_chunk_of_invalid_answers_stops_the_job(refused):
    Path("schema.json").write_text('{"type": "object"}')
    with scripted_server(lambda request: "No JSON today.") as (address, requests):
        error = refused("predict", "big", rows_file(200), base_url=address, schema="schema.json", out="out.jsonl")
    assert "No JSON today." in error and len(requests) == 128


def test_each_retry_is_logged_with_the_servers_words(capsys):
    troubles = [SIGN_IN_PAGE, OVERLOADED, (503, SOON, "Loading the model."), None]
    with scripted_server(lambda request: troubles.pop() if troubles else "Answer 0.") as (address, _):
        sprout("predict", "big", rows_file(1), base_url=address, out="out.jsonl")
    notes = capsys.readouterr().err.splitlines()
    causes = ["Connection error", "Loading the model.", "The upstream is overloaded.", "Guest Wi-Fi login"]
    assert unanswered() == [] and len(notes) == 4
    for number, (note, cause) in enumerate(zip(notes, causes, strict=True), 1):
        assert f"retry {number} of 5" in note and cause in note


def test_the_same_command_asks_again_for_the_refused_rows_alone(capsys):
    faults = dict.fromkeys([3, 4, 135], NO_CREDIT)
    with scripted_server(failing(faults)) as (address, requests):
        for cured in (4, 3, 135, None):
            left = list(faults)
            sprout("predict", "big", rows_file(140), base_url=address, out="out.jsonl")
            assert unanswered() == left and Path("out.jsonl.partial").exists() == bool(left)
            faults.pop(cured, None)
    assert len(requests) == 140 + 3 + 2 + 1 and "prediction_refusal" not in read_jsonl("out.jsonl")[0]
    assert "14,000 tokens in the prompts" in capsys.readouterr().out.splitlines()[-2]


def test_asking_again_does_not_replace_a_file_that_was_edited(refused):
    with scripted_server(failing({1: NO_CREDIT})) as (address, requests):
        sprout("predict", "big", rows_file(3), base_url=address, out="out.jsonl")
        edited = [row | {"correction": "Mine."} for row in read_jsonl("out.jsonl")]
        write_jsonl("out.jsonl", edited)
        assert "already exists" in refused("predict", "big", "new.jsonl", base_url=address, out="out.jsonl")
    assert read_jsonl("out.jsonl") == edited and len(requests) == 3


def test_the_same_python_call_asks_again_for_the_refused_rows_alone():
    faults = {1: NO_CREDIT}
    with scripted_server(failing(faults)) as (address, requests):
        first = sprout_hf.predict("big", ["Row 0", "Row 1"], base_url=address, progress=False)
        faults.clear()
        second = sprout_hf.predict("big", ["Row 0", "Row 1"], base_url=address, progress=False)
    assert list(first.prediction.isna()) == [False, True] and list(second.prediction) == ["Answer 0.", "Answer 1."]
    assert len(requests) == 3 and not list(Path("runs").iterdir())


def test_a_served_model_returns_a_refusal_in_its_rows_place_unless_all_are_refused():
    prompts = [Prompt([user(f"Row {number}")]) for number in range(3)]
    with scripted_server(failing({1: FAULTS["SAFETY"][0]})) as (address, _):
        model = ServedModel("big", address, Task())
        answers = model.answer(prompts, Sampling(), 0, range(3))
        with pytest.raises(SproutError, match=r"answered no row.*SAFETY"):
            model.answer(prompts[1:2], Sampling(), 0, [1])
    assert [answer.text for answer in answers] == ["Answer 0.", "", "Answer 2."] and "SAFETY" in answers[1].refusal


def test_a_journal_of_the_last_release_resumes():
    task = {"kind": "text", "labels": [], "schema": None, "spacing": "standard", "constrained": False}
    task |= {"has_preamble": False, "one_turn": False, "columns": {}, "system": None, "tools": []}
    task |= {"chat_template_kwargs": {}, "request": None}
    results = [
        {"usage": [100, 2], "text": f"Answer {number}.", "probability": None, "calls": []} for number in range(131)
    ]
    with scripted_server(failing({})) as (address, requests):
        settings = {"the file": sha256_of(rows_file(132)), "the model": ["big", address[7:-3], task, False]}
        settings |= {"the number of blank rows": None, "--temperature": 0.0, "--top_k": 50, "--top_p": 1.0, "--seed": 0}
        settings |= {"--max_new_tokens": None, "--repetition_penalty": None, "--choices": [], "--columns": {}}
        settings |= {"--sheet": None, "--encoding": None, "--quoting": None, "--examples": None}
        singles = [{"row": number, "result": results[number]} for number in (*range(129), 130)]
        lines = [{"format_version": 2, "predicting": settings}, *singles[:128], results[:128], *singles[128:]]
        write_jsonl("out.jsonl.partial", lines)
        sprout("predict", "big", "new.jsonl", base_url=address, out="out.jsonl")
    assert unanswered() == [] and sorted(map(asked, requests)) == ["Row 129", "Row 131"]


@posix_only
@pytest.mark.long
def test_ctrl_c_ends_a_job_whose_server_hangs_and_keeps_its_answers():
    is_hanging, is_over = threading.Event(), threading.Event()

    def answer(request):
        if asked(request) == "Row 2" and not is_over.is_set():
            is_hanging.set()
            is_over.wait()
            return None
        return failing({})(request)

    with scripted_server(answer) as (address, requests):
        words = argv("predict", "big", rows_file(4), base_url=address, out="out.jsonl", batch_size=1)
        # A process that starts in the background would inherit a SIGINT that is ignored.
        code = "import signal, sprout_hf.cli as cli; signal.signal(2, signal.default_int_handler); cli.main()"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen([sys.executable, "-c", code, *words], env=environment) as job:
            try:
                assert is_hanging.wait(120)
                job.send_signal(signal.SIGINT)
                assert job.wait(60) == 130  # the server is still hanging
            finally:
                is_over.set()
                job.kill()
        sprout(*words)
    assert unanswered() == [] and list(map(asked, requests)) == ["Row 0", "Row 1", "Row 2", "Row 2", "Row 3"]
