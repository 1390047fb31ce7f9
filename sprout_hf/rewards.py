"""Reward functions: the flags that name them, and calls that must give one finite number for each completion."""

import asyncio
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import cast

from sprout_hf.data.formats import message
from sprout_hf.data.recognition import as_json, without_thought
from sprout_hf.data.records import Example, Message, Row
from sprout_hf.data.stories import ask_for_stories, parse_instruction, score_story, split_words
from sprout_hf.errors import SproutError, as_sprout_error, first_line

Values = list[float | None]  # None where the reward does not apply

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_FROM_THE_TRAINER = {
    "trainer_state": None,
    "log_metric": lambda name, value: None,
    "log_extra": lambda name, values: None,
}

_BUILT_IN = "exact_match, valid_json, regex:PATTERN, story"
_THINK_FORMAT = "think_format_reward"  # it looks for tags that a completion alone may lack
_TRLS = ("accuracy_reward", "reasoning_accuracy_reward", _THINK_FORMAT, "get_soft_overlong_punishment")
_REWARD_FOLDERS: set[Path] = set()  # those that a reward's file has been loaded from


@dataclass(frozen=True)
class Attempt:
    """One answer to one prompt."""

    prompt: list[Message]
    completion: list[Message]
    ids: list[int]
    ended: bool
    example: Example
    with_reasoning: Callable[[], str]  # the answer with its <think> block whole, which `completion` may have lost

    @property
    def instruction(self) -> str:
        return self.prompt[-1]["content"]

    @property
    def text(self) -> str:
        return self.completion[-1].get("content") or ""

    def __str__(self) -> str:
        return (
            f"{self.example.source or 'the row'} ({_shortened(self.instruction)} answered with {_shortened(self.text)})"
        )


class Reward:
    """`score` takes one `Attempt`."""

    def __init__(self, name: str, score: Callable, needs_answer: bool = False) -> None:
        self.name, self.function, self._needs_answer = name, score, needs_answer

    def require(self, example: Example) -> None:
        """Refuse data that it could not score, before any work is done."""
        if self._needs_answer and example.answer is None:
            raise SproutError(
                f"the reward {self.name} needs the right answer, and {example.source or 'the data'} has none; "
                "name it with --columns prompt=A,completion=B"
            )

    def __call__(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object] | None = None) -> Values:
        try:
            returned = self.compute(attempts, from_trainer or {})
        except Exception as error:
            culprit = next((own for own in attempts if self._fails(own, from_trainer or {}, type(error))), None)
            where = culprit or f"the batch that starts with {attempts[0]}"
            raise SproutError(
                f"the reward {self.name} failed on {where}: {self.explain(error, attempts[0])}"
            ) from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(attempts):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else _shortened(values)
            raise SproutError(
                f"the reward {self.name} returned {found} for the batch that starts with {attempts[0]}; "
                f"it must return a list of {len(attempts)}, one for each completion"
            )
        return [self._checked(value, own) for value, own in zip(values, attempts, strict=True)]

    def compute(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object]) -> object:
        return list(map(self.function, attempts))

    def explain(self, error: Exception, attempt: Attempt) -> str:
        return f"{type(error).__name__}: {first_line(error)}"

    def _fails(self, attempt: Attempt, from_trainer: Mapping[str, object], kind: type) -> bool:
        try:
            self.compute([attempt], from_trainer)
        except Exception as error:
            return type(error) is kind
        return False

    def _checked(self, value: object, attempt: Attempt) -> float | None:
        if value is None:
            return None
        is_number = hasattr(value, "__float__") and getattr(value, "shape", ()) in ((), (1,))
        if not is_number or not math.isfinite(number := float(value)):  # type: ignore[arg-type]
            raise SproutError(
                f"the reward {self.name} returned {_shortened(value)} for {attempt}; "
                "it must give a finite number, or None where it does not apply"
            )
        return number


class UsersReward(Reward):
    """A function in TRL's form, which scores a batch of completions."""

    def __init__(self, function: Callable) -> None:
        inner = getattr(function, "func", function)  # of a `partial`
        super().__init__(getattr(inner, "__name__", type(inner).__name__), function)
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(own.kind == own.VAR_KEYWORD for own in parameters)
        self._named = {own.name: own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)}

    def require(self, example: Example) -> None:
        if not example.record:
            return
        if taken := sorted(example.record.keys() & {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER}):
            raise SproutError(f"the column {taken[0]!r} has the name of one of a reward's own arguments; rename it")
        given = {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER, *_columns(example.record)}
        if missing := [name for name, own in self._named.items() if own.default is own.empty and name not in given]:
            raise SproutError(
                f"the reward {self.name} takes {missing[0]!r}, which is no column; it can take "
                + ", ".join([*_ALWAYS_GIVEN, *_columns(example.record)])
            )

    def compute(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object]) -> object:
        keywords = _trl_keywords(attempts) | _FROM_THE_TRAINER | dict(from_trainer)
        result = self.function(
            **{name: value for name, value in keywords.items() if self._takes_all or name in self._named}
        )
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result

    def explain(self, error: Exception, attempt: Attempt) -> str:
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        text = super().explain(error, attempt) + (f" ({Path(str(file)).name}, line {lines[-1]})" if lines else "")
        if isinstance(error, TypeError | AttributeError):
            form = "strings" if attempt.example.as_text else "lists of messages"
            text += f"; as in TRL, the completions are {form}, like the data's prompts"
        return text


def _trl_keywords(attempts: Sequence[Attempt]) -> Row:
    names = dict.fromkeys(name for own in attempts for name in _columns(own.example.record))
    return {
        **{name: [own.example.record.get(name) for own in attempts] for name in names},
        "prompts": [own.instruction if own.example.as_text else own.prompt for own in attempts],
        "completions": [own.text if own.example.as_text else own.completion for own in attempts],
        "completion_ids": [own.ids for own in attempts],
    }


def _columns(names: Collection[str]) -> list[str]:
    return [name for name in names if name != "prompt"]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One that lasts, since a reward's clients are bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="sprout-rewards", daemon=True).start()
    return loop


def _shortened(value: object, most: int = 50) -> str:
    text = repr(value)
    return text if len(text) <= most else f"{text[:most]}..."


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

    def load_rewards(self, instructions: Sequence[str], first: Example) -> list[Reward]:
        if not (names := self.named_rewards or ["story"] * ask_for_stories(instructions)):
            raise SproutError(f"these prompts need a reward: pass --reward module:function, or one of {_BUILT_IN}")
        return with_distinct_names([self.as_reward(name, first) for name in names])

    def as_reward(self, named: str | Callable, first: Example) -> Reward:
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
        with as_sprout_error(f"cannot load the reward {name}"):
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

    def __init__(self, options: RewardOptions, instructions: Sequence[str], first: Example) -> None:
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
    return None if attempt.example.answer is None else without_thought(attempt.text) == attempt.example.answer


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
