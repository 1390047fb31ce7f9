"""Load the reward functions that flags name, and check that they give a finite number or None for each completion."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import Thread
from typing import ClassVar

from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import Message, Row, message
from sprout_hf.trainers.built_in_rewards import exact_match, regex_reward, valid_json
from sprout_hf.trainers.reward_imports import THINK_FORMAT, import_reward
from sprout_hf.utils.display import counted

Values = list[float | None]  # None where the reward does not apply

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_FROM_THE_TRAINER = {
    "trainer_state": None,
    "log_metric": lambda name, value: None,
    "log_extra": lambda name, values: None,
}

BUILT_IN = ("exact_match", "valid_json", "regex:PATTERN")  # as the help and the errors list them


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
        source = self.example.source or "the row"
        return f"{source} ({_shortened(self.instruction)} answered with {_shortened(self.text)})"


class Reward:
    """A named function with TRL's signature, whose values are checked and whose errors name their row.

    A built-in function gets two columns whatever the data calls its own: the right `answers`, and whether each
    completion `ended` by itself.
    """

    def __init__(self, name: str, function: Callable, needs_answer: bool = False) -> None:
        self.name = name
        self.function = function
        self._needs_answer = needs_answer

    def require(self, example: Example) -> None:
        """Raise if the reward cannot score data like `example`, before any work is done."""
        if self._needs_answer and example.answer is None:
            raise SproutError(
                f"the reward {self.name} needs the right answer, and {example.source or 'the data'} has none; "
                "name it with --columns prompt=A,completion=B"
            )

    def __call__(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object] | None = None) -> Values:
        try:
            returned = self.compute(attempts, from_trainer or {})
        except Exception as error:
            kind = type(error)
            failing = (attempt for attempt in attempts if self._fails(attempt, from_trainer or {}, kind))
            where = next(failing, None) or f"the batch that starts with {attempts[0]}"
            raise SproutError(
                f"the reward {self.name} failed on {where}: {self.explain(error, attempts[0])}"
            ) from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(attempts):
            description = f"{len(values)} values" if isinstance(values, list | tuple) else _shortened(values)
            raise SproutError(
                f"the reward {self.name} returned {description} for the batch that starts with {attempts[0]}; "
                f"it must return a list of {len(attempts)}, one for each completion"
            )
        return [self._checked(value, attempt) for value, attempt in zip(values, attempts, strict=True)]

    def compute(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object]) -> object:
        return self.function(
            prompts=[attempt.prompt for attempt in attempts],
            completions=[attempt.completion for attempt in attempts],
            completion_ids=[attempt.ids for attempt in attempts],
            answers=[attempt.example.answer for attempt in attempts],
            ended=[attempt.ended for attempt in attempts],
        )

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
        number = float(value) if is_number else math.nan  # type: ignore[arg-type]
        if not math.isfinite(number):
            raise SproutError(
                f"the reward {self.name} returned {_shortened(value)} for {attempt}; "
                "it must give a finite number, or None where it does not apply"
            )
        return number


class _ThinkFormatReward(Reward):
    """TRL's check of the <think> tags. It gets the whole block, whose start a chat template may put in the prompt."""

    def compute(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object]) -> object:
        return self.function(completions=[[message("assistant", attempt.with_reasoning())] for attempt in attempts])


class UserReward(Reward):
    """A user's reward function, which gets the data's own columns, as in TRL."""

    def __init__(self, function: Callable) -> None:
        inner = getattr(function, "func", function)  # unwrap a `partial`
        super().__init__(getattr(inner, "__name__", type(inner).__name__), function)
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(param.kind == param.VAR_KEYWORD for param in parameters)
        variadic = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        self._named = {param.name: param for param in parameters if param.kind not in variadic}

    def require(self, example: Example) -> None:
        if not example.record:
            return
        taken = sorted(example.record.keys() & {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER})
        if taken:
            raise SproutError(f"the column {taken[0]!r} has the name of one of a reward's own arguments; rename it")
        given = {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER, *_columns(example.record)}
        required = [name for name, param in self._named.items() if param.default is param.empty]
        missing = [name for name in required if name not in given]
        if missing:
            raise SproutError(
                f"the reward {self.name} takes {missing[0]!r}, which is no column; it can take "
                + ", ".join([*_ALWAYS_GIVEN, *_columns(example.record)])
            )

    def compute(self, attempts: Sequence[Attempt], from_trainer: Mapping[str, object]) -> object:
        keywords = _trl_keywords(attempts) | _FROM_THE_TRAINER | dict(from_trainer)
        accepted = {name: value for name, value in keywords.items() if self._takes_all or name in self._named}
        result = self.function(**accepted)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result

    def explain(self, error: Exception, attempt: Attempt) -> str:
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        text = super().explain(error, attempt)
        if lines:
            text += f" ({Path(str(file)).name}, line {lines[-1]})"
        if isinstance(error, TypeError | AttributeError):
            form = "strings" if attempt.example.as_text else "lists of messages"
            text += f"; as in TRL, the completions are {form}, like the data's prompts"
        return text


def _trl_keywords(attempts: Sequence[Attempt]) -> Row:
    names = dict.fromkeys(name for attempt in attempts for name in _columns(attempt.example.record))
    return {
        **{name: [attempt.example.record.get(name) for attempt in attempts] for name in names},
        "prompts": [attempt.instruction if attempt.example.as_text else attempt.prompt for attempt in attempts],
        "completions": [attempt.text if attempt.example.as_text else attempt.completion for attempt in attempts],
        "completion_ids": [attempt.ids for attempt in attempts],
    }


def _columns(names: Collection[str]) -> list[str]:
    return [name for name in names if name != "prompt"]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return one lasting event loop, since an async reward's clients are bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="sprout-rewards", daemon=True).start()
    return loop


def _shortened(value: object, limit: int = 50) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def reward_flag(built_in: Sequence[str]) -> dict[str, str]:
    """Return the metadata of the field `reward`, whose help lists the `built_in` names."""
    return {"help": f"module:function, or one of {', '.join(built_in)}. Repeat it for several.", "action": "append"}


@dataclass(kw_only=True)
class RewardOptions:
    """The flags that choose the rewards and their weights."""

    built_in: ClassVar[tuple[str, ...]] = BUILT_IN

    reward: list[str] | None = field(default=None, metadata=reward_flag(built_in))
    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "As in TRL: module.function, or the name of one of its rewards."}
    )
    reward_weights: list[float] | None = field(
        default=None, metadata={"help": "One for each reward, those of --reward_funcs first. By default 1."}
    )

    @property
    def named_rewards(self) -> list[str | Callable]:
        """Return `reward_funcs` and `reward` as one list. From Python, each may hold functions, and needs no list."""
        rewards: list[str | Callable] = []
        for value in (self.reward_funcs, self.reward):
            if isinstance(value, list | tuple):
                rewards.extend(value)
            elif value:
                rewards.append(value)
        return rewards

    def reward_names(self) -> list[str]:
        """Return the names of the rewards, without the folder of any file."""
        names = (reward if isinstance(reward, str) else UserReward(reward).name for reward in self.named_rewards)
        return [name if name.startswith("regex:") else Path(name).name for name in names]

    def load_rewards(self, instructions: Sequence[str], first: Example) -> list[Reward]:
        """Load the named rewards, or else the default ones for these prompts."""
        names = self.named_rewards or self.default_rewards(instructions)
        if not names:
            built_in = ", ".join(self.built_in)
            raise SproutError(f"these prompts need a reward: pass --reward module:function, or one of {built_in}")
        return with_distinct_names([self.as_reward(name, first) for name in names])

    def default_rewards(self, instructions: Sequence[str]) -> list[str | Callable]:
        """Return the rewards to use if none is named."""
        return []

    def as_reward(self, named: str | Callable, first: Example) -> Reward:
        reward = self.load_reward(named) if isinstance(named, str) else UserReward(named)
        if getattr(reward.function, "__module__", "") == "trl.rewards.format_rewards" and reward.name == THINK_FORMAT:
            reward = _ThinkFormatReward(THINK_FORMAT, reward.function)
        reward.require(first)
        return reward

    def weights_for(self, count: int) -> list[float]:
        weights = self.reward_weights or [1.0] * count
        if len(weights) != count or not all(map(math.isfinite, weights)):
            raise SproutError(f"--reward_weights needs {counted(count, 'finite number')}, one for each reward")
        return weights

    def load_reward(self, name: str) -> Reward:
        with as_sprout_error(f"cannot load the reward {name}"):
            if name == "exact_match":
                return Reward(name, exact_match, needs_answer=True)
            if name == "valid_json":
                return Reward(name, valid_json)
            if name.startswith("regex:"):
                return Reward("regex", regex_reward(name.removeprefix("regex:")))
            function = import_reward(name)
            if function is None:
                raise SproutError(f"--reward takes module:function, or one of {', '.join(self.built_in)}; not {name!r}")
            return UserReward(function)


class Rewards:
    """Several rewards with their weights, for scoring outside a trainer."""

    def __init__(self, options: RewardOptions, instructions: Sequence[str], first: Example) -> None:
        self.rewards = options.load_rewards(instructions, first)
        self.weights = options.weights_for(len(self.rewards))

    def __call__(self, attempts: Sequence[Attempt]) -> tuple[Values, dict[str, Values]]:
        """Return each attempt's weighted sum, as TRL computes it, and the values of each reward by name."""
        by_name = {reward.name: reward(attempts) for reward in self.rewards}
        totals: Values = []
        for values in zip(*by_name.values(), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            totals.append(sum(terms) if terms else None)
        return totals, by_name


def with_distinct_names(rewards: list[Reward]) -> list[Reward]:
    """Append its position to a reward whose name is taken, since metrics are logged by name."""
    for index, reward in enumerate(rewards):
        if any(earlier.name == reward.name for earlier in rewards[:index]):
            reward.name += f"_{index + 1}"
    return rewards
