import os
import shutil
from pathlib import Path

import datasets
import pytest
from helpers import assistant, sprout, user, write_jsonl

from sprout_hf import DataOptions, SproutError, SproutInstructBuilder
from sprout_hf.assets import SAMPLE_STORIES

STORIES = [story.strip() for story in Path(SAMPLE_STORIES).read_text("utf-8").split("<|endoftext|>") if story.strip()]


def built(config_name="local", **settings):
    builder = SproutInstructBuilder(config_name=config_name, cache_dir="cache", **settings)
    builder.download_and_prepare()
    return {split: rows.to_list() for split, rows in builder.as_dataset().items()}


def prepared(*data, **flags):
    sprout("prepare", *data, out="prepared", **flags)
    return {split: rows.to_list() for split, rows in datasets.load_dataset("prepared", cache_dir="other").items()}


def write_instruct(name, stories):
    Path(name).write_text("".join(f"Words: sun, day\nStory:\n{story}\n<|endoftext|>\n" for story in stories), "utf-8")
    return name


def test_it_is_a_generator_based_builder():
    assert issubclass(SproutInstructBuilder, datasets.GeneratorBasedBuilder)
    assert list(SproutInstructBuilder.builder_configs) == ["TinyStoriesInstruct", "TinyStories", "local"]


@pytest.mark.parametrize("options", [{}, {"draws": 2, "drills": 1, "swap_rate": 0.5, "validation_fraction": 0.3}])
def test_derived_instructions_are_those_of_prepare(options):
    splits = built(data_files=str(SAMPLE_STORIES), options=DataOptions(**options), seed=3)
    assert splits == prepared(SAMPLE_STORIES, seed=3, **options)
    assert splits["validation"] and splits["train"][0]["words"] in splits["train"][0]["prompt"][0]["content"]


def test_given_instructions_are_those_of_prepare_without_the_rows_that_a_model_cannot_take(caplog):
    Path("in").mkdir()
    too_long = " ".join(STORIES[:9])
    train = write_instruct("in/train.txt", [*STORIES[:6], STORIES[0], too_long, "It says <|user|>."])
    validation = write_instruct("in/valid.txt", STORIES[5:8])
    splits = built(data_files={"train": train, "validation": validation}, model="sprout-nano")
    assert [row["completion"][0]["content"] for row in splits["train"]] == STORIES[:5]
    assert caplog.text.count("1 over_context") == 1
    assert splits == built(data_dir="in", model="sprout-nano") == prepared("in", model="sprout-nano")


@pytest.mark.parametrize("config", ["TinyStoriesInstruct", "TinyStories"])
def test_the_hubs_datasets_are_read_from_their_pinned_files(config, monkeypatch):
    files = {
        "TinyStories-Instruct-train.txt": write_instruct("train.txt", STORIES[:5]),
        "TinyStories-Instruct-valid.txt": write_instruct("valid.txt", STORIES[5:8]),
        "TinyStoriesV2-GPT4-train.txt": SAMPLE_STORIES,
    }
    monkeypatch.setattr("sprout_hf.data.locations.hf_hub_download", lambda repo, file, **_: files[file])
    splits = built(config)
    assert splits.keys() == {"train", "validation"} and splits == prepared(f"roneneldan/{config}")


@pytest.mark.parametrize("changed", ["stories.txt", "excluded.txt"])
def test_a_file_that_changed_under_the_same_size_and_time_is_read_again(changed):
    shutil.copy(SAMPLE_STORIES, "stories.txt")
    Path("excluded.txt").write_text(f"{STORIES[0]}\n<|endoftext|>\n", "utf-8")
    settings = {"data_files": "stories.txt", "options": DataOptions(exclude="excluded.txt")}
    before, early = built(**settings), SproutInstructBuilder(config_name="local", cache_dir="cache", **settings)
    times = Path(changed).stat()
    Path(changed).write_bytes(Path(changed).read_bytes().replace(b"Beep", b"Boop"))
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert before != built(**settings) == prepared("stories.txt", exclude="excluded.txt")
    with pytest.raises(SproutError, match="a file has changed"):
        early.download_and_prepare()


def test_an_unchanged_file_is_answered_from_the_cache(monkeypatch):
    first = built(data_files=str(SAMPLE_STORIES))
    monkeypatch.setattr("sprout_hf.stories.builder.open_data", None)
    assert built(data_files=str(SAMPLE_STORIES)) == first


def test_a_few_prompts_and_answers_give_only_a_training_split():
    rows = [{"prompt": [user("Hello")], "completion": [assistant("Good day")]}]
    assert built(data_files=str(write_jsonl("rows.jsonl", rows))) == {"train": rows}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "A cat sat."}, "derive_instructions=True"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "gives preference rows"),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}, "use prepare_dataset"),
        ({"prompt": "a", "completion": " "}, "no usable train row. Dropped: 1 malformed"),
    ],
)
def test_other_data_is_refused(row, cause):
    with pytest.raises(SproutError, match=cause):
        built(data_files=str(write_jsonl("rows.jsonl", [row])))


def test_the_local_config_needs_files():
    with pytest.raises(SproutError, match="needs data_files or data_dir"):
        built()


def test_a_test_split_is_not_merged_into_validation():
    with pytest.raises(SproutError, match="has the split 'test'"):
        built(data_files={"train": str(SAMPLE_STORIES), "test": str(SAMPLE_STORIES)})
