import json
from pathlib import Path

import pytest
from datasets import load_dataset
from helpers import assistant, same_weights, sprout, user

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.stories.instructions import parse_instruction
from sprout_hf.stories.scores import score_story
from sprout_hf.tasks.inference.prompts import Answer, Prompt
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.training.pairs import best_against_worst


@pytest.fixture
def flags():
    return {"prompts": SAMPLE_STORIES, "num_prompts": 8, "out": "out"}


def test_pairs_carry_their_scores(tuned, flags):
    sprout("pairs", tuned, **flags)
    rows = load_dataset("out")["train"]
    assert len(rows) > 4 and "program-scored" in Path("out/README.md").read_text()
    for row in rows:
        fields = parse_instruction(row["prompt"][0]["content"])
        score = score_story(row["chosen"][0]["content"], fields["words"].split(", "), fields.get("sentence", ""))
        assert row["score_rejected"] < row["score_chosen"] == pytest.approx(score.reward)


def test_a_users_reward_picks_the_best_against_the_worst_and_ties_are_skipped(tuned, tokenizer, flags, refused):
    Path("my_rewards.py").write_text(
        "seen = {}\n"
        "def length(prompts, completions, completion_ids, **_):\n"
        "    for prompt, answer, ids in zip(prompts, completions, completion_ids):\n"
        f"        ended = ids[-1] == {tokenizer.eos_token_id}\n"
        "        seen.setdefault(prompt, []).append((answer, ended))\n"
        "    return [len(answer) for answer in completions]\n"
        "def tie(completions, **_): return [1] * len(completions)\n"
        "def nan(completions, **_): return [float('nan')] * len(completions)\n"
    )
    assert "tied" in refused("pairs", tuned, reward="my_rewards:tie", **flags)
    assert "returned nan" in refused("pairs", tuned, reward="my_rewards:nan", **flags)
    assert "cannot load" in refused("pairs", tuned, reward="my_rewards:absent", **flags)
    sprout("pairs", tuned, reward="my_rewards:length", **flags)
    for row in load_dataset("out")["train"]:
        prompt = row["prompt"][0]["content"]
        seen = [
            (len(story), ended)
            for story, ended in __import__("my_rewards").seen[prompt]
            # Only a story that training would accept can be in a pair.
            if "<|" not in story
            and len(tokenizer.apply_chat_template([user(prompt), assistant(story)]).input_ids) <= 257
        ]
        assert (row["score_chosen"], row["score_rejected"]) == (max(n for n, ended in seen if ended), min(seen)[0])


def test_rounds_can_be_paused_resumed_and_extended(tuned, refused):
    sprout("prepare", SAMPLE_STORIES, out="data", validation_fraction=0.1)
    flags = {"model_name_or_path": tuned, "prompts": "data", "num_prompts": 6, "num_samples": 3, "use_peft": True}
    flags |= {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "replay_dataset": SAMPLE_STORIES}
    sprout("rounds", output_dir="whole", rounds=2, **flags)
    sprout("rounds", output_dir="out", rounds=1, stop_after=1, **flags)
    assert "pass --resume" in refused("rounds", output_dir="out", **flags)
    assert "beta changed" in refused("rounds", output_dir="out", resume=True, beta=0.5, **flags)
    sprout("prepare", SAMPLE_STORIES, out="more", validation_fraction=0.1, draws=2)  # the same held-out prompts
    assert "training prompts changed" in refused("rounds", output_dir="out", resume=True, **flags | {"prompts": "more"})
    sprout("rounds", output_dir="out", rounds=2, resume=True, **flags)
    assert same_weights("whole/round-2/model", "out/round-2/model")
    assert not same_weights("out/round-1/model", "out/round-2/model")
    assert [model["name"] for model in json.loads(Path("out/report.json").read_text())["models"]] == [
        "start",
        "round 1",
        "round 2",
    ]


@pytest.mark.parametrize(("stopped", "rejected"), [(True, "Dull."), (False, "Worst.")])
def test_an_answer_that_stopped_at_a_documents_end_is_not_rejected_but_a_cut_one_is(tokenizer, stopped, rejected):
    scored = [(3, Answer("Good.", True, [], stopped=True)), (2, Answer("Dull.", True, [], stopped=True))]
    scored.append((1, Answer("Worst.", False, [], stopped=stopped)))
    pair = best_against_worst(Prompt([user("A story?")]), scored, RowTokenizer(tokenizer, 257))
    assert (pair["chosen"], pair["rejected"]) == ([assistant("Good.")], [assistant(rejected)])
