"""Call a reward, and hold it to one finite number for each answer."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Thread

from sprout_hf.data.cases import Case
from sprout_hf.data.records import Message, Row
from sprout_hf.errors import SproutError, first_line

Values = list[float | None]  # None where the reward does not apply

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_FROM_THE_TRAINER = {
    "trainer_state": None,
    "log_metric": lambda name, value: None,
    "log_extra": lambda name, values: None,
}


@dataclass(frozen=True)
class Attempt:
    """One answer to one prompt."""

    prompt: list[Message]
    completion: list[Message]
    ids: list[int]
    ended: bool
    case: Case
    with_reasoning: Callable[[], str]  # the answer with its <think> block whole, which `completion` may have lost

    @property
    def instruction(self) -> str:
        return self.prompt[-1]["content"]

    @property
    def text(self) -> str:
        return self.completion[-1].get("content") or ""

    def __str__(self) -> str:
        return f"{self.case.source or 'the row'} ({_shortened(self.instruction)} answered with {_shortened(self.text)})"


class Reward:
    """`score` takes one `Attempt`."""

    def __init__(self, name: str, score: Callable, needs_answer: bool = False) -> None:
        self.name, self.function, self._needs_answer = name, score, needs_answer

    def require(self, case: Case) -> None:
        """Refuse data that it could not score, before any work is done."""
        if self._needs_answer and case.answer is None:
            raise SproutError(
                f"the reward {self.name} needs the right answer, and {case.source or 'the data'} has none; "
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

    def require(self, case: Case) -> None:
        if not case.record:
            return
        if taken := sorted(case.record.keys() & {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER}):
            raise SproutError(f"the column {taken[0]!r} has the name of one of a reward's own arguments; rename it")
        given = {*_ALWAYS_GIVEN, *_FROM_THE_TRAINER, *_columns(case.record)}
        if missing := [name for name, own in self._named.items() if own.default is own.empty and name not in given]:
            raise SproutError(
                f"the reward {self.name} takes {missing[0]!r}, which is no column; it can take "
                + ", ".join([*_ALWAYS_GIVEN, *_columns(case.record)])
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
            form = "strings" if attempt.case.as_text else "lists of messages"
            text += f"; as in TRL, the completions are {form}, like the data's prompts"
        return text


def _trl_keywords(attempts: Sequence[Attempt]) -> Row:
    names = dict.fromkeys(name for own in attempts for name in _columns(own.case.record))
    return {
        **{name: [own.case.record.get(name) for own in attempts] for name in names},
        "prompts": [own.instruction if own.case.as_text else own.prompt for own in attempts],
        "completions": [own.text if own.case.as_text else own.completion for own in attempts],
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
