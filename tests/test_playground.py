"""The real server, in a real browser: Chromium or Chrome on the PATH."""

import shutil
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import httpx
import pytest
from helpers import assistant, greedy_answer, losses, read_jsonl, sprout, user
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf import SproutError, nano_path
from sprout_hf.engine.sampler import Sampling
from sprout_hf.inference.prompts import Stream
from sprout_hf.loading.models import DeviceOptions

pytest.importorskip("gradio")
from sprout_hf.inference.models import LocalModel
from sprout_hf.loading.tasks import load_task
from sprout_hf.playground import Votes

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "<img src=x onerror=\"document.title='ran'\"> **bold** ${7*7} {{#if value}}x{{/if}} `a` \\n $x$"


def test_votes_are_added_only_to_a_file_of_pairs():
    Path("data.jsonl").write_text('{"text": "mine"}\n')
    with pytest.raises(SproutError, match="is no file of votes"):
        Votes(Path("data.jsonl"))
    Votes(path := Path("new/votes.jsonl")).add([user("Hi")], "a", "b")
    path.write_text(path.read_text().strip())
    assert Votes(path).add([user("Hi")], "c", "d") == len(read_jsonl(path)) == 2
    with pytest.raises(SproutError, match="different"):
        Votes(path).add([user("Hi")], "a", "a ")


@pytest.fixture
def page(tuned):
    pytest.importorskip("gradio")
    if not BROWSER:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    from sprout_hf.playground import Page

    contenders = {
        "nano": LocalModel.load("sprout-nano", DeviceOptions(), load_task("sprout-nano")),
        "<b>tuned</b>": LocalModel.load(str(tuned), DeviceOptions(), load_task(str(tuned))),
    }
    served = Page(contenders, Sampling(temperature=0, max_new_tokens=40), Votes(Path("votes.jsonl")))
    address, asked = served.serve(None), []

    def only_our_server(route):
        asked.append(route.request.url)
        route.continue_() if route.request.url.startswith(address) else route.abort()

    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=offline).new_page()
        page.route("**/*", only_our_server)
        page.goto(address)
        yield page
    served.blocks.close(verbose=False)
    assert address.startswith("http://127.0.0.1:") and all(url.startswith(address) for url in asked)


@pytest.mark.long
def test_write_vote_stop_and_text_that_stays_text(page, tuned, monkeypatch):
    from playwright.sync_api import expect

    def button(name):
        return page.get_by_role("button", name=name).locator("visible=true")

    def answers():
        expect(button("A is better")).to_be_enabled(timeout=60_000)
        return [page.locator(f"#answer-{side} .answer").text_content().partition(" [cut off")[0] for side in "AB"]

    page.get_by_role("textbox", name="Words").fill("bird, river")
    button("Write").click()
    prompt = [user("Write a short story.\nWords: bird, river")]
    expected = [
        greedy_answer(AutoModelForCausalLM.from_pretrained(own), AutoTokenizer.from_pretrained(own), prompt, 40)
        for own in (nano_path(), tuned)
    ]
    assert answers() == expected and "bird" in page.locator("#answer-A mark").all_text_contents()
    for name, width in (("wide", 1200), ("phone", 375)):
        page.set_viewport_size({"width": width, "height": 800})
        boxes = [page.locator(f"#answer-{side}").bounding_box() for side in "AB"]
        assert (boxes[0]["y"] == boxes[1]["y"]) == (name == "wide")
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    button("B is better").dblclick()
    expect(page.locator("#status")).to_contain_text("Saved vote 1")
    sides = {"chosen": [assistant(expected[1])], "rejected": [assistant(expected[0])]}
    assert read_jsonl("votes.jsonl") == [{"prompt": prompt, **sides}]
    sprout("dpo", dataset_name="votes.jsonl", output_dir="out")
    assert losses("out")[-1]["step"] == 1

    closed = threading.Event()

    def endless(stream):
        try:
            while True:
                stream.text = HOSTILE
                yield time.sleep(0.01)
        finally:
            closed.set()

    monkeypatch.setattr(Stream, "__iter__", endless)
    page.get_by_role("tab", name="Message").click()
    page.get_by_label("Your message").fill(HOSTILE)
    button("Send").click()
    expect(page.locator("#answer-A .answer")).to_have_text(HOSTILE)
    button("Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped.")
    assert closed.wait(30) and page.title() == "Sprout playground" and button("A is better").is_disabled()

    with pytest.raises(urllib.error.HTTPError, match="400"):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(page.url, headers={"Host": "other.example"}))


def test_the_switch_guides_both_answers(page):
    from playwright.sync_api import expect

    page.get_by_role("textbox", name="Words").fill("Zanzibar")
    page.get_by_role("checkbox", name="Guide").check()
    page.get_by_role("button", name="Write").click()
    for side in "AB":
        expect(page.locator(f"#answer-{side} .answer")).to_contain_text("Zanzibar", ignore_case=True, timeout=60_000)
    expect(page.get_by_role("button", name="A is better")).to_be_enabled(timeout=60_000)


def test_the_page_takes_no_uploads_and_nothing_from_other_sites(tiny, monkeypatch):
    pytest.importorskip("gradio")
    from sprout_hf.playground import Page

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(Path("uploads").resolve()))
    served = Page(
        {"tiny": LocalModel.load(str(tiny), DeviceOptions(), load_task(str(tiny)))},
        Sampling(),
        Votes(Path("votes.jsonl")),
    )
    with httpx.Client(base_url=(address := served.serve(None)), trust_env=False) as http:
        own, other = ({"Origin": origin} for origin in (address.rstrip("/"), "http://other.example"))
        uploads = [http.post("/gradio_api/upload", files={"files": b"x"}, headers=sent) for sent in ({}, own, other)]
        pages = [http.get("/config", headers=sent) for sent in (own, other, {"Sec-Fetch-Site": "cross-site"})]
    served.blocks.close(verbose=False)
    assert [reply.status_code for reply in uploads + pages] == [403, 403, 403, 200, 403, 403]
    assert not [path for path in Path("uploads").rglob("*") if path.is_file()]
