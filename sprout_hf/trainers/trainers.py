"""TRL's trainers on the fast path. Each one adds only its loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import logsigmoid
from trl import DPOTrainer, SFTTrainer

from sprout_hf.trainers.batches import Item, Totals, read_items
from sprout_hf.trainers.configs import ORPOTrainer
from sprout_hf.trainers.fast_path import FastPath, Scores

_REWARD_FIGURES = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
_REFERENCE_ROWS = 2048  # read at a time


class SproutSFTTrainer(FastPath, SFTTrainer):
    """The mean loss over the scored tokens of the whole update."""

    placeholder_row = {"input_ids": [0, 0], "labels": [0, 0]}

    def __init__(self, model: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        # TRL would check the template for a mask that `load_examples` has already made without it.
        every_turn, args.assistant_only_loss = args.assistant_only_loss, False
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(model, args, *more, **kwargs)
        args.assistant_only_loss = every_turn

    def losses(self, items: Sequence[Item], scores: Scores, totals: Totals, split: str) -> dict[str, Tensor]:
        return {"loss": _likelihood_loss(items, scores, totals)}


class SproutDPOTrainer(FastPath, DPOTrainer):
    """DPO against the starting model, whose log-probabilities are computed once, so no second model is kept."""

    placeholder_row = {"prompt_ids": [0], "chosen_ids": [0], "rejected_ids": [0]}
    figure_names = (*FastPath.figure_names, *_REWARD_FIGURES, "logps/accuracies")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.model, PeftModel) and "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")  # TRL's frozen copy, which would be saved too
        if getattr(self.model, "is_loaded_in_8bit", False):
            # 8-bit products pick their outliers by batch, so a pair matches its reference only when it runs alone.
            self.micro_batch_tokens = 1
        self.reference: dict[str, Tensor] = {}

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.compute_reference()  # before a checkpoint replaces the starting weights
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict:
        self.compute_reference()
        return super().evaluate(*args, **kwargs)

    @torch.no_grad()
    def compute_reference(self) -> None:
        for split, dataset in (("train", self.train_dataset), ("eval", self.eval_dataset)):
            if dataset is None or split in self.reference:
                continue
            table = torch.zeros(len(dataset), 2, device=self.args.device)

            def record(batch: list[Item], scores: Scores, counts: bool, table: Tensor = table) -> None:
                if counts:
                    table[[item.index for item in batch]] = _sums(scores)

            self.model.eval()
            for module in self.model.modules():
                if type(module).__name__ == "Linear8bitLt":  # on a CPU it uses another product while training
                    module.training = split == "train"
            with self.lanes(), self.accelerator.autocast():
                for first in range(0, len(dataset), _REFERENCE_ROWS):
                    items = read_items(dataset, range(first, min(first + _REFERENCE_ROWS, len(dataset))))
                    self.map_scores(self.model, items, record, f"Reference, from pair {first:,} of {len(dataset):,}")
            self.reference[split] = self.accelerator.reduce(table, "sum")

    def losses(self, items: Sequence[Item], scores: Scores, totals: Totals, split: str) -> dict[str, Tensor]:
        logprobs = _sums(scores)
        ratios = logprobs - self.reference[split][[item.index for item in items]]
        margins = self.beta * (ratios[:, 0] - ratios[:, 1])
        loss = logprobs.new_zeros(())
        for name, weight in zip(self.loss_types, self.loss_weights, strict=True):
            if name == "sigmoid":
                term = -logsigmoid(margins).sum() / totals.rows
            elif name == "hinge":
                term = torch.relu(1 - margins).sum() / totals.rows
            elif name == "ipo":
                means = ratios / _lengths(scores)
                term = (means[:, 0] - means[:, 1] - 1 / (2 * self.beta)).square().sum() / totals.rows
            else:  # sft
                term = _likelihood_loss(items, scores, totals)
            loss = loss + weight * term
        # The rewards' accuracy has no meaning at step 0, where all are zero. This one does.
        likelier = (logprobs[:, 0] > logprobs[:, 1]).sum() / totals.rows
        return {"loss": loss, "logps/accuracies": likelier, **_reward_figures(self.beta * ratios, totals)}


class SproutORPOTrainer(FastPath, ORPOTrainer):
    """ORPO as in its paper, with both terms on the answer alone. TRL's likelihood term includes the prompt."""

    placeholder_row = {"prompt": "", "chosen": "", "rejected": ""}
    figure_names = (*FastPath.figure_names, *_REWARD_FIGURES, "nll_loss")

    def __init__(self, model: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        limit, args.max_length = args.max_length, args.max_length or 2  # TRL warns of a default that is not used
        super().__init__(model, args, *more, **kwargs)
        args.max_length = limit

    def tokenize_row(self, feature: dict, *args: Any) -> dict:
        return {"chosen_labels": [0], "rejected_labels": [0]}

    def losses(self, items: Sequence[Item], scores: Scores, totals: Totals, split: str) -> dict[str, Tensor]:
        means = _sums(scores) / _lengths(scores)
        below_one = means.clamp(max=-1e-6)  # a memorised answer has infinite odds
        odds_terms = self.odds_ratio_loss(below_one[:, 0], below_one[:, 1])[0]
        nll = -means[:, 0].sum() / totals.rows
        loss = nll - odds_terms.sum() / totals.rows
        return {"loss": loss, "nll_loss": nll, **_reward_figures(self.beta * means, totals)}


def _likelihood_loss(items: Sequence[Item], scores: Scores, totals: Totals) -> Tensor:
    """The weighted loss on each item's first answer, which in a pair is the chosen one."""
    logprobs = torch.cat([score[0] for score in scores])
    weights = torch.from_numpy(np.concatenate([item.documents[0].weights for item in items]))
    return -(logprobs * weights.to(logprobs.device)).sum() / totals.weight


def _sums(scores: Scores) -> Tensor:
    """`(pairs, 2)`: the log-probabilities of the chosen and the rejected answers."""
    return torch.stack([side.sum() for pair in scores for side in pair]).view(-1, 2)


def _lengths(scores: Scores) -> Tensor:
    return scores[0][0].new_tensor([[len(side) for side in pair] for pair in scores])


def _reward_figures(rewards: Tensor, totals: Totals) -> dict[str, Tensor]:
    chosen, rejected = rewards.detach().unbind(1)
    figures = (chosen, rejected, chosen - rejected, chosen > rejected)
    return {name: figure.sum() / totals.rows for name, figure in zip(_REWARD_FIGURES, figures, strict=True)}


TRAINERS = {"pretrain": SproutSFTTrainer, "sft": SproutSFTTrainer, "dpo": SproutDPOTrainer, "orpo": SproutORPOTrainer}
