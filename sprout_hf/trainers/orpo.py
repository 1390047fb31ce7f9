"""Odds-ratio preference optimization."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

from datasets import Dataset

from sprout_hf.errors import SproutError
from sprout_hf.overriding import overriding
from sprout_hf.trainers.base import Given, SproutTrainer
from sprout_hf.trainers.experimental import ORPOTrainer
from sprout_hf.trainers.methods import ORPORecipeConfig
from sprout_hf.trainers.parts import Batch
from sprout_hf.trainers.schedule import Metrics
from sprout_hf.trainers.speed import fused_concatenated_forward, overrides_orpo


class SproutORPOTrainer(SproutTrainer, ORPOTrainer):
    """TRL's `ORPOTrainer`, faster. It takes the same arguments, and with `ORPOArguments` also a `replay_dataset`."""

    token_columns = ("chosen_input_ids", "rejected_input_ids")
    args: ORPORecipeConfig

    def __init__(self, *positional: object, **keywords: object) -> None:
        super().__init__(*positional, **keywords)
        if self.as_recipe and self.args.completion_only_loss:
            if overrides_orpo(type(self)):
                raise SproutError(
                    f"{type(self).__name__} has its own forward pass, which decides what the likelihood covers; "
                    "pass --completion_only_loss false"
                )
            self.concatenated_forward = partial(fused_concatenated_forward, self, answer_only=True)  # type: ignore[assignment]

    @contextmanager
    def setting_up(self, args: ORPORecipeConfig, given: Given) -> Iterator[None]:  # type: ignore[override]
        if (tokenizer := given.get("processing_class")) is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        args.remove_unused_columns = False  # as TRL would set it, with a warning
        # TRL tokenizes inside its constructor, so there it gets one row in place of the real ones.
        real = {
            name: given[name] for name in ("train_dataset", "eval_dataset") if self.tokenizes(args, given.get(name))
        }
        given |= dict.fromkeys(real, Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]))
        with overriding(args, max_length=self._context if real else args.max_length or self._context):
            yield
        for name, rows in real.items():
            setattr(self, name, self.tokenizing(args, self.processing_class)(rows, training=name == "train_dataset"))

    def model_inputs(self, batch: Batch) -> Batch:
        joined = self.concatenated_inputs(cast(dict, batch), padding_value=self.padding_value)
        return {name: joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels")}

    def take_metrics(self) -> Metrics:
        metrics = {name: values[-1] for name, values in self._stored_metrics["train"].items()}
        self._stored_metrics.clear()
        return metrics
