"""GRPO's completions: how they are sampled, rewarded, and kept for the log and for a resume."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Self, cast

import torch
import transformers
from datasets import Dataset, IterableDataset
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Sampler
from transformers import PreTrainedModel
from trl import GRPOConfig
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import RepeatSampler

from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.formats import ANSWERS, message
from sprout_hf.data.holdout import seeded_sample
from sprout_hf.data.records import EXAMPLE, SOURCE, Example, Message, Row
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling, sample
from sprout_hf.isolation import overriding
from sprout_hf.loading.models import CausalLM, answer_ends
from sprout_hf.rewards import Attempt, Reward, RewardOptions, Values, with_distinct_names
from sprout_hf.trainers.configs import Metrics
from sprout_hf.trainers.updates import Batch

__all__ = ["GRPOTrainer"]

_SAMPLED_ROWS = 200

ROLLOUTS_FILE = "rollouts_{rank}.safetensors"

with overriding(transformers, is_bitsandbytes_available=lambda: False):
    from trl import GRPOTrainer
    from trl.generation import vllm_generation


def _import_if_available() -> bool:
    if available := transformers.is_bitsandbytes_available():
        vllm_generation.bnb = import_module("bitsandbytes")
    return available


vllm_generation.is_bitsandbytes_available = _import_if_available  # its code for vLLM asks before each use


def sampler_fallback_reason(trainer: GRPOTrainer) -> str | None:
    """Why the sampler cannot write this trainer's completions, if it cannot."""
    args = cast(GRPOConfig, trainer.args)
    reasons = {
        "tools and environments": trainer.tools or trainer.environment_factories,
        "repetition_penalty": args.repetition_penalty != 1,
        **{name: getattr(args, name) for name in ("min_p", "generation_kwargs", "cache_implementation")},
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def roll_out(patch: ForwardPatch, prompts: list, trainer: GRPOTrainer) -> dict[str, list[list[int]] | None]:
    model, checkpointing = cast(PreTrainedModel, trainer.model), cast(dict, trainer.args.gradient_checkpointing_kwargs)
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    most = trainer.max_completion_length or DEFAULT_NEW_TOKENS
    sampling = Sampling(trainer.temperature, max(trainer.top_k or 0, 0), trainer.top_p, most)
    seeds = torch.randint(2**62, (len(prompts),)).tolist()  # from the stream that a checkpoint restores
    with disable_gradient_checkpointing(model, checkpointing), patch.autocast():
        written = sample(
            model, prompt_ids, seeds, sampling, trainer.eos_token_ids, lambda *_: patch.before_micro_batch()
        )
    # As after TRL's `generate`, there are no log-probabilities to correct for: the trained model wrote these.
    return {"prompt_ids": prompt_ids, "completion_ids": [own.tokens for own in written], "logprobs": None}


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
    first = example_of(head[0]) if head else Example()
    named = args.named_rewards or (head and not rewards)
    loaded = (
        args.load_rewards([_messages(row["prompt"], "user")[-1]["content"] for row in head], first) if named else []
    )
    rewards = [own if isinstance(own, str | nn.Module) else args.as_reward(own, first) for own in rewards] + loaded
    args.weights_for(len(rewards))
    with_distinct_names([own for own in rewards if isinstance(own, Reward)])
    return [_InTRLsForm(own, trainer) if isinstance(own, Reward) else own for own in rewards]


def example_of(row: Row) -> Example:
    """Columns that were added to the dataset count too, and rows that TRL prepares have no others."""
    example, columns = Example.of(row), {name: value for name, value in row.items() if name not in (EXAMPLE, SOURCE)}
    if row.get(EXAMPLE):
        return replace(example, record=columns | example.record)
    answer = next((str(row[name]) for name in ANSWERS if row.get(name) is not None), None)
    return Example(columns, isinstance(row["prompt"], str), answer)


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
            attempts.append(Attempt(*turns, ids, ids[-1] in ends, example_of(row), whole))
        return self._reward(attempts, {name: value for name, value in others.items() if name not in columns})


def _messages(value: str | list[Message], role: str) -> list[Message]:
    return [message(role, value)] if isinstance(value, str) else value


@dataclass(frozen=True)
class Group:
    prompt: str | list[Message]
    scored: list[tuple[float, str]]  # each completion that a reward applied to, the best first

    @classmethod
    def all_in(cls, logs: Mapping, weights: list[float], size: int) -> list[Self]:
        """From TRL's table of the latest generation."""
        rewards = torch.tensor([list(values) for values in logs["rewards"].values()], dtype=torch.float64).T
        totals = (rewards * torch.tensor(weights)).nansum(1).masked_fill(rewards.isnan().all(1), math.nan).tolist()
        texts = [own if isinstance(own, str) else own[-1].get("content") or "" for own in logs["completion"]]
        groups = []
        for start in range(0, len(texts), size):
            both = zip(totals[start : start + size], texts[start : start + size], strict=True)
            groups.append(
                cls(logs["prompt"][start], sorted((own for own in both if not math.isnan(own[0])), reverse=True))
            )
        return groups

    @property
    def tied(self) -> bool:
        return len({reward for reward, _ in self.scored}) < 2


@dataclass(frozen=True)
class Generation:
    """As it stood at the end of a step. With `num_iterations`, later steps train on its batches too."""

    micro_steps: int = 0
    batches: list[Batch] | None = None
    metrics: Metrics = field(default_factory=dict)

    def save(self, checkpoint: Path, rank: int) -> None:
        tensors = {
            f"{index}/{name}": value.clone().contiguous()
            for index, batch in enumerate(self.batches or ())
            for name, value in batch.items()
            if isinstance(value, torch.Tensor)
        }
        checkpoint.mkdir(exist_ok=True)
        save_file(tensors, _path(checkpoint, rank), {"state": json.dumps([self.micro_steps, self.metrics])})

    @classmethod
    def load(cls, checkpoint: Path, rank: int, device: torch.device) -> Self:
        if not _path(checkpoint, rank).exists():  # one of TRL's, or one from the Hub
            return cls()
        batches: dict[int, Batch] = defaultdict(dict)
        with safe_open(_path(checkpoint, rank), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                index, _, name = key.partition("/")
                batches[int(index)][name] = file.get_tensor(key).to(device)
            micro_steps, metrics = json.loads(file.metadata()["state"])
        return cls(micro_steps, [batches[index] for index in sorted(batches)] or None, metrics)


class EpochSeeded(Sampler[int]):
    """TRL's sampler draws each epoch's order after the last one's, so a resumed run would repeat the first."""

    def __init__(self, sampler: RepeatSampler, seed: Callable[[], int]) -> None:
        self.sampler, self.seed = sampler, seed

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        if self.sampler.shuffle:
            self.sampler.generator.manual_seed(self.seed())
        yield from self.sampler


def means_of(lines: Iterable[Metrics]) -> Metrics:
    """TRL notes NaN for a reward that applied to no completion."""
    values = defaultdict(list)
    for name, value in (item for line in lines for item in line.items() if not math.isnan(item[1])):
        values[name].append(value)
    return {name: fmean(own) for name, own in values.items()}


def _path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / ROLLOUTS_FILE.format(rank=rank)
