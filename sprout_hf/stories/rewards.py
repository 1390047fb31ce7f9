"""The reward for stories, which is the default where the prompts ask for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from sprout_hf.stories.instructions import mostly_ask_for_stories, words_and_sentence
from sprout_hf.stories.scores import score_story
from sprout_hf.trainers.built_in_rewards import Turns, text_of
from sprout_hf.trainers.rewards import BUILT_IN, Reward, RewardOptions, reward_flag


@dataclass(kw_only=True)
class StoryRewardOptions(RewardOptions):
    """`RewardOptions` that also know the reward `story`."""

    built_in: ClassVar[tuple[str, ...]] = (*BUILT_IN, "story")

    reward: list[str] | None = field(default=None, metadata=reward_flag(built_in))

    def default_rewards(self, instructions: Sequence[str]) -> list[str | Callable]:
        return ["story"] if mostly_ask_for_stories(instructions) else []

    def load_reward(self, name: str) -> Reward:
        return Reward(name, story) if name == "story" else super().load_reward(name)


def story(prompts: Turns, completions: Turns, ended: Sequence[bool], **_: object) -> list[float]:
    """Reward a story for the words and the sentence that its prompt asks for."""
    rewards = []
    for prompt, completion, has_ended in zip(prompts, completions, ended, strict=True):
        words, sentence = words_and_sentence(text_of(prompt))
        rewards.append(score_story(text_of(completion), words, sentence, has_ended).reward)
    return rewards
