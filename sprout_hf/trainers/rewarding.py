"""A recipe's rewards, as TRL calls them."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import cast

from datasets import Dataset, IterableDataset
from torch import nn

from sprout_hf.data.cases import CASE, SOURCE, Case
from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.messages import message
from sprout_hf.data.records import Message, Row
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.shapes import ANSWERS
from sprout_hf.loading.models import CausalLM, answer_ends
from sprout_hf.rewards.calling import Attempt, Reward, Values
from sprout_hf.rewards.options import RewardOptions, with_distinct_names
from sprout_hf.trainers.stock_grpo import GRPOTrainer

_SAMPLED_ROWS = 200


def recipe_rewards(
    args: RewardOptions, given: object, rows: Dataset | IterableDataset | None, trainer: GRPOTrainer
) -> list:
    """The trainer's `reward_funcs`: those that it was `given`, then those that the flags name."""
    own = [*(given if isinstance(given, list) else [given]), getattr(args, "reward_model_name_or_path", None)]
    rewards = [function for function in own if function]
    if isinstance(rows, Dataset):
        head = list(rows.select(seeded_sample(range(len(rows)), _SAMPLED_ROWS)))
    else:  # a stream has no end to sample up to
        head = list(islice(rows or [], _SAMPLED_ROWS))
    first = case_of(head[0]) if head else Case()
    named = args.named_rewards or (head and not rewards)
    loaded = (
        args.load_rewards([_messages(row["prompt"], "user")[-1]["content"] for row in head], first) if named else []
    )
    rewards = [own if isinstance(own, str | nn.Module) else args.as_reward(own, first) for own in rewards] + loaded
    args.weights_for(len(rewards))
    with_distinct_names([own for own in rewards if isinstance(own, Reward)])
    return [_InTRLsForm(own, trainer) if isinstance(own, Reward) else own for own in rewards]


def case_of(row: Row) -> Case:
    """Columns that were added to the dataset count too, and rows that TRL prepares have no others."""
    case, columns = Case.of(row), {name: value for name, value in row.items() if name not in (CASE, SOURCE)}
    if row.get(CASE):
        return replace(case, record=columns | case.record)
    answer = next((str(row[name]) for name in ANSWERS if row.get(name) is not None), None)
    return Case(columns, isinstance(row["prompt"], str), answer)


class _InTRLsForm:
    def __init__(self, reward: Reward, trainer: GRPOTrainer) -> None:
        self.__name__, self._reward, self._trainer = reward.name, reward, trainer

    def __call__(self, prompts: list, completions: list, completion_ids: list[list[int]], **others: object) -> Values:
        columns = {name: values for name, values in others.items() if isinstance(values, list)}
        trainer, attempts = self._trainer, []
        ends, chat = answer_ends(cast(CausalLM, trainer.model), trainer._tokenizer), ChatFormat(trainer._tokenizer)
        for index, (prompt, completion, ids) in enumerate(zip(prompts, completions, completion_ids, strict=True)):
            row = {"prompt": prompt} | {name: values[index] for name, values in columns.items()}
            settings = cast(dict, trainer.chat_template_kwargs) | (row.get("chat_template_kwargs") or {})
            whole = partial(chat.with_reasoning, prompt, row | {"chat_template_kwargs": settings}, ids)
            turns = _messages(prompt, "user"), _messages(completion, "assistant")
            attempts.append(Attempt(*turns, ids, ids[-1] in ends, case_of(row), whole))
        return self._reward(attempts, {name: value for name, value in others.items() if name not in columns})


def _messages(value: str | list[Message], role: str) -> list[Message]:
    return [message(role, value)] if isinstance(value, str) else value
