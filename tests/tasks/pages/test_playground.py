"""The real server, in a real browser: Chromium or Chrome on the PATH."""

import re
import shutil
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import httpx
import pytest
from helpers import assistant, greedy_answer, losses, posix_only, read_jsonl, sprout, user, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf import SproutError, nano_path
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import TaskDataOptions
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Prompt, Stream

pytest.importorskip("gradio")
import gradio as gr
from playwright.sync_api import expect, sync_playwright

from sprout_hf.stories.form import StoryForm
from sprout_hf.tasks.pages.conversation import Contender, Conversation
from sprout_hf.tasks.pages.editor import Editor
from sprout_hf.tasks.pages.files import Corrections, Votes
from sprout_hf.tasks.pages.page import Page
from sprout_hf.tasks.pages.ranking import ReviewRow, rank_rows, read_review_rows

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "<img src=x onerror=\"document.title='ran'\"> **bold** ${7*7} {{#if value}}x{{/if}} `a` \\n $x$"
GREEDY = Sampling(temperature=0, max_new_tokens=40)
expect.set_options(timeout=60_000)


def test_votes_are_added_only_to_a_file_of_pairs():
    Path("data.jsonl").write_text('{"text": "mine"}\n')
    with pytest.raises(SproutError, match="is no file of votes"):
        Votes(Path("data.jsonl"))
    Votes(path := Path("new/votes.jsonl")).add([user("Hi")], "a", "b")
    path.write_text(path.read_text().strip())
    assert Votes(path).add([user("Hi")], "c", "d") == len(read_jsonl(path)) == 2
    with pytest.raises(SproutError, match="different"):
        Votes(path).add([user("Hi")], "a", "a ")


def contender(folder, name=None, sampling=GREEDY):
    return Contender(
        name or str(folder), LocalModel.load(str(folder), DeviceOptions(), load_task(str(folder))), sampling
    )


def ranked(model, file):
    rows = read_review_rows(str(file), TaskDataOptions(), model.model.task)
    return rank_rows(rows, model.name, model.model, GREEDY, Path("corrections.jsonl"))


class Browser:
    """A page in Chromium, whose server can be replaced by another on the same port."""

    def __init__(self, page):
        self.page, self.served, self.address, self.asked = page, None, "", []
        page.route("**/*", self._only_our_server)

    def _only_our_server(self, route):
        self.asked.append(route.request.url)
        route.continue_() if route.request.url.startswith(self.address) else route.abort()

    def serve(self, *contenders, rows=()):
        if restarts := bool(self.served):
            self.close()
        votes, corrections = Votes(Path("votes.jsonl")), Corrections(Path("corrections.jsonl"))
        self.served = Page(contenders, votes, corrections, rows=rows, form=StoryForm())
        self.address = self.served.serve(urlsplit(self.address).port)
        if not restarts:
            self.page.goto(self.address)
        return self.page

    def close(self):
        self.served.blocks.close(verbose=False)

    def button(self, name):
        return self.page.get_by_role("button", name=name).locator("visible=true")

    def send(self, text):
        self.page.get_by_role("tab", name="Message").click()
        self.page.get_by_label("Your message").fill(text)
        self.button("Send").click()

    def answer(self, side="A"):
        expect(self.button("Correct it").first).to_be_enabled()
        return self.page.locator(f"#answer-{side} .answer").text_content()

    def ready(self):
        """Wait until the review takes the next decision."""
        expect(self.button("Back")).to_be_visible()
        expect(self.page.locator("#review-row")).to_contain_text("rows reviewed")
        expect(self.page.locator("#review-buttons[aria-busy=true]")).to_have_count(0)

    def press(self, key):
        self.ready()
        self.page.keyboard.press(key)

    def shows(self, text):
        expect(self.page.locator("#review-row")).to_contain_text(text)

    def says(self, text):
        expect(self.page.get_by_role("status").filter(has_text=text)).to_be_in_viewport()


@pytest.fixture
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright, ExitStack() as cleanup:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = Browser(playwright.chromium.launch(executable_path=BROWSER, args=offline).new_page())
        cleanup.callback(browser.close)
        yield browser
    assert browser.address.startswith("http://127.0.0.1:") and all(
        url.startswith(browser.address) for url in browser.asked
    )


@pytest.fixture
def script(monkeypatch):
    """Every model gives the next of these answers. One that is None never ends."""

    def scripted(stream):
        stream.text = HOSTILE if (text := answers.pop(0)) is None else text
        while text is None:
            yield time.sleep(0.01)
        stream.ended = True

    answers = []
    monkeypatch.setattr(Stream, "__iter__", scripted)
    return answers


@pytest.mark.long
def test_two_models_write_and_keep_their_names(browser, tuned):
    page = browser.serve(contender("sprout-nano", "nano"), contender(tuned, "<b>tuned</b>"))
    page.get_by_role("textbox", name="Words").fill("bird river")
    browser.button("Write").click()
    prompt = [user("Write a short story.\nWords: bird, river")]
    expected = [
        greedy_answer(AutoModelForCausalLM.from_pretrained(own), AutoTokenizer.from_pretrained(own), prompt, 40)
        for own in (nano_path(), tuned)
    ]
    assert [browser.answer(side) for side in "AB"] == expected
    assert "bird" in page.locator("#answer-A mark").all_text_contents()
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        boxes = [page.locator(f"#answer-{side}").bounding_box() for side in "AB"]
        assert (boxes[0]["y"] == boxes[1]["y"]) == (width == 1280)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.get_by_label("Model B").click()
    page.get_by_role("option", name="nano").click()
    expect(page.locator("#answer-B .author")).to_contain_text("<b>tuned</b>")
    browser.button("A is better").click()
    browser.says("Not saved: that answer was cut off")

    page.get_by_role("checkbox", name="Guide").check()
    page.get_by_role("textbox", name="Words").fill("Zanzibar")
    browser.button("Write").click()
    expect(page.locator("#answer-A .answer")).to_contain_text("Zanzibar", ignore_case=True)
    expect(page.locator("#answer-B")).to_be_hidden()  # one greedy model has one answer

    browser.button("Settings").click()
    page.get_by_label("Top-k").fill("2.5")
    browser.button("Write").click()
    browser.says("Top-k must be a whole number")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(page.url, headers={"Host": "other.example"}))


@pytest.mark.long
def test_a_conversation_with_votes_and_a_restart(browser, tiny, script):
    script += ["Hello.", "Hi, Zoe.", "Bob.", "Zoe.", "A.", "B."]
    page = browser.serve(model := contender(tiny, sampling=Sampling()))
    browser.send("My name is Zoe.")
    expect(browser.button("B is better")).to_be_enabled()
    browser.button("B is better").dblclick()
    browser.says("Saved vote 1")
    browser.send("What is my name?")
    expect(page.locator("#answer-B .answer")).to_have_text("Zoe.")
    browser.button("B is better").click()
    browser.says("Saved vote 2")
    turns = [user("My name is Zoe."), assistant("Hi, Zoe."), user("What is my name?")]
    assert page.locator(".turn").all_text_contents() == [turn["content"] for turn in turns]
    assert read_jsonl("votes.jsonl")[1] == {
        "prompt": turns,
        "chosen": [assistant("Zoe.")],
        "rejected": [assistant("Bob.")],
    }
    sprout("dpo", dataset_name="votes.jsonl", output_dir="out")
    assert losses("out")[-1]["step"] == 1

    browser.button("New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    browser.send("Again")
    expect(page.locator("#answer-B .answer")).to_have_text("B.")
    browser.serve(model)
    browser.button("A is better").click()
    browser.says("Not saved: the server was restarted")


@pytest.mark.long
def test_a_request_just_after_stop_or_during_an_answer_is_answered(browser, tiny, script):
    script += [None, "Second.", None, "Fourth."]
    page = browser.serve(contender(tiny))
    for stops, text in ((True, "Second."), (False, "Fourth.")):
        browser.send(HOSTILE)
        expect(page.locator("#answer-A .answer")).to_have_text(HOSTILE)
        expect(page.locator("#answer-A .author")).to_contain_text("writing")
        page.get_by_label("Your message").fill("Next")
        if stops:
            browser.button("Stop").click()
        browser.button("Send").click()
        expect(page.locator("#answer-A .answer")).to_have_text(text)
        page.wait_for_timeout(500)
        assert browser.answer() == text and not page.get_by_text("Stopped.").count()
        browser.button("New chat").click()
    assert page.title() == "Sprout playground"


@pytest.mark.long
def test_corrections_reach_training_and_a_review_goes_on_after_a_restart(browser, tiny, labeller):
    data = Path("data.csv")
    data.write_text(text := labeller.with_name("data.csv").read_text().replace("The cat 0,animal", "The cat 0,plant"))
    model = contender(labeller)
    page = browser.serve(model, rows=(rows := ranked(model, data)))
    assert (rows[0].prompt.instruction, rows[0].answer, rows[0].prediction) == ("The cat 0", "plant", "animal")
    for done, key in enumerate("aks"):
        expect(page.locator("#review-row")).to_contain_text(
            f"{done} of 40 rows reviewed.{rows[done].prompt.instruction}"
        )
        browser.press(key)
    browser.says("Skipped")
    browser.serve(model, rows=ranked(model, data))
    page.reload()
    expect(page.locator("#review-row")).to_contain_text(
        f"2 of 40 rows reviewed, and 1 skipped.{rows[3].prompt.instruction}"
    )

    page.get_by_role("tab", name="Chat").click()
    browser.send("The cat on the mat")
    browser.answer()
    browser.button("Correct it").click()
    page.get_by_label("The right label").locator("visible=true").click()
    page.get_by_role("option", name="plant").click()
    browser.button("Save the correction").click()
    browser.says("Saved correction 4")
    flags = {"columns": "prompt=Thing,completion=Kind", "max_steps": 1, "validation_fraction": 0, "output_dir": "out"}
    sprout("sft", "--dataset_name", data, "corrections.jsonl", model_name_or_path=tiny, **flags)
    trained = [
        (row["prompt"][0]["content"], row["completion"][0]["content"])
        for row in read_jsonl("out/training-sample.jsonl")
    ]
    assert {("The cat 0", "animal"), ("The cat on the mat", "plant")} < set(trained)
    assert len(trained) == 41 and data.read_text() == text


FILE_ROWS = [{"prompt": f"Parcel {name}", "completion": f"right {name}"} for name in ("one", "two", "three")]


def disputed_rows():
    """Return the rows of `FILE_ROWS`, each with a wrong prediction."""
    rows = []
    for row in FILE_ROWS:
        prompt = Prompt([user(row["prompt"])], answer=[assistant(row["completion"])])
        rows.append(
            ReviewRow(prompt, row["completion"], row["completion"].replace("right", "wrong"), 0.9, True, 0, True)
        )
    return rows


def decided():
    return [(row["prompt"], row["corrected_answer"]) for row in read_jsonl("corrections.jsonl")]


@pytest.mark.long
def test_keys_that_come_before_the_next_row_are_refused_aloud(browser, tiny, monkeypatch):
    may_answer, read = threading.Event(), gr.JSON.preprocess

    def read_slowly(widget, payload):
        may_answer.wait(60)
        return read(widget, payload)

    monkeypatch.setattr(gr.JSON, "preprocess", read_slowly)
    page = browser.serve(contender(tiny), rows=disputed_rows())
    browser.press("k")
    for key in "aks":
        page.keyboard.press(key)
    may_answer.set()
    browser.shows("Parcel two")
    browser.ready()
    assert decided() == [("Parcel one", "right one")]
    browser.says("did not count")
    browser.says("Saved “right one” for “Parcel one”")

    # This key comes in the very moment in which the next row does, so nobody can have read that row.
    page.evaluate("""() => new MutationObserver((changes, observer) => {
        if (!document.getElementById("review-row").textContent.includes("Parcel three")) return;
        observer.disconnect();
        document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "a", bubbles: true }));
    }).observe(document.body, { subtree: true, childList: true, characterData: true })""")
    browser.press("a")
    browser.shows("Parcel three")
    browser.says("did not count")
    browser.press("k")
    browser.shows("3 of 3")
    expect(page.get_by_text("did not count")).to_be_hidden()
    assert decided() == [("Parcel one", "right one"), ("Parcel two", "wrong two"), ("Parcel three", "right three")]


@pytest.mark.long
def test_a_double_click_accepts_one_row(browser, tiny):
    page = browser.serve(contender(tiny), rows=disputed_rows())
    browser.ready()
    browser.button("Accept").click()
    browser.shows("Parcel two")
    browser.ready()  # the server is faster than the second click of the pair
    browser.button("Accept").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    browser.press("k")
    browser.shows("Parcel three")
    assert decided() == [("Parcel one", "wrong one"), ("Parcel two", "right two")]


@pytest.mark.long
def test_a_second_tab_is_shown_the_first_decision_and_does_not_replace_it(browser, tiny):
    page = browser.serve(contender(tiny), rows=disputed_rows())
    other = Browser(page.context.browser.new_page())
    other.address = browser.address
    other.page.goto(other.address)
    other.ready()
    browser.press("k")
    browser.shows("Parcel two")
    other.press("a")
    other.shows("1 of 3")
    assert decided() == [("Parcel one", "right one")]
    other.says("Not saved: this row was decided in another tab")
    other.shows("You decided on: right one")

    other.page.get_by_label("The right answer").locator("visible=true").fill(HOSTILE)
    other.ready()
    other.button("Accept").click()
    other.shows("Parcel two")
    assert decided() == [("Parcel one", HOSTILE)]
    browser.press("b")
    browser.shows(f"You decided on: {HOSTILE}")


@pytest.mark.long
def test_a_withdrawn_answer_is_not_trained_on(browser, tiny):
    # Version 0.2.0 added a row for each change of mind.
    earlier = [("Parcel one", "first thought"), ("Elsewhere", "stays"), ("Parcel one", "second thought")]
    write_jsonl("corrections.jsonl", [{"prompt": prompt, "corrected_answer": answer} for prompt, answer in earlier])
    browser.serve(contender(tiny), rows=disputed_rows())
    browser.press("a")
    browser.shows("Parcel three")
    browser.press("b")
    browser.shows("Parcel two")
    browser.press("s")
    browser.shows("Parcel three")
    assert ("Parcel two", "wrong two") not in decided()
    browser.says("Skipped “Parcel two”, and withdrew “wrong two”")

    browser.press("b")
    browser.shows("You skipped this row")
    browser.press("b")
    browser.shows("You decided on: second thought")
    browser.ready()
    browser.button("Withdraw and skip").click()
    browser.says("withdrew “second thought”")
    flags = {"model_name_or_path": tiny, "max_steps": 1, "validation_fraction": 0, "output_dir": "out"}
    sprout("sft", "--dataset_name", write_jsonl("data.jsonl", FILE_ROWS), "corrections.jsonl", **flags)
    trained = {row["completion"][0]["content"] for row in read_jsonl("out/training-sample.jsonl")}
    assert trained == {"right one", "right two", "right three", "stays"}


@pytest.mark.long
def test_a_kept_answer_with_reasoning_is_shown_as_kept_and_stays_whole(browser, tiny):
    reasoned = Prompt([user("Parcel one")], answer=[assistant("right") | {"reasoning_content": "It is."}])
    browser.serve(contender(tiny), rows=[ReviewRow(reasoned, "right", "wrong", 0.9, True, 0, True)])
    for key, answer in (("a", "wrong"), ("k", "right")):
        browser.press(key)
        browser.shows("--dataset_name")
        browser.press("b")
        browser.shows(f"You decided on: {answer}")
    assert decided() == [("Parcel one", None)]


@pytest.mark.long
def test_a_review_goes_on_after_a_press_that_reached_no_server(browser, tiny):
    page = browser.serve(model := contender(tiny), rows=disputed_rows())
    browser.ready()
    browser.close()
    browser.press("a")
    expect(page.get_by_text("Connection to the server was lost").first).to_be_visible()
    with page.expect_event("load", timeout=60_000):  # Gradio loads the page again once a server answers
        browser.serve(model, rows=disputed_rows())
    browser.press("k")
    browser.shows("Parcel two")
    assert decided() == [("Parcel one", "right one")]


@pytest.mark.long
def test_skipped_rows_are_counted_and_offered_again(browser, tiny):
    page = browser.serve(contender(tiny), rows=disputed_rows())
    for name in ("one", "two", "three"):
        browser.shows(f"Parcel {name}")
        browser.press("s")
    browser.shows("0 of 3 rows reviewed, and 3 skipped.No answer is saved yet")
    browser.press("s")
    browser.shows("Parcel one")
    browser.press("k")
    browser.shows("1 of 3 rows reviewed, and 2 skipped.Parcel two")
    page.reload()
    browser.shows("1 of 3 rows reviewed, and 2 skipped.Parcel two")


def edit_by_keyboard(browser, *typed):
    browser.press("e")
    for text in typed:
        browser.page.keyboard.type(text, delay=20)
        browser.page.keyboard.press("Enter")
    browser.page.keyboard.press("Escape")
    browser.press("a")


@pytest.mark.long
def test_a_label_is_added_and_chosen_by_keyboard(browser, labeller):
    rows = [ReviewRow(Prompt([user(f"Thing {n}")]), None, "plant", 0.9, True, 0, False) for n in range(4)]
    browser.serve(contender(labeller), rows=rows)
    for number, typed in enumerate(["+spa", "spa", "+Animal", "animal"]):
        browser.shows(f"Thing {number}")
        edit_by_keyboard(browser, typed)
    browser.shows("4 of 4")
    assert [answer for _, answer in decided()] == ["spa", "spa", "animal", "animal"]


@pytest.mark.long
def test_tags_are_edited_by_keyboard(browser, january):
    rows = [ReviewRow(Prompt([user(f"Ticket {n}")]), None, "refund", 0.9, True, 0, False) for n in range(3)]
    page = browser.serve(contender(january), rows=rows)
    for number, typed in enumerate([("login", "+spa"), ("spa",)]):
        browser.shows(f"Ticket {number}")
        edit_by_keyboard(browser, *typed)
    browser.shows("Ticket 2")
    browser.press("e")
    page.keyboard.press("Backspace")
    page.keyboard.press("Escape")
    browser.press("a")
    browser.shows("3 of 3")
    expected = [{"refund", "login", "spa"}, {"refund", "spa"}, {"(none)"}]
    assert [set(answer.split(";")) for _, answer in decided()] == expected


@pytest.mark.long
def test_on_a_phone_the_next_row_and_the_editor_are_in_view(browser, tiny, script):
    script += ["Word. " * 300]
    browser.page.set_viewport_size({"width": 390, "height": 600})
    rows = [replace(row, prediction="Long. " * 150) for row in disputed_rows()]
    page = browser.serve(contender(tiny), rows=rows)
    browser.ready()
    browser.button("Keep").click()
    expect(page.locator("#review-row .turn.user", has_text="Parcel two")).to_be_in_viewport(ratio=1)
    page.get_by_role("tab", name="Chat").click()
    browser.send("Hello")
    browser.answer()
    browser.button("Correct it").click()
    expect(browser.button("Save the correction")).to_be_in_viewport(ratio=1)


@pytest.mark.long
def test_a_vote_and_a_correction_stay_on_screen(browser, tiny, script):
    script += ["One.", "Two."]
    page = browser.serve(contender(tiny, sampling=Sampling()))
    browser.send("Count")
    expect(browser.button("B is better")).to_be_enabled()
    browser.button("B is better").click()
    expect(page.locator(".winner")).to_have_text("Two.")
    editor = page.get_by_label("The right answer").locator("visible=true")
    for shown, corrected in (("One.", "Three."), ("Three.", "Three.")):
        browser.button("Correct it").first.click()
        expect(editor).to_have_value(shown)
        editor.fill(corrected)
        browser.button("Save the correction").click()
        expect(editor).to_have_count(0)
        assert browser.answer() == "Three."
    assert [answer for _, answer in decided()] == ["Three.", "Three."]


@pytest.mark.long
def test_a_conversation_outlasts_a_double_click_a_story_and_a_message_that_is_too_long(browser, tiny, script):
    script += ["Hello.", "A story.", "Bye."]
    page = browser.serve(contender(tiny))
    page.get_by_role("tab", name="Message").click()
    page.get_by_label("Your message").fill("Hi")
    browser.button("Send").dblclick()
    assert browser.answer() == "Hello."
    page.get_by_role("tab", name="Story").click()
    browser.button("Write").click()
    expect(page.locator("#answer-A .answer")).to_have_text("A story.")
    browser.send(essay := "word " * 10_000)
    browser.says("shorten it")
    expect(page.get_by_label("Your message")).to_have_value(essay)
    browser.send("Go")
    expect(page.locator("#answer-A .answer")).to_have_text("Bye.")
    assert page.locator(".turn").all_text_contents() == ["Hi", "Hello.", "Go"]


@posix_only
def test_a_decision_keeps_the_rest_of_the_file_even_if_it_fails(monkeypatch):
    Path("corrections.jsonl").symlink_to(real := Path("real.jsonl"))
    corrections = Corrections(Path("corrections.jsonl"))
    corrections.add({"prompt": [user("One")]}, {}, "first", "model")
    (shown,) = corrections.decisions().values()
    by_hand = '{"prompt":"Two",  "corrected_answer":1.50}'
    real.write_text(before := real.read_text() + by_hand)
    real.chmod(0o600)
    with monkeypatch.context() as full_disk, pytest.raises(SproutError, match="No space left"):
        full_disk.setattr("os.fsync", Mock(side_effect=OSError("No space left on device")))
        corrections.decide({"prompt": "One", "corrected_answer": None}, shown)
    assert real.read_text() == before
    corrections.decide({"prompt": "One", "corrected_answer": None}, shown)
    assert real.read_text().splitlines() == [by_hand, '{"prompt": "One", "corrected_answer": null}']
    assert real.stat().st_mode & 0o777 == 0o600 and len(list(Path().iterdir())) == 2


def test_rows_without_answers_come_least_certain_first(labeller):
    Path("new.csv").write_text("Thing\nThe cat 0\nQuite another matter\nThe rose 1\n")
    rows = ranked(contender(labeller), "new.csv")
    sprout("predict", labeller, "new.csv", out="out.jsonl")
    expected = sorted(read_jsonl("out.jsonl"), key=lambda row: row["probability"])
    assert [(row.prompt.instruction, row.answer) for row in rows] == [(row["Thing"], None) for row in expected]


def test_json_is_corrected_field_by_field():
    text_or_null = {"anyOf": [{"type": "null"}, {"type": "string"}]}
    fields = {"people": text_or_null, "date": text_or_null, "n": {"type": "integer"}, "note": {"type": "string"}}
    task = Task("json", schema={"properties": fields, "required": ["people", "date", "n"]}, spacing="compact")
    with gr.Blocks(analytics_enabled=False):
        editor = Editor([task])
    shown = '{"people":null,"date":"May","n":1}'
    updates = editor.show(task, shown)
    assert [(updates[box]["label"], updates[box]["value"]) for box in editor.fields[:3]] == [
        ("people", ""),
        ("date", "May"),
        ("n", "1"),
    ]
    assert (
        editor.read(task, shown, dict(zip(editor.fields, ["5", "", "2", ""], strict=True)))
        == '{"people":"5","date":null,"n":2}'
    )
    with pytest.raises(SproutError, match="n must be JSON"):
        editor.read(task, shown, dict(zip(editor.fields, ["", "", "two", ""], strict=True)))


def test_a_field_of_tags_is_corrected_in_a_list():
    tags = TagSet(["refund", "billing"], "topics", "; ")
    task = Task("json", schema={"properties": {"topics": tags.schema(), "id": {"type": "string"}}}, tags=[tags])
    with gr.Blocks(analytics_enabled=False):
        editor = Editor([task])
    shown = '{"topics": "billing", "id": "7"}'
    updates = editor.show(task, shown)
    assert [updates[widget]["value"] for widget in editor.widgets if updates[widget]["visible"]] == [["billing"], "7"]
    boxes = dict(zip(editor.fields, [None, "7"], strict=True))
    corrected = editor.read(task, shown, boxes | {editor.tags[0]: ["+spa", "billing", "Refund"]})
    assert corrected == '{"topics": "refund; billing; spa", "id": "7"}'
    with pytest.raises(SproutError, match="'bil' is no tag"):
        editor.read(task, shown, boxes | {editor.tags[0]: ["bil"]})


def test_a_full_context_is_told(tiny, script):
    script += ["Yes."] * 9
    conversation, models = Conversation(), [contender(tiny)] * 2
    statuses = []
    for _ in range(9):
        list(contest := conversation.ask(models, "Be brief.", "The cat. " * 20, None, None, False))
        statuses.append(conversation.status)
    assert not statuses[0] and re.search("context is full", statuses[-1]) and contest.prompt[0]["role"] == "system"


def test_the_page_takes_no_uploads_and_nothing_from_other_sites(tiny, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(Path("uploads").resolve()))
    served = Page([contender(tiny)], Votes(Path("votes.jsonl")), Corrections(Path("corrections.jsonl")))
    with httpx.Client(base_url=(address := served.serve(None)), trust_env=False) as http:
        own, other = ({"Origin": origin} for origin in (address.rstrip("/"), "http://other.example"))
        uploads = [http.post("/gradio_api/upload", files={"files": b"x"}, headers=sent) for sent in ({}, own, other)]
        pages = [http.get("/config", headers=sent) for sent in (own, other, {"Sec-Fetch-Site": "cross-site"})]
    served.blocks.close(verbose=False)
    assert [reply.status_code for reply in uploads + pages] == [403, 403, 403, 200, 403, 403]
    assert not [path for path in Path("uploads").rglob("*") if path.is_file()]


def test_a_new_label_must_be_meant():
    with gr.Blocks(analytics_enabled=False):
        editor = Editor([task := Task("labels", ["repairs", "billing"])])
    assert editor.read(task, "billing", {editor.label: "+spa"}) == "spa"
    with pytest.raises(SproutError, match="'rep' is no label"):
        editor.read(task, "billing", {editor.label: "rep"})


def test_a_label_is_typed_where_the_run_stored_no_list():
    with gr.Blocks(analytics_enabled=False):
        editor = Editor([task := Task("labels", [])])
    updates = editor.show(task, "billing")
    assert [widget for widget in editor.widgets if updates[widget]["visible"]] == [editor.text]
    assert updates[editor.text]["value"] == "billing"
    assert editor.read(task, "billing", {editor.label: None, editor.text: "spa "}) == "spa"
