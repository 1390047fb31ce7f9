"""The row order of a run that began under the first release. `data/version_1.py` keeps its rows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from torch.utils.data import Sampler

from sprout_hf.overriding import overriding
from sprout_hf.trainers.base import SproutTrainer, data_seed


def keeping_row_order(trainer: SproutTrainer) -> AbstractContextManager:
    if not trainer.args.origin.version_1:
        return nullcontext()
    return overriding(trainer, _get_train_sampler=lambda dataset: _RowOrder(trainer))


class _RowOrder(Sampler[int]):
    def __init__(self, trainer: SproutTrainer) -> None:
        self.trainer = trainer

    def __len__(self) -> int:
        return len(self.trainer.train_dataset)

    def __iter__(self) -> Iterator[int]:
        seeds = [data_seed(self.trainer.args), int(self.trainer.state.epoch or 0)]
        yield from np.random.default_rng(seeds).permutation(len(self)).tolist()
