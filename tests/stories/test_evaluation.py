import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import STORIES, answer_logprobs, sprout, write_jsonl
from transformers import AutoModelForCausalLM

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.evaluation import InstructionFollowing, StoryQuality
from sprout_hf.stories.evaluation import LAYOUT
from sprout_hf.stories.scores import score_story
from sprout_hf.tasks.scoring.intervals import mean, proportion


def evaluate(*models, **flags):
    sprout("evaluate", *models, out="report.json", **flags)
    return json.loads(Path("report.json").read_text())


def test_the_metrics_on_their_own():
    inputs = {
        "predictions": ["The CAT tried. The cat sat.", "a b c d a b c d", "x"],
        "words": [["cat", "try"], ["a"], []],
    }
    scores = InstructionFollowing().compute(**inputs, sentence=["The cat sat.", "A b", ""], ended=[True, False, True])
    values = {name: (score["value"], score["n"]) for name, score in scores.items() if name != "reward"}
    assert values == {"all_words": (0.5, 2), "share_of_words": (0.75, 2), "sentence": (0.5, 2), "ended": (2 / 3, 3)}
    quality = StoryQuality().compute(**inputs)
    assert [quality[name]["value"] for name in ("length", "overuse", "repeated_4grams")] == pytest.approx(
        [5, 2, 0.2 / 3]
    )
    assert StoryQuality().compute(predictions=["a b c d"] * 4, words=[[]] * 4)["variety"] == 0.25


def test_intervals():
    wilson = proportion([True] * 6 + [False] * 14)
    assert (wilson["low"], wilson["high"]) == pytest.approx((0.1455, 0.5190), abs=1e-4)
    assert mean([1, 2, 3, None])["high"] == pytest.approx(2 + 1.96 / math.sqrt(3), abs=1e-3)


def test_the_reward_prefers_an_honest_story():
    story, words, sentence = (
        f"{STORIES[0]} {STORIES[1][46:300]}",
        ["kitten", "box"],
        "I lifted the box with my strong arms.",
    )
    assert score_story(story, words, sentence).reward == 4
    worse = [
        story.replace("kitten", "cat"),
        story.replace("strong", "big"),
        story + " kitten." * 3,
        story + story[-90:],
    ]
    for text in [*worse, f"kitten {sentence}", " ".join([story, *map(str, range(300))])]:
        assert score_story(text, words, sentence).reward < 4
    assert score_story(story, words, sentence, ended=False).reward == 3


@torch.no_grad()
def test_losses_equal_their_definitions(tiny, tuned, tokenizer):
    stories = [f"É{story}" for story in STORIES[:5]]
    Path("stories.txt").write_text("\n<|endoftext|>\n".join(stories))
    rows = [{"prompt": f"Words: cat, w{i}", "completion": STORIES[i][: 40 * i + 39].strip()} for i in range(3)]
    report = evaluate(
        tiny, tuned, prompts=write_jsonl("p.jsonl", rows), stories="stories.txt", judge=tiny, max_new_tokens=20
    )
    first, second = (model["scores"] for model in report["models"])

    model = AutoModelForCausalLM.from_pretrained(tiny)
    ids = torch.tensor(tokenizer.encode("".join(f"{story}<|endoftext|>" for story in stories), verbose=False))
    windows = zip(ids[:-1].split(256), ids[1:].split(256), strict=True)
    nats = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in windows
    ).item()
    assert ids[0] == "É".encode()[0]  # so the first token, which is no target, is one byte
    assert first["base_loss"] == pytest.approx(nats / (len(ids) - 1))
    assert first["bits_per_byte"] == pytest.approx(nats / math.log(2) / (len("".join(stories).encode()) - 1))
    assert second["base_loss_change"] == pytest.approx(second["base_loss"] / first["base_loss"] - 1)
    answers = torch.cat([answer_logprobs(model, tokenizer, *row.values()) for row in rows])
    assert first["instruction_loss"] == pytest.approx(-answers.mean().item())
    texts = [torch.tensor([tokenizer.encode(f"<|endoftext|>{s['story']}")]) for s in report["models"][1]["samples"]]
    assert second["judge_loss"]["value"] == pytest.approx(sum(model(t, labels=t).loss.item() for t in texts) / 3)


def test_the_report_is_reproducible_and_takes_adapters(tuned, adapter, capsys):
    report = evaluate(tuned, adapter, num_prompts=6)
    assert "change in base loss" in capsys.readouterr().out and "<polyline" in Path("report.html").read_text()
    one, other = report["models"]
    assert one["sha256"] != other["sha256"] and one["scores"]["ended"]["value"] > 0
    assert evaluate(tuned, num_prompts=6)["models"][0]["samples"] == one["samples"]
    assert (report["settings"]["temperature"], report["settings"]["top_k"], report["format_version"]) == (0.8, 50, 2)


def test_which_prompts_are_used(tiny):
    def asked(**flags):
        samples = evaluate(tiny, prompts=SAMPLE_STORIES, max_new_tokens=1, **flags)["models"][0]["samples"]
        return [(sample["words"], sample["sentence"]) for sample in samples]

    everything = asked(sentence_rate=0.9)
    assert asked(sentence_rate=0.9, protocol="original") == [prompt for prompt in everything if prompt[1]][:20]
    assert asked(sentence_rate=0.9, half="first") + asked(sentence_rate=0.9, half="second") == everything
    mixed = asked(sentence_rate=0.9, mix_words=True)
    assert [sentence for _, sentence in mixed] == [sentence for _, sentence in everything]
    assert all(
        len(set(words)) == 3 and sorted(words) not in [sorted(own) for own, _ in everything] for words, _ in mixed
    )


def test_stories_and_prompts_stay_text_in_the_page(tiny):
    hostile = "<script>alert(1)</script><img src=x> cat & </p>"
    report = evaluate(
        tiny, prompts=write_jsonl("p.jsonl", [{"prompt": f"{hostile}\nWords: cat, <img src=x>"}]), max_new_tokens=1
    )
    report["models"][0]["name"] = report["models"][0]["samples"][0]["story"] = hostile
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    page = LAYOUT.write(report, Path("again.json")).read_text()
    parser.feed(page)
    assert not {"script", "img", "link"} & set(tags) and "".join(texts).count(hostile) == 4
    assert '<mark class="word">cat</mark>' in page
