"""A recipe's rewards, as TRL calls them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice

from datasets import Dataset, IterableDataset
from torch import nn

from sprout_hf.data.cases import CASE, SOURCE, Case
from sprout_hf.data.messages import message
from sprout_hf.data.records import Message, Row
from sprout_hf.data.shapes import ANSWERS
from sprout_hf.rewards.calling import Attempt, Reward, Values
from sprout_hf.trainers.methods import GRPORecipeConfig

_TELLING_ROWS = 50


def recipe_rewards(
    args: GRPORecipeConfig, given: object, rows: Dataset | IterableDataset | None, ends: Callable[[], Collection[int]]
) -> list:
    """The trainer's `reward_funcs`: those that it was `given`, then those that the flags name."""
    own = [*(given if isinstance(given, list) else [given]), args.reward_model_name_or_path]
    head, rewards = list(islice(rows or [], _TELLING_ROWS)), [function for function in own if function]
    first = case_of(head[0]) if head else Case()
    named = args.named_rewards or (head and not rewards)
    loaded = (
        args.load_rewards([_messages(row["prompt"], "user")[-1]["content"] for row in head], first) if named else []
    )
    rewards = [own if isinstance(own, str | nn.Module) else args.as_reward(own, first) for own in rewards] + loaded
    args.weights_for(len(rewards))
    return [_InTRLsForm(own, ends) if isinstance(own, Reward) else own for own in rewards]


def case_of(row: Row) -> Case:
    """Columns that were added to the dataset count too, and rows that TRL prepares have no others."""
    case, columns = Case.of(row), {name: value for name, value in row.items() if name not in (CASE, SOURCE)}
    if row.get(CASE):
        return replace(case, record=columns | case.record)
    answer = next((str(row[name]) for name in ANSWERS if row.get(name) is not None), None)
    return Case(columns, isinstance(row["prompt"], str), answer)


class _InTRLsForm:
    def __init__(self, reward: Reward, ends: Callable[[], Collection[int]]) -> None:
        self.__name__, self._reward, self._ends = reward.name, reward, ends

    def __call__(self, prompts: list, completions: list, completion_ids: list[list[int]], **others: object) -> Values:
        columns = {name: values for name, values in others.items() if isinstance(values, list)}
        attempts, ends = [], self._ends()
        for index, (prompt, completion, ids) in enumerate(zip(prompts, completions, completion_ids, strict=True)):
            case = case_of({"prompt": prompt} | {name: values[index] for name, values in columns.items()})
            attempts.append(
                Attempt(_messages(prompt, "user"), _messages(completion, "assistant"), ids, ids[-1] in ends, case)
            )
        return self._reward(attempts, {name: value for name, value in others.items() if name not in columns})


def _messages(value: str | list[Message], role: str) -> list[Message]:
    return [message(role, value)] if isinstance(value, str) else value
