"""What a GRPO recipe keeps of its completions: their groups to read, and their batches to resume from."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils.data import Sampler
from trl.trainer.utils import RepeatSampler

from sprout_hf.data.records import Message
from sprout_hf.trainers.parts import Batch
from sprout_hf.trainers.schedule import Metrics

ROLLOUTS_FILE = "rollouts_{rank}.safetensors"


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
