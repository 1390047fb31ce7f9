"""`sprout_hf.load`, held to Transformers' `generate` and to `sprout predict`."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset
from helpers import STORIES, greedy_answer, posix_only, python, sprout, user
from transformers import AutoModelForCausalLM, AutoTokenizer

import sprout_hf
from sprout_hf import SproutError
from sprout_hf.engine.kv_cache import UnpaddedDecoder
from sprout_hf.tasks.definition.files import save_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference import predictor
from sprout_hf.tasks.inference.models import LocalModel

THINGS = [f"The {word} {number}" for number in (1, 77) for word in ("cat", "rose", "box", "dog")]
SYSTEM = STORIES[0][:200]


def test_a_row_gets_the_answer_and_the_probability_of_transformers(labeller, capfd, caplog):
    capfd.readouterr(), caplog.clear()
    router = sprout_hf.load(labeller)
    answers = [router({"Thing": thing}) for thing in THINGS]
    assert capfd.readouterr() == ("", "") and not caplog.records
    model, tokenizer = AutoModelForCausalLM.from_pretrained(labeller), AutoTokenizer.from_pretrained(labeller)
    for thing, answer in zip(THINGS, answers, strict=True):
        inputs = tokenizer.apply_chat_template([user(thing)], add_generation_prompt=True, return_tensors="pt")
        stock = model.generate(**inputs, max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
        assert answer.value == greedy_answer(model, tokenizer, [user(thing)])
        assert answer.probability == pytest.approx(float(torch.cat(stock.logits).softmax(1).amax(1).prod()), rel=1e-4)
    assert len({answer.value for answer in answers}) == 3


def test_every_form_of_rows_gets_the_same_values(labeller):
    router, rows = sprout_hf.load(labeller), [{"thing": thing} for thing in THINGS]
    expected = sprout_hf.predict(labeller, rows, progress=False).prediction.tolist()
    for several in (rows, THINGS, pd.DataFrame(rows), pd.Series(THINGS), Dataset.from_list(rows), {"Thing": THINGS}):
        assert [answer.value for answer in router(several)] == expected
    assert [router(one).value for one in (THINGS[1], {"messages": [user(THINGS[1])]})] == [expected[1]] * 2
    assert sprout_hf.predict(router, rows, progress=False).prediction.tolist() == expected
    assert [answer.value for answer in pd.DataFrame(rows).assign(id="T-1").apply(router, axis=1)] == expected
    assert router([]) == router(pd.DataFrame({"Thing": []})) == []


def test_values_are_parsed(january, tiny):
    tagger = sprout_hf.load(january)
    rows = pd.read_csv(january.with_name("january.csv"), keep_default_na=False)[:30]
    written = sprout_hf.predict(january, rows, progress=False).prediction
    values = [answer.value for answer in tagger(rows)]
    assert values == [cell.split(";") if cell else [] for cell in written] and {0, 1, 2} <= set(map(len, values))

    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    answer = sprout_hf.load(tiny, schema=schema)("Count")
    assert answer.value == json.loads(answer.text) and answer.value["n"] in (1, 2)


def test_a_row_without_an_answer_says_why(labeller):
    router = sprout_hf.load(labeller)
    first, blank, long = router([THINGS[0], " ", "cat " * 500])
    assert first.value == "animal" and first.problem is None
    assert (blank.value, long.value) == (None, None) and blank.problem and "fill the context" in long.problem
    with pytest.raises(SproutError, match=r"cannot answer this row: .* fill the context"):
        router("cat " * 500)
    with pytest.raises(SproutError, match="has no prompt among colour"):
        router({"colour": "red"})
    cut = sprout_hf.load("sprout-nano", max_new_tokens=3)("Write a short story.")
    assert cut.value is None and cut.text and "max_new_tokens" in cut.problem


def test_the_fixed_start_is_read_once_and_changes_no_answer(tuned, monkeypatch):
    save_task(Task(system=SYSTEM), shutil.copytree(tuned, Path("run")))
    writer, read, original = sprout_hf.load("run", max_new_tokens=8), [], UnpaddedDecoder._read
    monkeypatch.setattr(
        UnpaddedDecoder, "_read", lambda self, rows, ids, **more: read.extend(ids) or original(self, rows, ids, **more)
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), AutoTokenizer.from_pretrained(tuned)
    system = {"role": "system", "content": SYSTEM}
    assert writer("Go").text == greedy_answer(model, tokenizer, [system, user("Go")], 8)
    assert max(map(len, read)) < 12 < len(tokenizer.encode(SYSTEM))
    other = [system | {"content": SYSTEM[:100] + " The end."}, user("Go")]  # it shares only a part of that start
    assert writer({"messages": other}).text == greedy_answer(model, tokenizer, other, 8)


def test_eight_threads_get_the_answers_of_one(labeller, threads):
    router, things = sprout_hf.load(labeller), [f"{thing}{digit}" for thing in THINGS for digit in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(router, things)) == list(map(sprout_hf.load(labeller), things))


def test_a_pickle_holds_the_path_and_refuses_other_weights(labeller, tuned, monkeypatch):
    shutil.copytree(labeller, "run")
    router = sprout_hf.load("run", choices=["animal", "plant"])
    pickled, unopened = pickle.dumps(router), pickle.dumps(sprout_hf.load("run"))
    run = Path("run").resolve()
    monkeypatch.chdir(labeller)
    assert len(pickled) < 1000 and pickle.loads(pickled)(THINGS) == router(THINGS)
    assert pickle.loads(pickled) is pickle.loads(pickled)
    shutil.copyfile(tuned / "model.safetensors", run / "new")
    (run / "new").replace(run / "model.safetensors")
    with pytest.raises(SproutError, match="has changed since"):
        pickle.loads(unopened)


def test_settings_that_have_no_use_are_refused(labeller):
    with pytest.raises(SproutError, match="no setting 'base_url'"):
        sprout_hf.load("any", base_url="http://127.0.0.1:1/v1")
    with pytest.raises(SproutError, match=r"give choices to sprout_hf\.load"):
        sprout_hf.predict(sprout_hf.load(labeller), THINGS, choices=["animal", "plant"])


@pytest.mark.long
@posix_only
def test_workers_of_dataset_map_hold_it(labeller):
    code = f"""
import torch, sprout_hf
from datasets import Dataset
torch.set_num_threads(2)
torch.ones(10**7).sum()  # this starts the threads that a forked worker lacks
router, rows = sprout_hf.load({str(labeller)!r}), Dataset.from_dict({{"Thing": {THINGS!r} * 100}})
single = rows.select(range(8)).map(lambda row: {{"kind": router(row).value}}, num_proc=2)
batched = rows.map(lambda batch: {{"kind": [own.value for own in router(batch)]}}, batched=True, num_proc=2)
assert list(single["kind"]) * 100 == list(batched["kind"])
print(*single["kind"])
"""
    Path("things.txt").write_text("\n".join(THINGS))
    sprout("predict", labeller, "things.txt", out="out.csv")
    assert python(code, timeout=200).split() == [own.lstrip("'") for own in pd.read_csv("out.csv").prediction]


def test_a_repeated_prompt_is_answered_from_a_bounded_cache_unless_it_is_sampled(labeller, monkeypatch):
    asked, answer = [], LocalModel.answer
    monkeypatch.setattr(
        LocalModel, "answer", lambda self, own, *rest: asked.append(len(own)) or answer(self, own, *rest)
    )
    monkeypatch.setattr(predictor, "_KNOWN_ANSWERS", 4)
    router = sprout_hf.load(labeller)
    first = router(THINGS * 2)
    assert first[:8] == first[8:] and router(THINGS[4:]) == first[4:8] and router(THINGS[0]).value == first[0].value
    assert asked == [8, 0, 1]
    writer = sprout_hf.load("sprout-nano", temperature=1, max_new_tokens=20)
    assert len({writer("Write a short story.").text for _ in range(4)}) > 1
