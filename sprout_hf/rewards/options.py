"""The flags that name rewards, and the rewards that they name."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from sprout_hf.data.answers import as_json, without_thought
from sprout_hf.data.cases import Case
from sprout_hf.errors import SproutError, blame
from sprout_hf.rewards.calling import Attempt, Reward, UsersReward, Values

_BUILT_IN = "exact_match, valid_json, regex:PATTERN, story"
_TRLS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment")


@dataclass(kw_only=True)
class RewardOptions:
    reward: list[str] | None = field(
        default=None,
        metadata={"help": f"module:function, or one of {_BUILT_IN}. Repeat it for several.", "action": "append"},
    )
    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "As in TRL: module.function, or the name of one of its rewards."}
    )
    reward_weights: list[float] | None = field(
        default=None, metadata={"help": "One for each reward, those of --reward_funcs first. By default 1."}
    )

    @property
    def named_rewards(self) -> list[str | Callable]:
        """From Python, each may also be a function, and a single one needs no list."""
        given = (own if isinstance(own, list | tuple) else [own] for own in (self.reward_funcs, self.reward) if own)
        return [name for names in given for name in names]

    def reward_settings(self) -> list[str]:
        """Their names, without the folder of any file."""
        names = (own if isinstance(own, str) else UsersReward(own).name for own in self.named_rewards)
        return [name if name.startswith("regex:") else Path(name).name for name in names]

    def task_reward(self, name: str) -> Reward | None:
        """A task's subclass may have rewards of its own."""
        return None

    def default_reward(self, instructions: Sequence[str]) -> str | None:
        """The name of the one that suits these prompts, if the task has one."""
        return None

    def load_rewards(self, instructions: Sequence[str], first: Case) -> list[Reward]:
        if not (names := self.named_rewards or list(filter(None, [self.default_reward(instructions)]))):
            raise SproutError(f"these prompts need a reward: pass --reward module:function, or one of {_BUILT_IN}")
        rewards = [self.as_reward(name, first) for name in names]
        for place, reward in enumerate(rewards):
            if any(own.name == reward.name for own in rewards[:place]):  # each has its own metrics
                reward.name += f"_{place + 1}"
        return rewards

    def as_reward(self, named: str | Callable, first: Case) -> Reward:
        reward = self._load(named) if isinstance(named, str) else UsersReward(named)
        reward.require(first)
        return reward

    def weights_for(self, count: int) -> list[float]:
        weights = self.reward_weights or [1.0] * count
        if len(weights) != count or not all(map(math.isfinite, weights)):
            raise SproutError(f"--reward_weights needs {count} finite number{'s' * (count > 1)}, one for each reward")
        return weights

    def _load(self, name: str) -> Reward:
        with blame(f"cannot load the reward {name}"):
            if name == "exact_match":
                return Reward(name, lambda own: without_thought(own.text) == own.case.answer, needs_answer=True)
            if name == "valid_json":
                return Reward(name, lambda own: as_json(without_thought(own.text)) is not None)
            if name.startswith("regex:"):
                pattern = re.compile(name.removeprefix("regex:"))
                return Reward("regex", lambda own: pattern.search(without_thought(own.text)) is not None)
            return self.task_reward(name) or UsersReward(_import(name))


class Rewards:
    """Several, with their weights, outside of a trainer."""

    def __init__(self, options: RewardOptions, instructions: Sequence[str], first: Case) -> None:
        self.rewards = options.load_rewards(instructions, first)
        self.weights = options.weights_for(len(self.rewards))

    def __call__(self, attempts: Sequence[Attempt]) -> tuple[Values, dict[str, Values]]:
        """The weighted sums, as TRL takes them, and each reward's own values."""
        each = {reward.name: reward(attempts) for reward in self.rewards}
        terms = (
            [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            for values in zip(*each.values(), strict=True)
        )
        return [sum(own) if own else None for own in terms], each


def _import(name: str) -> Callable:
    if name in _TRLS:
        function = getattr(import_module("trl.rewards"), name)
        # With the lengths that TRL's script gives it.
        return function(max_completion_len=1280, soft_punish_cache=256) if name.startswith("get_") else function
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module or name.endswith(".py"):
        raise SproutError(f"--reward takes module:function, or one of {_BUILT_IN}; not {name!r}")
    path = Path(module.removesuffix(".py")).expanduser().absolute()
    if str(path.parent) not in sys.path:  # an installed command does not look in the working folder
        sys.path.append(str(path.parent))
    return getattr(import_module(path.name), attribute)
