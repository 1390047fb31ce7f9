"""Three rules that hold under every combination of options. They are checked through the commands alone.

Held out means never trained on. A row has one prompt. A model ships as it was scored, and may write all it was taught.
"""

import json
import re
import tempfile
from contextlib import chdir, contextmanager
from datetime import date
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig, PreTrainedTokenizerBase

import sprout_hf
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.schemas import acceptor
from sprout_hf.tasks.definition.tools import argument_schemas

FILE_TYPES = st.sampled_from(["csv", "jsonl", "parquet", "xlsx"])


def seeded(examples):
    phases = [Phase.generate]  # each example trains a model, so shrinking one would take minutes
    options = {"deadline": None, "derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples, phases=phases, **options)


@contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def save(frame, name, file_type):
    path = f"{name}.{file_type}"
    if file_type == "xlsx" and "Price" in frame:  # a workbook has no float32, and would store the rounding error
        frame = frame.assign(Price=frame.Price.astype(str).astype(float))
    if file_type == "jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso", double_precision=4)
    else:
        getattr(frame, "to_excel" if file_type == "xlsx" else f"to_{file_type}")(path, index=False)
    return path


def train(base, out, *data, **flags):
    sprout("sft", "--dataset_name", *data, model_name_or_path=base, output_dir=out, max_steps=1, **flags)


# Held out means never trained on

COLUMNS = "prompt=Text,completion=Kind"
CASES = st.builds(lambda start, count: set(range(start, start + count)), st.integers(0, 50), st.integers(3, 12))


def cases(numbers, answer="Kind", blank=False, spelling="Case {}"):
    rows = [{"Text": spelling.format(n), answer: None if blank and n % 2 else "xyz"[n % 3]} for n in sorted(numbers)]
    return pd.DataFrame(rows)


def cases_in(path):
    rows = read_jsonl(path) if Path(path).exists() else []
    return {int(row["prompt"][-1]["content"].split()[1]) for row in rows}


@contextmanager
def trained_cases():
    """Yield the cases that the model is given in training mode, read from its own inputs."""
    found, step = set(), sprout_hf.SproutSFTTrainer.train

    def watched(trainer, *arguments, **options):
        for ids in trainer.train_dataset["input_ids"]:
            found.add(int(re.search(r"(?i)case +(\d+)", trainer.processing_class.decode(ids))[1]))
        return step(trainer, *arguments, **options)

    with patch.object(sprout_hf.SproutSFTTrainer, "train", watched):
        yield found


@seeded(30)
@given(
    file_type=FILE_TYPES,
    prepared=st.sampled_from(["no", "both splits", "train alone"]),
    validation=st.none() | CASES,
    excluded=st.none() | CASES,
    corrected=st.none() | CASES,
    taught=st.none() | CASES,
    earlier=st.sampled_from([None, "run", "export", "checkpoint"]),
    earlier_cases=st.sampled_from([range(60), range(0, 60, 2), range(30, 90)]),
)
def test_held_out_means_never_trained_on(
    tiny, file_type, prepared, validation, excluded, corrected, taught, earlier, earlier_cases
):
    with new_folder():
        base, trained_before = tiny, set()
        if earlier:
            with trained_cases() as trained_before:
                data = save(cases(earlier_cases), "earlier", file_type)
                train(tiny, "first", data, columns=COLUMNS, validation_fraction=0, save_steps=1)
            sprout("export", "first", "merged")
            base = {"run": "first", "export": "merged", "checkpoint": "first/checkpoint-1"}[earlier]

        data, flags, everything = [save(cases(range(60)), "data", file_type)], {"columns": COLUMNS}, set(range(60))
        if corrected:
            rows = [{"prompt": f"case  {n}", "corrected_answer": "x"} for n in corrected]
            data.append(write_jsonl("corrections.jsonl", rows))
        if taught:
            taught = {n + offset for n in taught for offset in (20, 100, 200)}  # most of them have no label
            data.append(save(cases(taught, "prediction"), "taught", file_type))
        everything |= (corrected or set()) | (taught or set())
        if excluded:
            flags["exclude"] = save(cases(excluded, blank=True, spelling="CASE {}"), "excluded", file_type)
        if validation:
            flags["validation"] = save(cases(validation), "validation", file_type)
        if validation and validation <= (excluded or set()):
            return  # no validation row would be left, which is an error

        if prepared == "train alone":
            sprout("prepare", *data, out="prepared", split="train", **flags)
            data, flags = ["prepared"], {}
        elif prepared == "both splits":
            sprout("prepare", *data, out="prepared", **{k: v for k, v in flags.items() if k != "validation"})
            data, flags = ["prepared"], {}
            if validation:
                rows = cases(validation).rename(columns={"Text": "prompt", "Kind": "completion"})
                flags["validation"] = save(rows, "renamed", file_type)
        with trained_cases() as trained:
            train(base, "run", *data, **flags)
        held_out = cases_in("run/validation.jsonl")

    assert trained and held_out.isdisjoint(trained | trained_before)
    assert trained.isdisjoint(validation or ()) and trained.isdisjoint(excluded or ())
    assert held_out.isdisjoint((taught or set()) - set(range(60)) - (corrected or set()) - (validation or set()))
    if prepared == "no":  # nor is any row lost
        assert trained | held_out | (validation or set()) | (excluded or set()) >= everything
    if not earlier and prepared != "train alone":
        assert held_out


# A row has one prompt

CELLS = {
    "Price": pd.Series([19.99, 0.1, 3.0, 250.5], dtype=np.float32),
    "Day": pd.to_datetime(pd.Series(["2026-01-02", "2026-03-04", None, "2026-05-06"])),
    "Date": pd.Series([date(2026, 1, day) for day in (1, 2, 3, 4)]),
    "Moment": pd.to_datetime(pd.Series(["2026-01-02 08:30", "2026-01-02 00:00"] * 2)),
    "Floor": pd.Series([1, None, 3, 4]),
    "Wing": pd.Series([1, 2, None, 1], dtype="Int64").astype("category"),
    "Paid": pd.Series([True, False, True, False]),
    "Extras": pd.Series([["cot"], [], ["cot", "towel"], ["it's"]]),
    "Note": pd.Series(["007", 'é, "so"', None, "two\nlines"]),
}


@contextmanager
def prompts_given():
    """Yield the messages that reach the chat template and are about a case."""
    found, render = set(), PreTrainedTokenizerBase.apply_chat_template

    def watched(tokenizer, conversation, *arguments, **options):
        found.update(turn["content"] for turn in conversation if "Case " in turn["content"])
        return render(tokenizer, conversation, *arguments, **options)

    with patch.object(PreTrainedTokenizerBase, "apply_chat_template", watched):
        yield found


def review(model, data):
    """Run `sprout review` up to where it would open its page."""
    with (
        patch("sprout_hf.tasks.pages.page.Page", side_effect=KeyboardInterrupt),
        pytest.raises(SystemExit, match="130"),
    ):
        sprout("review", model, data)


@seeded(15)
@given(
    names=st.lists(st.sampled_from(list(CELLS)), min_size=2, max_size=4, unique=True),
    trained_from=FILE_TYPES | st.just("frame"),
    used_from=FILE_TYPES,
    prepared=st.booleans(),
    has_currency=st.booleans(),
    respelt=st.booleans(),
)
def test_a_row_has_one_prompt(tiny, names, trained_from, used_from, prepared, has_currency, respelt):
    pytest.importorskip("gradio")
    frame = pd.DataFrame({"Text": [f"Case {n}" for n in range(4)], **{name: CELLS[name] for name in names}})
    joined = "+".join(frame.columns)
    frame["Kind"] = list("xyxy")
    with new_folder():
        if has_currency:  # only a workbook has formats, so all commands read one
            book = openpyxl.Workbook()
            book.active.append(["Text", "Sum", "Kind"])
            for n in range(4):
                book.active.append([f"Case {n}", 1234.567 + n, "xy"[n % 2]])
                book.active.cell(n + 2, 2).number_format = "$#,##0.00"
            book.save("sums.xlsx")
            data, used, joined = "sums.xlsx", ["sums.xlsx"], "Text+Sum"
        else:
            data = frame if trained_from == "frame" else save(frame, "trained", trained_from)
            used = [save(frame, "used", used_from), frame]

        options = {"columns": f"prompt={joined},completion=Kind"}
        if prepared:
            sprout_hf.prepare_dataset(data if data is frame else [data], "prepared", sprout_hf.DataOptions(**options))
        with prompts_given() as trained:
            sprout_hf.fit(
                tiny, "prepared" if prepared else data, output_dir="run", max_steps=1, **({} if prepared else options)
            )
        assert len(trained) == 4

        options = {"columns": options["columns"].lower()} if respelt else {}
        for source in used:
            for command in (sprout_hf.predict, sprout_hf.evaluate):
                with prompts_given() as asked:
                    command("run", source, **options)
                assert asked == trained, command
        with prompts_given() as asked:
            review("run", used[0])
        assert asked == trained


# A model ships as it was scored, and may write all that it was taught

AREAS = st.lists(st.sampled_from(["door", "lamp", "sink", "Tür", "roof tile"]), min_size=1, max_size=3, unique=True)
KEYS = st.lists(st.sampled_from(["area", "areas", "floor", "extra"]), min_size=1, max_size=3, unique=True)
STYLES = st.sampled_from([{}, {"ensure_ascii": False}, {"separators": (",", ":")}])
MONTHS = st.lists(st.tuples(AREAS, KEYS, STYLES, st.sampled_from([4, 24])), min_size=2, max_size=3)


def month(kind, number, areas, keys, style, count):
    """Return the month's rows, and its answers as a model would write them."""
    rows, answers = [], []
    for n in range(count):
        area = areas[n % len(areas)]
        fields = {"area": area, "areas": areas[: n % 3], "floor": n or None, "extra": {"at": area}}
        value = {key: fields[key] for key in keys}
        answers.append(area if kind == "labels" else json.dumps(value, **style | {"ensure_ascii": False}))
        rows.append(
            {"prompt": f"Case {number} {n}", "completion": area if kind == "labels" else json.dumps(value, **style)}
        )
    return rows, answers


@seeded(15)
@given(kind=st.sampled_from(["labels", "json"]), months=MONTHS, exported=st.booleans(), prepared=st.booleans())
def test_a_grammar_allows_all_that_the_model_or_an_earlier_one_was_taught(tiny, kind, months, exported, prepared):
    with new_folder():
        base, taught, had_grammar = tiny, [], False
        for number, choices in enumerate(months):
            rows, answers = month(kind, number, *choices)
            data = write_jsonl(f"{number}.jsonl", rows)
            if prepared:
                sprout("prepare", data, out=(data := f"prepared-{number}"), validation_fraction=0)
            train(base, base := f"run-{number}", data, validation_fraction=0)
            if exported:
                sprout("export", base, base := f"merged-{number}")
            task, taught = load_task(base), taught + answers
            assert task.constrained or not had_grammar
            had_grammar = task.constrained
            if task.constrained:
                accepts = acceptor(task.answer_grammar())
                assert all(map(accepts, taught)) and not accepts("Something else")


@seeded(6)
@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=2, max_size=2), st.booleans())
def test_a_model_keeps_every_tool_that_it_was_taught(months, stated):
    with new_folder():
        base = "sprout-nano"
        for number, names in enumerate(months):
            tools = [{"name": name, "parameters": {"type": "object", "properties": {}}} for name in sorted(names)]
            Path("tools.json").write_text(json.dumps(tools))
            rows = [{"prompt": f"Do {name}", "completion": {"name": name, "arguments": {}}} for name in sorted(names)]
            data = write_jsonl(f"{number}.jsonl", rows if stated else [row | {"tools": tools} for row in rows])
            train(base, base := f"run-{number}", data, **({"tools": "tools.json"} if stated else {}))
        task = load_task(base)
    assert task.constrained and argument_schemas(task.tools).keys() == months[0] | months[1]


SENTENCE = "Guest {} says that the window of the blue room will not close at night"
ANSWERS = {
    "labels": lambda n: "xy"[n % 2],
    "short answers": lambda n: f"No. {n * 7}",
    "rewrites": lambda n: SENTENCE.format("[NAME]") + "!" * n,
    "chat": lambda n: f"I am sorry to hear about your trouble, and someone is coming within {n} minutes.",
    "dialogue": lambda n: SENTENCE.format("[NAME]") + "!" * n,
}


@seeded(12)
@given(
    st.sampled_from([*ANSWERS, "stories"]),
    st.sampled_from(["messages", "pairs of texts"]),
    st.booleans(),
    st.booleans(),
)
def test_a_one_turn_task_ships_greedy_and_a_chat_or_a_story_samples(kind, layout, lora, continued):
    gguf = pytest.importorskip("gguf")
    with new_folder():
        rows = []
        for n in range(8 * (kind in ANSWERS)):
            prompt, answer = SENTENCE.format(n), ANSWERS[kind](n)
            history = [user("Hello"), assistant("How can I help?")] if kind == "dialogue" else []
            is_chat = history or layout == "messages"
            rows.append(
                {"messages": [*history, user(prompt), assistant(answer)]}
                if is_chat
                else {"prompt": prompt, "completion": answer}
            )
        data = write_jsonl("data.jsonl", rows) if rows else sprout_hf.assets.SAMPLE_STORIES
        flags = {"validation_fraction": 0, **({"use_peft": True} if lora else {})}
        train("sprout-nano", model := "first", data, **flags)
        if continued:
            train("first", model := "second", data, **flags)
        sprout("export", model, "merged"), sprout("export", model, "model.gguf")
        is_greedy = [
            GenerationConfig.from_pretrained("merged").do_sample is False,
            gguf.GGUFReader("model.gguf").get_field("general.sampling.temp") is not None,
            "PARAMETER temperature 0\n" in Path("model.Modelfile").read_text(),
            "do_sample=False" in Path(model, "README.md").read_text(),
        ]
    assert is_greedy == [kind not in ("chat", "dialogue", "stories")] * 4
