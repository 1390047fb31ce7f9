"""Swapped rows are true rows: the answer fits the new prompt, and nothing held out is trained on."""

import json
import re

import numpy as np
import pytest
from families import save_family
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from shop import ACTIONS, REQUESTS, request, shop_row
from transformers import AutoTokenizer

from sprout_hf import SproutSFTTrainer
from sprout_hf.tasks.training.swaps import ValueSwaps


def all_swaps(pairs, draws=40, **dumping):
    """Returns each prompt and answer that swapping gives, and that no row had."""
    pairs = [(prompt, json.dumps(answer, **dumping)) for prompt, answer in pairs]
    swaps = ValueSwaps({"prompt": [user(prompt)], "completion": [assistant(answer)]} for prompt, answer in pairs)
    rng = np.random.default_rng(0)
    rows = [swaps.swapped(index, rng) for index in range(len(pairs)) for _ in range(draws)]
    return {(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows} - set(pairs)


def test_only_a_value_that_says_nothing_about_the_rest_gets_a_random_first_word():
    def first_words(answer_of):
        names = [f"{first} Smith" for first in ("Anna", "ben", "Lily", "Max")]
        rows = [{"prompt": [user(f"Call {name}.")], "completion": [assistant(json.dumps(answer_of(name)))]}
                for name in names]  # fmt: skip
        swaps, rng = ValueSwaps(rows, vocabulary=["Ġzebra", "▁Otter", "inner", "Ġa"]), np.random.default_rng(0)
        swapped = [swaps.swapped(index, rng) for index in range(4) for _ in range(200)]
        found = [json.loads(row["completion"][0]["content"])["who"] for row in swapped]
        assert [row["prompt"][0]["content"] for row in swapped] == [f"Call {name}." for name in found]
        return {name.removesuffix(" Smith") for name in found} - {"Anna", "ben", "Lily", "Max"}

    assert first_words(lambda name: {"who": name}) == {"Zebra", "zebra", "Otter", "otter"}
    assert first_words(lambda name: {"who": name, "type": "person"}) == set()


def test_a_value_changes_in_the_prompt_and_the_answer_and_keeps_its_spelling():
    pairs = [("Nach Köln bitte", {"to": "Köln"}), ('Go to "Old" Town', {"to": '"Old" Town'})]
    assert all_swaps(pairs, separators=(",", ":")) == {
        ('Nach "Old" Town bitte', r'{"to":"\"Old\" Town"}'),
        ("Go to Köln", r'{"to":"K\u00f6ln"}'),
    }


def test_a_value_never_leaves_the_field_that_it_predicts():
    cuisines = {"sushi": "japanese", "ramen": "japanese", "pizza": "italian", "tacos": "mexican", "burritos": "mexican"}
    pairs = [
        (f"Row {n}: some {dish}", {"dish": dish, "cuisine": own}) for n, (dish, own) in enumerate(cuisines.items())
    ]
    swapped = [json.loads(answer) for _, answer in all_swaps(pairs)]
    assert len(swapped) == 4 and all(cuisines[own["dish"]] == own["cuisine"] for own in swapped)


def test_an_entity_is_swapped_within_its_type():
    def pair(opening, person, place):
        entities = [{"text": person, "type": "person"}, {"text": place, "type": "place"}]
        return f"{opening} {person} in {place}", entities

    swapped = all_swaps([pair("Met", "Ann", "Rome"), pair("Saw", "Bo Li", "Oslo")])
    every = {pair(verb, who, where)[0]: json.dumps(pair(verb, who, where)[1])
             for verb in ("Met", "Saw") for who in ("Ann", "Bo Li") for where in ("Rome", "Oslo")}  # fmt: skip
    assert len(swapped) == 6 and swapped < set(every.items())


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Ann, and Ann again", {"who": "Ann"}),
        ("ANN is here", {"who": "Ann"}),
        ("Annabel is here", {"who": "Ann"}),
        ("Ann Lee is here", {"who": "Ann", "full": "Ann Lee"}),
        ("Ann is here", {"who": "Ann", "greeting": "Dear Ann"}),
    ],
    ids=["twice", "another case", "part of a word", "inside another value", "inside a written value"],
)
def test_an_unclear_value_stays_and_is_lent_to_no_row(prompt, answer):
    others = [(f"{name} came in as {n}", {"who": name}) for n, name in enumerate("ABCDEFGHIJKL")]
    swapped = all_swaps([(prompt, answer), *others])
    assert swapped and all(re.fullmatch(r"\w came in as \d+", own) for own, _ in swapped)


@pytest.fixture
def trained_texts(monkeypatch):
    """Runs SFT with one update in each epoch, and returns the rows of each as (prompt, answer)."""
    base = save_family("qwen2", max_position_embeddings=2048)
    updates = []
    accumulate = SproutSFTTrainer.accumulate

    def spy(trainer, model, batches, *more):
        updates.append([row["input_ids"] for rows in batches for row in rows])
        return accumulate(trainer, model, batches, *more)

    monkeypatch.setattr(SproutSFTTrainer, "accumulate", spy)

    def run(folder, rows, **flags):
        updates.clear()
        sprout("sft", model_name_or_path=base, dataset_name=write_jsonl("rows.jsonl", rows), num_train_epochs=4,
               per_device_train_batch_size=999, eval_strategy="no", output_dir=folder, **flags)  # fmt: skip
        decode = AutoTokenizer.from_pretrained(folder).decode
        pattern = r"(?s)user\n(.*)<\|im_end\|>\n<\|im_start\|>assistant\n(.*)<\|im_end\|>"
        return [sorted(re.search(pattern, decode(ids)).groups() for ids in update) for update in updates]

    return run


def test_each_epoch_and_seed_has_its_own_true_rows(trained_texts):
    rows = [shop_row("json", *own) for own in REQUESTS[::5]]
    true = {(request(*own), shop_row("json", *own)["messages"][1]["content"]) for own in REQUESTS}
    epochs = trained_texts("one", rows, validation_fraction=0)
    assert len(set(map(tuple, epochs))) == 4 and all(len(own) == len(rows) and set(own) <= true for own in epochs)
    assert trained_texts("same", rows, validation_fraction=0) == epochs
    assert trained_texts("other", rows, validation_fraction=0, seed=1) != epochs
    assert len(set(map(tuple, trained_texts("off", rows, validation_fraction=0, swap_values="false")))) == 1


def test_held_out_and_excluded_rows_are_never_made_and_lend_nothing(trained_texts):
    held_out = [*REQUESTS[1::3], *((verb, "secret", "Zoe") for verb in ACTIONS)]
    write_jsonl("held.jsonl", [shop_row("json", *own) for own in held_out])
    write_jsonl("test.jsonl", [{"prompt": request(*own).upper()} for own in REQUESTS[2::6]])
    rows = [shop_row("json", *own) for own in REQUESTS[::3]]
    epochs = trained_texts("run", rows, validation="held.jsonl", exclude="test.jsonl")
    prompts = {prompt for own in epochs for prompt, _ in own}
    assert (
        {request(*own) for own in REQUESTS[::3]} < prompts <= {request(*own) for own in REQUESTS[::3] + REQUESTS[5::6]}
    )
    kept = {row["prompt"][0]["content"] for row in read_jsonl("run/validation.jsonl")}
    assert kept == {request(*own) for own in held_out}


def test_a_list_keeps_its_places_if_something_outside_it_may_describe_them():
    def row(place, person):
        return f"{person} is in {place}", {"names": [place, person], "types": ["LOC", "PER"]}

    swapped = all_swaps([row("Oslo", "Anna"), row("Rome", "Ben")])
    assert swapped == {(prompt, json.dumps(answer)) for prompt, answer in (row("Oslo", "Ben"), row("Rome", "Anna"))}


def test_a_value_of_an_enum_gets_no_random_word():
    units = ["celsius", "kelvin"]
    rows = [{"prompt": [user(f"In {unit}")], "completion": [assistant(json.dumps({"unit": unit}))]} for unit in units]
    swaps, rng = ValueSwaps(rows, vocabulary=["Ġzebra"], enums=units), np.random.default_rng(0)
    assert {swaps.swapped(0, rng)["prompt"][0]["content"] for _ in range(99)} == {"In celsius", "In kelvin"}
