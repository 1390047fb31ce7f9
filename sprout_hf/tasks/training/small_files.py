"""SFT's defaults for a few rows with short answers. docs/results.md has the runs that they were chosen by."""

import math

import numpy as np
from datasets import Dataset
from peft import PeftModel

from sprout_hf.engine.batching import common_prefix_length
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.tasks.definition.answers import AnswerKind, reference_of
from sprout_hf.tokenization.account import Counts
from sprout_hf.trainers.configs import RecipeConfig

_FEW_ROWS = 1000
_SHORT_ANSWER = 64  # tokens; many passes over longer ones would only memorise them
_STEPS = 180
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 6
_FREE_TEXT_TOKENS = 150_000  # free text gets no more passes than add up to this, since it overfits sooner
_SMALL_BATCH, _LARGE_BATCH, _LARGEST_BATCH = 4, 8, 16
_ROWS_FOR_LARGE_BATCH = 320
_RATE_TIMES_WIDTH = 0.5
_HIGHEST_RATE = 1e-3


def is_small_task(args: RecipeConfig, train: Counts) -> bool:
    has_short_answers = 0 < (train.assistant_tokens or 0) <= _SHORT_ANSWER * train.kept
    return args.method == "sft" and not args.recorded and train.kept < _FEW_ROWS and has_short_answers


def small_task_defaults(
    args: RecipeConfig, rows: Dataset, tokens: Dataset, model: CausalLM, are_tags: bool
) -> dict[str, float | str]:
    """Return the values that suit the training `rows`, for the settings that the user left alone."""
    fitted: dict[str, float | str] = {}
    has_swaps = getattr(args, "swap_values", False)
    overfits_later = has_swaps or getattr(args, "soft_labels", False) or are_tags
    if args.max_steps < 0 and not getattr(args, "packing", False):
        sequences = list(tokens["input_ids"])
        prefix = common_prefix_length(sequences)  # such as a list of tools, which an update computes only once
        own_tokens = max(1, sum(len(sequence) - prefix for sequence in sequences))
        batch_size = args.per_device_train_batch_size
        if args.is_unset("per_device_train_batch_size"):
            batch_size = _SMALL_BATCH  # epochs are counted for this size, so that a larger batch does not add any
            fitted["per_device_train_batch_size"] = _batch_size(len(rows), prefix * len(rows) / own_tokens)
        if args.is_unset("num_train_epochs"):
            steps = math.ceil(len(rows) / (batch_size * args.gradient_accumulation_steps * args.world_size))
            wanted_steps = 2 * _STEPS if overfits_later else _STEPS
            has_more_to_learn = getattr(args, "omit_tools", False) or are_tags
            fewest = _MOST_EPOCHS if has_more_to_learn else _FEWEST_EPOCHS
            epochs = np.clip(math.ceil(wanted_steps / steps), fewest, _MOST_EPOCHS)
            if AnswerKind.of(filter(None, map(reference_of, rows))).name == "text":
                epochs = np.clip(_FREE_TEXT_TOKENS // own_tokens, 1, epochs)
            fitted["num_train_epochs"] = float(epochs)
    if isinstance(model, PeftModel) and args.is_unset("learning_rate"):
        width = model.get_input_embeddings().weight.shape[1]
        rate = np.clip(_RATE_TIMES_WIDTH / width, args.learning_rate, _HIGHEST_RATE)
        fitted["learning_rate"] = float(f"{2 * rate if has_swaps or are_tags else rate:.0e}")
    if overfits_later and args.is_unset("lr_scheduler_type") and args.is_unset("lr_scheduler_kwargs"):
        fitted["lr_scheduler_type"] = "linear"
    return fitted


def _batch_size(rows: int, prefix_length_in_rows: float) -> int:
    """Return 4 for very few rows, and else 8, or 16 if the prefix that they share is longer than eight of them."""
    if rows < _ROWS_FOR_LARGE_BATCH:
        return _SMALL_BATCH
    return _LARGEST_BATCH if prefix_length_in_rows > _LARGE_BATCH else _LARGE_BATCH
