"""GRPO's completions: how they are sampled, rewarded, and kept for the log and for a resume."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling, sample
from sprout_hf.loading.inspection import CausalLM, answer_end_tokens
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import EXAMPLE_COLUMN, SOURCE_COLUMN, Message, Row, message
from sprout_hf.trainers.configs import ROLLOUTS_FILE, Metrics
from sprout_hf.trainers.micro_batches import Batch
from sprout_hf.trainers.rewards import Attempt, Reward, RewardOptions, Values, with_distinct_names
from sprout_hf.utils.isolation import hiding_bitsandbytes
from sprout_hf.utils.sampling import seeded_sample

# Import `GRPOTrainer` without bitsandbytes, whose import on some CPUs asks the Hub for a kernel.
with hiding_bitsandbytes(transformers):
    from trl import GRPOTrainer
    from trl.generation import vllm_generation

_SAMPLED_ROWS = 200  # how many rows are read to choose a default reward


def _import_bitsandbytes() -> bool:
    available = transformers.is_bitsandbytes_available()
    if available:
        vllm_generation.bnb = import_module("bitsandbytes")
    return available


vllm_generation.is_bitsandbytes_available = _import_bitsandbytes  # TRL's vLLM code calls this before each use


def sampler_fallback_reason(trainer: GRPOTrainer) -> str | None:
    """Return the first setting of this trainer that the package's sampler does not support, if there is one."""
    args = cast(GRPOConfig, trainer.args)
    reasons = {
        "tools and environments": trainer.tools or trainer.environment_factories,
        "repetition_penalty": args.repetition_penalty != 1,
        **{name: getattr(args, name) for name in ("min_p", "generation_kwargs", "cache_implementation")},
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def roll_out(patch: ForwardPatch, prompts: list, trainer: GRPOTrainer) -> dict[str, list[list[int]] | None]:
    """Sample a completion for each prompt with the package's sampler. This is the trainer's `rollout_func`."""
    model = cast(PreTrainedModel, trainer.model)
    checkpointing = cast(dict, trainer.args.gradient_checkpointing_kwargs)
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    max_new_tokens = trainer.max_completion_length or DEFAULT_NEW_TOKENS
    sampling = Sampling(
        trainer.temperature, max(trainer.top_k or 0, 0), trainer.top_p, max_new_tokens, repetition_penalty=1
    )
    seeds = torch.randint(2**62, (len(prompts),)).tolist()  # drawn from the RNG that a checkpoint restores
    with disable_gradient_checkpointing(model, checkpointing), patch.autocast():
        outputs = sample(
            model, prompt_ids, seeds, sampling, trainer.eos_token_ids, lambda *_: patch.before_micro_batch()
        )
    # As with TRL's `generate`, the policy itself sampled these, so no log-probabilities are needed to correct them.
    return {"prompt_ids": prompt_ids, "completion_ids": [output.tokens for output in outputs], "logprobs": None}


def recipe_rewards(
    args: RewardOptions,
    given: object,
    rows: Dataset | IterableDataset | None,
    answer_columns: Sequence[str],
    trainer: GRPOTrainer,
) -> list:
    """Return the trainer's `reward_funcs`: those that it was `given`, then those that the flags name."""
    if isinstance(rows, Dataset):
        head = list(rows.select(seeded_sample(range(len(rows)), _SAMPLED_ROWS)))
    else:  # a stream has no length, so take its first rows
        head = list(islice(rows or [], _SAMPLED_ROWS))
    first = example_of(head[0], answer_columns) if head else Example()

    functions = given if isinstance(given, list) else [given]
    rewards: list = []
    for reward in (*functions, getattr(args, "reward_model_name_or_path", None)):
        if reward:
            is_model = isinstance(reward, str | nn.Module)  # TRL loads and runs a reward model itself
            rewards.append(reward if is_model else args.as_reward(reward, first))
    if args.named_rewards or (head and not rewards):
        instructions = [_messages(row["prompt"], "user")[-1]["content"] for row in head]
        rewards += args.load_rewards(instructions, first)
    args.weights_for(len(rewards))  # called only to check the weights
    with_distinct_names([reward for reward in rewards if isinstance(reward, Reward)])
    return [
        _TRLRewardFunc(reward, answer_columns, trainer) if isinstance(reward, Reward) else reward for reward in rewards
    ]


def example_of(row: Row, answer_columns: Sequence[str]) -> Example:
    """Return a row's `Example`, with any columns added since. A row that TRL prepares has only its columns."""
    example = Example.of(row)
    columns = {name: value for name, value in row.items() if name not in (EXAMPLE_COLUMN, SOURCE_COLUMN)}
    if row.get(EXAMPLE_COLUMN):
        return replace(example, record=columns | example.record)
    answer = next((str(row[name]) for name in answer_columns if row.get(name) is not None), None)
    return Example(columns, isinstance(row["prompt"], str), answer)


class _TRLRewardFunc:
    """Wraps a `Reward` in the signature with which TRL calls a reward function."""

    def __init__(self, reward: Reward, answer_columns: Sequence[str], trainer: GRPOTrainer) -> None:
        self.__name__ = reward.name
        self._reward = reward
        self._answer_columns = answer_columns
        self._trainer = trainer

    def __call__(self, prompts: list, completions: list, completion_ids: list[list[int]], **kwargs: object) -> Values:
        columns = {name: values for name, values in kwargs.items() if isinstance(values, list)}
        trainer, attempts = self._trainer, []
        end_ids = answer_end_tokens(cast(CausalLM, trainer.model), trainer._tokenizer)
        chat = ChatFormat(trainer._tokenizer)
        for index, (prompt, completion, ids) in enumerate(zip(prompts, completions, completion_ids, strict=True)):
            row = {"prompt": prompt} | {name: values[index] for name, values in columns.items()}
            settings = cast(dict, trainer.chat_template_kwargs) | (row.get("chat_template_kwargs") or {})
            with_reasoning = partial(chat.with_reasoning, prompt, row | {"chat_template_kwargs": settings}, ids)
            attempt = Attempt(
                prompt=_messages(prompt, "user"),
                completion=_messages(completion, "assistant"),
                ids=ids,
                ended=ids[-1] in end_ids,
                example=example_of(row, self._answer_columns),
                with_reasoning=with_reasoning,
            )
            attempts.append(attempt)
        return self._reward(attempts, {name: value for name, value in kwargs.items() if name not in columns})


def _messages(value: str | list[Message], role: str) -> list[Message]:
    return [message(role, value)] if isinstance(value, str) else value


@dataclass(frozen=True)
class Group:
    """A prompt with its completions and their rewards, as the log shows them."""

    prompt: str | list[Message]
    scored: list[tuple[float, str]]  # (reward, text) of each completion that has a reward, the best first

    @classmethod
    def all_in(cls, logs: Mapping, weights: list[float], size: int) -> list[Self]:
        """Return the groups of the latest generation, from the table that TRL keeps for its log."""
        rewards = torch.tensor([list(values) for values in logs["rewards"].values()], dtype=torch.float64).T
        totals = (rewards * torch.tensor(weights)).nansum(1)
        totals[rewards.isnan().all(1)] = math.nan  # no reward applied to these completions
        texts = [_messages(completion, "assistant")[-1].get("content") or "" for completion in logs["completion"]]
        groups = []
        for start in range(0, len(texts), size):
            pairs = zip(totals[start : start + size].tolist(), texts[start : start + size], strict=True)
            scored = [(total, text) for total, text in pairs if not math.isnan(total)]
            groups.append(cls(logs["prompt"][start], sorted(scored, reverse=True)))
        return groups

    @property
    def tied(self) -> bool:
        return len({reward for reward, _ in self.scored}) < 2


@dataclass(frozen=True)
class Generation:
    """TRL's buffered completions at the end of a step. A checkpoint saves them, since later steps may reuse them."""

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
        metadata = {"state": json.dumps([self.micro_steps, self.metrics])}
        save_file(tensors, checkpoint / ROLLOUTS_FILE.format(rank=rank), metadata)

    @classmethod
    def load(cls, checkpoint: Path, rank: int, device: torch.device) -> Self:
        path = checkpoint / ROLLOUTS_FILE.format(rank=rank)
        if not path.exists():  # the checkpoint was written by TRL, or came from the Hub
            return cls()
        batches: dict[int, Batch] = defaultdict(dict)
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                index, _, name = key.partition("/")
                batches[int(index)][name] = file.get_tensor(key).to(device)
            micro_steps, metrics = json.loads(file.metadata()["state"])
        return cls(micro_steps, [batches[index] for index in sorted(batches)] or None, metrics)


class EpochSeededSampler(Sampler[int]):
    """Reseeds TRL's sampler for each epoch. Otherwise a resumed run would repeat the first epoch's order."""

    def __init__(self, sampler: RepeatSampler, seed: Callable[[], int]) -> None:
        self.sampler, self.seed = sampler, seed

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        if self.sampler.shuffle:
            self.sampler.generator.manual_seed(self.seed())
        yield from self.sampler


def mean_metrics(lines: Iterable[Metrics]) -> Metrics:
    """Average each metric over `lines`, skipping the NaN that TRL logs for a reward that applied to no completion."""
    values = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if not math.isnan(value):
                values[name].append(value)
    return {name: fmean(series) for name, series in values.items()}
