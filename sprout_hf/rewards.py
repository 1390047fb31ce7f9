"""Load the reward functions that flags name, and check that they give a finite number or None for each completion."""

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

from sprout_hf.data.answers import as_json, strip_reasoning
from sprout_hf.data.formats import message
from sprout_hf.data.records import Example, Message, Row
from sprout_hf.data.stories import mostly_ask_for_stories, score_story, words_and_sentence
from sprout_hf.display import counted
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
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", _THINK_FORMAT, "get_soft_overlong_punishment")
_REWARD_FOLDERS: set[Path] = set()  # the folders from which reward files have been loaded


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
    """A named reward whose `score` function takes one `Attempt`. Its errors name the row that caused them."""

    def __init__(self, name: str, score: Callable, needs_answer: bool = False) -> None:
        self.name, self.function, self._needs_answer = name, score, needs_answer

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


class UserReward(Reward):
    """A reward function with TRL's signature, which scores a batch of completions."""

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
        if taken := sorted(example.record.keys() & {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER}):
            raise SproutError(f"the column {taken[0]!r} has the name of one of a reward's own arguments; rename it")
        given = {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER, *_columns(example.record)}
        required = [name for name, param in self._named.items() if param.default is param.empty]
        if missing := [name for name in required if name not in given]:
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
        text = super().explain(error, attempt) + (f" ({Path(str(file)).name}, line {lines[-1]})" if lines else "")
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


@dataclass(kw_only=True)
class RewardOptions:
    """The flags that choose the rewards and their weights."""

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
        """Return `reward_funcs` and `reward` as one list. From Python, each may hold functions, and needs no list."""
        given = filter(None, (self.reward_funcs, self.reward))
        return [name for value in given for name in (value if isinstance(value, list | tuple) else [value])]

    def reward_names(self) -> list[str]:
        """Return the names of the rewards, without the folder of any file."""
        names = (reward if isinstance(reward, str) else UserReward(reward).name for reward in self.named_rewards)
        return [name if name.startswith("regex:") else Path(name).name for name in names]

    def load_rewards(self, instructions: Sequence[str], first: Example) -> list[Reward]:
        """Load the named rewards. If none is named and the prompts ask for stories, load the story reward."""
        if not (names := self.named_rewards or ["story"] * mostly_ask_for_stories(instructions)):
            raise SproutError(f"these prompts need a reward: pass --reward module:function, or one of {_BUILT_IN}")
        return with_distinct_names([self.as_reward(name, first) for name in names])

    def as_reward(self, named: str | Callable, first: Example) -> Reward:
        reward = self._load(named) if isinstance(named, str) else UserReward(named)
        if getattr(reward.function, "__module__", "") == "trl.rewards.format_rewards" and reward.name == _THINK_FORMAT:
            check = reward.function
            reward = Reward(_THINK_FORMAT, lambda attempt: check([[message("assistant", attempt.with_reasoning())]])[0])
        reward.require(first)
        return reward

    def weights_for(self, count: int) -> list[float]:
        weights = self.reward_weights or [1.0] * count
        if len(weights) != count or not all(map(math.isfinite, weights)):
            raise SproutError(f"--reward_weights needs {counted(count, 'finite number')}, one for each reward")
        return weights

    def _load(self, name: str) -> Reward:
        with as_sprout_error(f"cannot load the reward {name}"):
            if name == "exact_match":
                return Reward(name, _exact_match, needs_answer=True)
            if name == "valid_json":
                return Reward(name, lambda attempt: as_json(strip_reasoning(attempt.text)) is not None)
            if name.startswith("regex:"):
                pattern = re.compile(name.removeprefix("regex:"))
                return Reward("regex", lambda attempt: pattern.search(strip_reasoning(attempt.text)) is not None)
            return Reward(name, _story) if name == "story" else UserReward(_import(name))


class Rewards:
    """Several rewards with their weights, for scoring outside a trainer."""

    def __init__(self, options: RewardOptions, instructions: Sequence[str], first: Example) -> None:
        self.rewards = options.load_rewards(instructions, first)
        self.weights = options.weights_for(len(self.rewards))

    def __call__(self, attempts: Sequence[Attempt]) -> tuple[Values, dict[str, Values]]:
        """Return each attempt's weighted sum, as TRL computes it, and the values of each reward by name."""
        by_name = {reward.name: reward(attempts) for reward in self.rewards}
        terms = (
            [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            for values in zip(*by_name.values(), strict=True)
        )
        return [sum(weighted) if weighted else None for weighted in terms], by_name


def with_distinct_names(rewards: list[Reward]) -> list[Reward]:
    """Append its position to a reward whose name is taken, since metrics are logged by name."""
    for index, reward in enumerate(rewards):
        if any(earlier.name == reward.name for earlier in rewards[:index]):
            reward.name += f"_{index + 1}"
    return rewards


def _story(attempt: Attempt) -> float:
    return score_story(attempt.text, *words_and_sentence(attempt.instruction), attempt.ended).reward


def _exact_match(attempt: Attempt) -> bool | None:
    return None if attempt.example.answer is None else strip_reasoning(attempt.text) == attempt.example.answer


def _import(name: str) -> Callable:
    if name in _TRL_REWARDS:
        function = getattr(import_module("trl.rewards"), name)
        # A `get_` function builds the reward. It gets the lengths that TRL's own script passes.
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
    """Import `file` by its path, since a library or another reward's file may have the same module name."""
    if getattr(loaded := sys.modules.get(file.stem), "__file__", None) == str(file):
        return cast(ModuleType, loaded)
    # Forget the modules from another reward's folder that would shadow files in this folder.
    for name, module in list(sys.modules.items()):
        if not (file.parent / f"{name}.py").is_file():
            continue
        folder = Path(getattr(module, "__file__", None) or "").parent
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
