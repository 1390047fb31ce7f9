"""Defaults for a few hundred rows with short answers, where the usual ones take too few and too small steps."""

import math

import numpy as np
from peft import PeftModel

from sprout_hf.data.tally import Tally
from sprout_hf.loading.models import CausalLM
from sprout_hf.trainers.configs import RecipeConfig

_FEW_ROWS = 1000
_SHORT_ANSWER = 64  # tokens; many passes over longer ones would only memorise them
_BATCH_SIZE = 4
_STEPS = 180
_MOST_EPOCHS = 6
_RATE_TIMES_WIDTH = 0.5
_HIGHEST_RATE = 1e-3


def fit_to_data(args: RecipeConfig, train: Tally, model: CausalLM) -> str | None:
    """Change the settings that the user left alone, and say which."""
    short = 0 < (train.assistant_tokens or 0) <= _SHORT_ANSWER * train.kept
    if args.method != "sft" or args.recorded or train.kept >= _FEW_ROWS or not short:
        return None
    fitted: dict[str, float] = {}
    if args.max_steps < 0 and not getattr(args, "packing", False):
        if args.is_unset("per_device_train_batch_size"):
            fitted["per_device_train_batch_size"] = args.per_device_train_batch_size = _BATCH_SIZE
        if args.is_unset("num_train_epochs"):
            epochs = math.ceil(_STEPS / math.ceil(train.kept / args.rows_per_update))
            fitted["num_train_epochs"] = args.num_train_epochs = float(np.clip(epochs, 3, _MOST_EPOCHS))
    if isinstance(model, PeftModel) and args.is_unset("learning_rate"):
        rate = np.clip(
            _RATE_TIMES_WIDTH / model.get_input_embeddings().weight.shape[1], args.learning_rate, _HIGHEST_RATE
        )
        fitted["learning_rate"] = args.learning_rate = float(f"{rate:.0e}")
    flags = " ".join(f"--{name} {value:g}" for name, value in fitted.items())
    return f"for few rows with short answers, the defaults are {flags}" if fitted else None
