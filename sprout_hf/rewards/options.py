"""The flags that name rewards, and the rewards that they name."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import cast

from sprout_hf.data.answers import as_json, without_thought
from sprout_hf.data.cases import Case
from sprout_hf.data.messages import message
from sprout_hf.errors import SproutError, blame
from sprout_hf.rewards.calling import Attempt, Reward, UsersReward, Values
from sprout_hf.stories.format import ask_for_stories, parse_instruction, split_words
from sprout_hf.stories.scoring import score_story

_BUILT_IN = "exact_match, valid_json, regex:PATTERN, story"
_THINK_FORMAT = "think_format_reward"  # it looks for tags that a completion alone may lack
_TRLS = ("accuracy_reward", "reasoning_accuracy_reward", _THINK_FORMAT, "get_soft_overlong_punishment")
_REWARD_FOLDERS: set[Path] = set()  # those that a reward's file has been loaded from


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

    def load_rewards(self, instructions: Sequence[str], first: Case) -> list[Reward]:
        if not (names := self.named_rewards or ["story"] * ask_for_stories(instructions)):
            raise SproutError(f"these prompts need a reward: pass --reward module:function, or one of {_BUILT_IN}")
        return with_distinct_names([self.as_reward(name, first) for name in names])

    def as_reward(self, named: str | Callable, first: Case) -> Reward:
        reward = self._load(named) if isinstance(named, str) else UsersReward(named)
        if getattr(reward.function, "__module__", "") == "trl.rewards.format_rewards" and reward.name == _THINK_FORMAT:
            check = reward.function
            reward = Reward(_THINK_FORMAT, lambda own: check([[message("assistant", own.with_reasoning())]])[0])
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
                return Reward(name, _exact_match, needs_answer=True)
            if name == "valid_json":
                return Reward(name, lambda own: as_json(without_thought(own.text)) is not None)
            if name.startswith("regex:"):
                pattern = re.compile(name.removeprefix("regex:"))
                return Reward("regex", lambda own: pattern.search(without_thought(own.text)) is not None)
            return Reward(name, _story) if name == "story" else UsersReward(_import(name))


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


def with_distinct_names(rewards: list[Reward]) -> list[Reward]:
    """Each reward's metrics go by its name."""
    for place, reward in enumerate(rewards):
        if any(own.name == reward.name for own in rewards[:place]):
            reward.name += f"_{place + 1}"
    return rewards


def _story(attempt: Attempt) -> float:
    asked = parse_instruction(attempt.instruction)
    return score_story(
        attempt.text, split_words(asked.get("words", "")), asked.get("sentence", ""), attempt.ended
    ).reward


def _exact_match(attempt: Attempt) -> bool | None:
    return None if attempt.case.answer is None else without_thought(attempt.text) == attempt.case.answer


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
    file = path.with_name(f"{path.name}.py")
    return getattr(_import_file(file) if file.is_file() else import_module(path.name), attribute)


def _import_file(file: Path) -> ModuleType:
    """Run this very file. Python would go by its name, which a library or another reward's file may have taken."""
    if getattr(loaded := sys.modules.get(file.stem), "__file__", None) == str(file):
        return cast(ModuleType, loaded)
    for name, module in list(sys.modules.items()):  # its neighbours too, where another reward's had the same names
        folder = (
            Path(getattr(module, "__file__", None) or "").parent if (file.parent / f"{name}.py").is_file() else None
        )
        if folder in _REWARD_FOLDERS and folder != file.parent:
            del sys.modules[name]
    _REWARD_FOLDERS.add(file.parent)
    is_free = file.stem not in sys.modules and getattr(find_spec(file.stem), "origin", str(file)) == str(file)
    name = file.stem if is_free else f"{file.stem}_{len(sys.modules)}"
    spec = cast(ModuleSpec, spec_from_file_location(name, file))
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        cast(Loader, spec.loader).exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
    return module
