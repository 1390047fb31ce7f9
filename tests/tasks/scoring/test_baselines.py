"""The baselines find what simple rules put into the answers, and reach the figures of a plain CRF on real tasks."""

import json
import random
from pathlib import Path

import pytest
from helpers import sprout, write_jsonl

TOOLS = [
    {"name": name, "parameters": {"type": "object", "properties": {"to": {}, "n": {}}}} for name in ("fly", "sail")
]


def example(kind, rng):
    """Each name is new, so only a tagger can find it."""
    who, city, other = ("".join(rng.sample("bcdfgklmnprst", 5)).title() for _ in range(3))
    n, tool, is_urgent = rng.randrange(99), rng.choice(["fly", "sail"]), rng.random() < 0.5
    prompt = (
        f"{who} wants to {tool} to {city} and then {other} with {n} bags{' right now' * is_urgent}, if we can help."
    )
    answer = {
        "json": {"who": who, "trip": {"stops": [city, other], "bags": n}, "urgent": is_urgent},
        "tags": {"tags": [f"by_{tool}", *["hurry"] * is_urgent]},
        "entities": [{"text": who, "type": "person"}, {"text": city, "type": "place"}],
        "calls": {"name": tool, "arguments": {"to": city, "n": n}},
        "span": city,
        "rewrite": prompt.replace(who, "[NAME]").replace(" and then", ", and then") + " Thanks!",
    }[kind]
    return {"prompt": prompt, "completion": answer} | ({"tools": TOOLS} if kind == "calls" else {})


def best_baseline(model, test, train):
    sprout("evaluate", model, prompts=test, baseline_data=train, max_new_tokens=1, out="report.json")
    report = json.loads(Path("report.json").read_text())
    scores = {name: score["value"] for name, score in report["baselines"][0]["scores"].items()}
    return report["baselines"][0]["name"], scores[report["main_score"]], scores


@pytest.mark.parametrize("kind", ["json", "tags", "entities", "calls", "span", "rewrite"])
def test_copied_values_are_found_and_the_others_are_classified(kind):
    rng = random.Random(0)
    test, train = (write_jsonl(f"{n}.jsonl", [example(kind, rng) for _ in range(n)]) for n in (12, 80))
    name, score, _ = best_baseline("sprout-nano", test, train)
    assert score == 1 and (name == "CRF" or kind == "tags")


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "figures"),
    [
        ("snips-tools", {"calls_equal": 0.605, "argument_f1": 0.803}),
        ("restaurants8k", {"json_equal": 0.833, "field_f1": 0.857}),
        ("crossner-ai", {"json_equal": 0.213, "field_f1": 0.568}),
    ],
)
def test_the_best_baseline_is_as_good_as_a_plain_crf(task, figures, outside):
    pytest.importorskip("openai")
    from servers import scripted_server

    test, train = (outside / "data/tasks" / task / f"{split}.jsonl" for split in ("test", "train"))
    with scripted_server(lambda request: "Hello.") as (address, _):
        sprout("evaluate", "any", base_url=address, prompts=test, baseline_data=train, out="report.json")
    scores = json.loads(Path("report.json").read_text())["baselines"][0]["scores"]
    assert all(scores[name]["value"] > figure - 0.03 for name, figure in figures.items())
