"""The story reward, by name."""

from collections.abc import Sequence

from sprout_hf.rewards.calling import Attempt, Reward
from sprout_hf.rewards.options import RewardOptions
from sprout_hf.stories.format import ask_for_stories, parse_instruction, split_words
from sprout_hf.stories.scoring import score_story


class StoryRewardOptions(RewardOptions):
    def task_reward(self, name: str) -> Reward | None:
        return Reward(name, _story) if name == "story" else None

    def default_reward(self, instructions: Sequence[str]) -> str | None:
        return "story" if ask_for_stories(instructions) else None


def _story(attempt: Attempt) -> float:
    asked = parse_instruction(attempt.instruction)
    return score_story(
        attempt.text, split_words(asked.get("words", "")), asked.get("sentence", ""), attempt.ended
    ).reward
