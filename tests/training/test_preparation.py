import hashlib
import json
import re
from pathlib import Path

import pytest
from datasets import load_dataset
from helpers import STORIES, read_jsonl, sprout, uneven_pairs, uneven_rows, write_jsonl

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.data import holdout
from sprout_hf.stories.formats import parse_instruct_record
from sprout_hf.tokenization import datasets as staging


def stats(folder="out"):
    return json.loads(Path(folder, "stats.json").read_text())


def answers(rows):
    return [row["completion"][0]["content"] for row in rows]


def test_the_originals_counts(outside):
    layout = outside / "fixtures/instruct-layout"
    sprout("convert", outside / "fixtures/tokenizer/tokenizer.model", "tok")
    train, valid = (layout / f"TinyStories-Instruct-{split}.txt" for split in ("train", "valid"))
    sprout("prepare", train, validation=valid, model="tok", out="out")
    expected = json.loads((layout / "expected.json").read_text())
    assert {split: stats()[split] for split in expected} == expected
    assert {split: len(rows) for split, rows in load_dataset("out").items()} == {"train": 158, "validation": 38}
    assert len(read_jsonl("out/dropped.jsonl")) == 170 + 42 - 158 - 38


def test_instruct_records():
    assert parse_instruct_record("Words: a\nStory: One.\n\nTwo  words.\nSummary: s") == {
        "words": "a",
        "story": "One.\n\nTwo  words.",
        "summary": "s",
    }
    broken = ["Words: a\nWords: b\nStory: x", "Words: a\nStory: x\nStory: y", "hi\nWords: a\nStory: x", "Words: a"]
    for text in [*broken, "Words: a\nhi\nStory: x", "Story: x", "Words: a\nStory:\n"]:
        assert parse_instruct_record(text).reason == "malformed"


def test_derived_instructions_are_true_of_their_stories():
    options = {"draws": 3, "drills": 2, "swap_rate": 0.5, "extra_fields_rate": 0.5, "validation_fraction": 0.2}
    sprout("prepare", SAMPLE_STORIES, out="out", **options)
    data = load_dataset("out")
    assert (len(data["train"]), len(data["validation"])) == (24 * 5, 6)
    for row in [*data["train"], *data["validation"]]:
        story = row["completion"][0]["content"]
        assert set(row["words"].split(", ")) <= set(re.findall(r"\w+", story)) and row["sentence"] in story
        if row["prompt"][0]["content"].startswith("Write a short story.\n"):
            assert len(set(row["words"].split(", "))) == 3 and ("Dialogue" in row["features"]) == ('"' in story)
    assert set(answers(data["validation"])) <= set(STORIES) - set(answers(data["train"]))
    assert {answer for answer in answers(data["train"]) if answer.count("\n") == 3} - set(STORIES)  # swapped
    assert any(data["train"]["summary"]) and any(data["train"]["sentence"]) and not all(data["train"]["sentence"])


def test_the_seed_decides_the_rows_and_the_number_of_processes_does_not(monkeypatch, tiny):
    sprout("prepare", SAMPLE_STORIES, out="one", model=tiny)
    sprout("prepare", SAMPLE_STORIES, out="other", model=tiny, seed=1)
    monkeypatch.setattr(staging, "_PARALLEL_BYTES", 0)
    sprout("prepare", SAMPLE_STORIES, out="many", model=tiny)
    one, other, many = (load_dataset(name)["train"].to_list() for name in ("one", "other", "many"))
    assert one == many != other and stats("one") == stats("many")


def test_a_large_corpus_is_split_by_the_originals_rule(monkeypatch):
    monkeypatch.setattr(holdout, "HEAD_ROWS", 100)
    texts = [f"story {i}" for i in range(3000)]
    sprout("prepare", write_jsonl("a.jsonl", [{"text": text} for text in texts]), out="out", validation_fraction=0.01)
    digests = [hashlib.blake2b(text.encode(), digest_size=8, salt=b"sprout-v1-split").hexdigest() for text in texts]
    expected = [text for text, digest in zip(texts, digests, strict=True) if int(digest, 16) % 10_000 < 100]
    assert load_dataset("out")["validation"]["text"] == expected


def test_no_story_is_in_two_places():
    Path("a.txt").write_text("<|endoftext|>".join([*STORIES[:4], STORIES[3].replace(" ", "  ")]))
    Path("valid.txt").write_text(STORIES[0].replace("\n", " "))
    write_jsonl("val.jsonl", [{"text": STORIES[1]}])
    sprout("prepare", "a.txt", validation="valid.txt", exclude="val.jsonl", out="out")
    assert answers(load_dataset("out")["train"]) == STORIES[2:4]
    assert stats()["train"]["duplicate"] == 3


def test_stories_are_excluded_from_prepared_rows_too():
    sprout("prepare", SAMPLE_STORIES, out="first", validation_fraction=0, draws=2)
    sprout("prepare", "first", exclude=write_jsonl("val.jsonl", [{"text": STORIES[1]}]), out="out")
    assert set(answers(load_dataset("out")["train"])) == set(STORIES) - {STORIES[1]}


def test_pairs_that_share_a_prompt_stay_together():
    pairs = [pair | {"prompt": f"prompt {i % 10}"} for i, pair in enumerate(uneven_pairs(40))]
    sprout("prepare", write_jsonl("a.jsonl", pairs), out="out", validation_fraction=0.3)
    train, validation = ({row["prompt"][0]["content"] for row in rows} for rows in load_dataset("out").values())
    assert (len(train), len(validation)) == (7, 3) and not train & validation


def test_a_folder_keeps_its_splits_and_an_empty_split_is_not_written():
    Path("in").mkdir()
    rows = uneven_rows(6)
    for name, part in {"a.jsonl": rows[:2], "b.jsonl": rows[2:5], "dev.jsonl": rows[5:], "README.md": []}.items():
        write_jsonl(f"in/{name}", part)
    sprout("prepare", "in", out="out")
    assert {split: len(rows) for split, rows in load_dataset("out").items()} == {"train": 5, "validation": 1}
    sprout("prepare", "in/a.jsonl", out="small")
    assert list(load_dataset("small")) == ["train"]


def test_only_a_model_drops_long_rows_and_at_context_plus_one(tiny, tokenizer):
    fixed = len(tokenizer.encode("<|user|>\nq<|end|>\n<|assistant|>\n<|end|>"))
    write_jsonl("a.jsonl", [{"prompt": "q", "completion": "\x01" * (length - fixed)} for length in (257, 258)])
    sprout("prepare", "a.jsonl", out="all")
    sprout("prepare", "a.jsonl", out="out", model=tiny)
    assert stats("all")["train"]["kept"] == 2
    assert (stats()["train"]["over_context"], stats()["train"]["assistant_tokens"]) == (1, 257 - fixed + 1)


def test_a_second_build_shows_the_change_and_replaces_only_on_request(refused):
    for text in ("first", "other"):
        sprout("prepare", write_jsonl("a.jsonl", [{"text": text}]), out="out", overwrite=True)
        assert load_dataset("out")["train"]["text"] == [text]
    assert "--overwrite" in refused("prepare", "a.jsonl", out="out")
    write_jsonl("a.jsonl", [{"text": "new"}, {"text": ""}])
    assert "a.jsonl, line 2: the text is empty" in refused("prepare", "a.jsonl", out="out", overwrite=True, strict=True)
    assert load_dataset("out")["train"]["text"] == ["other"]
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "out"]


def test_overwrite_never_replaces_a_folder_that_is_not_ours(refused):
    Path("mine").mkdir()
    Path("mine/thesis.tex").touch()
    assert "not empty" in refused("prepare", SAMPLE_STORIES, out="mine", overwrite=True)


@pytest.mark.parametrize(("rows", "cause"), [([], "is empty"), ([{"text": " "}], "no usable train row")])
def test_a_file_with_no_usable_row(refused, rows, cause):
    assert cause in refused("prepare", write_jsonl("a.jsonl", rows), out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(("rows", "held_out"), [(19, 0), (20, 4), (150, 30), (3000, 100), (15_000, 150)])
def test_the_default_validation_split_is_large_enough_to_say_something(rows, held_out):
    sprout("prepare", write_jsonl("a.jsonl", [{"text": f"row {i}"} for i in range(rows)]), out="out")
    assert stats().get("validation", {"kept": 0})["kept"] == held_out == rows - stats()["train"]["kept"]


@pytest.mark.parametrize("fraction", [{}, {"validation_fraction": 0.1}])
def test_one_book_is_validated_on_its_end(tiny, fraction):
    Path("book.md").write_text(book := "\n\n".join(STORIES))
    sprout("prepare", "book.md", out="out", **fraction)
    (start,), (end,) = (load_dataset("out")[split]["text"] for split in ("train", "validation"))
    assert start + end == book and start.endswith("\n\n") and 0.05 < len(end) / len(book) <= 0.1
    Path("book.md").rename("book.txt")
    sprout(
        "pretrain",
        dataset_name="book.txt",
        tokenizer_name=tiny,
        hidden_size=16,
        max_steps=1,
        output_dir="m",
        **fraction,
    )
    assert "eval_loss" in read_jsonl("m/metrics.jsonl")[-1]


def test_only_training_instructions_ask_for_more_words():
    sprout("prepare", SAMPLE_STORIES, out="out", draws=4, max_words=6, validation_fraction=0.2)
    counts = {split: {len(own.split(", ")) for own in rows["words"]} for split, rows in load_dataset("out").items()}
    assert counts == {"train": {3, 4, 5, 6}, "validation": {3}}


def test_a_prepared_validation_folder_of_predictions_stays_marked_as_model_labelled():
    write_jsonl("taught.jsonl", [{"prompt": f"Case {n}", "prediction": "xy"[n % 2]} for n in range(40)])
    sprout("prepare", "taught.jsonl", out="taught")
    sprout("prepare", write_jsonl("rows.jsonl", uneven_rows()), validation="taught", out="out")
    assert json.loads(Path("out/stats.json").read_text())["model_labelled"]
