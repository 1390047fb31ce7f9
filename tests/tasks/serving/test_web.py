"""The exported web page. With Chromium and wllama, the page runs."""

import io
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from browsers import WLLAMA, ask, needs_chromium, needs_wllama, open_site, static_server
from helpers import sprout
from tickets import tickets

import sprout_hf
from sprout_hf.tasks.definition.files import load_task, save_task
from sprout_hf.tasks.serving import wllama

pytest.importorskip("gguf")
HOSTILE = "<img src=x onerror=\"document.title='hacked'\"></script>$&"


def site_of(model, **flags):
    sprout("export", model, "site", format="web", wllama=WLLAMA, **{"outtype": "f32"} | flags)
    return "site"


def with_task(model, **changes):
    save_task(replace(load_task(model), **changes), shutil.copytree(model, Path("run")))
    Path("run/training-sample.jsonl").unlink()
    return "run"


def pack(contents):
    with tarfile.open("wllama.tgz", "w:gz") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@needs_wllama
def test_the_download_is_copied_in_and_no_row_is(labeller, monkeypatch, capsys):
    pack({name: Path(WLLAMA, name).read_bytes() for name in wllama.SHA256})
    with static_server(Path.cwd()) as address:
        monkeypatch.setattr(wllama, "URL", f"{address}/wllama.tgz")
        sprout("export", labeller, "site", format="web")
    assert "python -m http.server 8000 --bind 127.0.0.1 --directory site" in capsys.readouterr().out
    assert Path("site/wllama/wllama.wasm").read_bytes() == Path(WLLAMA, "esm/wasm/wllama.wasm").read_bytes()
    everything = b"".join(path.read_bytes() for path in Path("site").rglob("*") if path.is_file())
    things = [line.split(",")[1] for line in labeller.with_name("data.csv").read_text().splitlines()[1:]]
    assert not any(text.encode() in everything for text in [*things, str(labeller.parent)])


def test_another_wllama_is_refused_and_nothing_is_written(labeller, refused, monkeypatch):
    pack(dict.fromkeys(wllama.SHA256, b"other"))
    with static_server(Path.cwd()) as address:
        for file, cause in {"wllama.tgz": "is not that of wllama", "absent.tgz": "cannot download"}.items():
            monkeypatch.setattr(wllama, "URL", f"{address}/{file}")
            assert cause in refused("export", labeller, "site", format="web")
    assert "does not hold wllama" in refused("export", labeller, "site", format="web", wllama="absent")
    assert not Path("site").exists()


@pytest.mark.long
@needs_wllama
@needs_chromium
class TestInChromium:
    def test_tags_are_those_of_predict_and_the_page_fits_a_phone(self, january):
        bodies = [row["body"] for row in tickets(20)]
        with open_site(site_of(january), width=360) as page:
            found = [ask(page, body).locator(".label").all_text_contents() for body in bodies]
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            assert not ask(page, " ").text_content() and "Write something" in page.locator("#status").text_content()
            ask(page, "cat " * 600)
            assert "too long" in page.locator("#status").text_content()
            assert ask(page, bodies[0]).locator(".label").all_text_contents() == found[0]
        assert found == [answer.value for answer in sprout_hf.load(january)(bodies)] and len(set(map(str, found))) > 3

    def test_a_story_streams(self):
        with open_site(site_of("sprout-nano", outtype="auto")) as page:
            assert page.locator("label").all_text_contents() == ["Words", "Summary"]
            story = ask(page, "cat, river", "")
            assert len(story.text_content().split()) > 20 and story.evaluate("node => node.childNodes.length") > 20

    def test_several_boxes_make_the_trained_prompt_and_all_text_stays_text(self, labeller):
        run = with_task(labeller, labels=[HOSTILE], columns={"prompt": "<b>a</b>+body", "context": "notes"})
        site_of(run)
        script = Path("site/page.js").read_text()
        Path("site/page.js").write_text(script + "\nwindow.messagesFor = messagesFor;")
        with open_site("site") as page:
            assert page.locator("label").all_text_contents() == ["<b>a</b>", "body", "notes"]
            assert ask(page, HOSTILE, "Two", "").text_content() == HOSTILE
            assert page.locator("img, b").count() == 0 and page.title() == "run"
            for values, prompt in [
                ([HOSTILE, "One\n\nTwo", "Three"], f"<b>a</b>: {HOSTILE}\nbody: One\n\nTwo\n\nThree"),
                (["", "Two", ""], "body: Two"),
            ]:
                assert page.evaluate("values => messagesFor(values)", values) == [{"role": "user", "content": prompt}]

    def test_json_is_shown_as_fields(self, labeller):
        fields = {"order": {"const": 12345678901234567}, "note": {"const": HOSTILE}, "date": {"type": "null"}}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        site_of(with_task(labeller, kind="json", labels=[], schema=schema))
        assert (
            json.loads(Path("site/model.request.json").read_text())["response_format"]["json_schema"]["schema"]
            == schema
        )
        with open_site("site") as page:
            cells = ask(page, "The cat 1").locator("th, td").all_text_contents()
        assert cells == ["order", "12345678901234567", "note", HOSTILE, "date", "none"]

    def test_a_browser_or_a_folder_that_cannot_run_it_is_named(self, labeller):
        with open_site(site_of(labeller), script="delete WebAssembly.Suspending") as page:
            assert "This browser cannot run it" in page.locator("#status").text_content()
            assert page.locator("button").is_disabled()
        Path("site/model.gguf").unlink()
        with open_site("site") as page:
            assert "model.gguf is missing" in page.locator("#status").text_content()
