"""GRPO's rollouts through the package's sampler, as TRL's `rollout_func`."""

from typing import cast

import torch
from transformers import PreTrainedModel
from trl import GRPOConfig
from trl.models.utils import disable_gradient_checkpointing

from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling, sample
from sprout_hf.engine.seam import Seam
from sprout_hf.trainers.stock_grpo import GRPOTrainer


def unsampled(trainer: GRPOTrainer) -> str | None:
    """Why the sampler cannot write this trainer's completions, if it cannot."""
    args = cast(GRPOConfig, trainer.args)
    reasons = {
        "tools and environments": trainer.tools or trainer.environment_factories,
        "repetition_penalty": args.repetition_penalty != 1,
        **{name: getattr(args, name) for name in ("min_p", "generation_kwargs", "cache_implementation")},
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def roll_out(seam: Seam, prompts: list, trainer: GRPOTrainer) -> dict[str, list[list[int]] | None]:
    model, checkpointing = cast(PreTrainedModel, trainer.model), cast(dict, trainer.args.gradient_checkpointing_kwargs)
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    most = trainer.max_completion_length or DEFAULT_NEW_TOKENS
    sampling = Sampling(trainer.temperature, max(trainer.top_k or 0, 0), trainer.top_p, most)
    seeds = torch.randint(2**62, (len(prompts),)).tolist()  # from the stream that a checkpoint restores
    with disable_gradient_checkpointing(model, checkpointing), seam.autocast():
        written = sample(
            model, prompt_ids, seeds, sampling, trainer.eos_token_ids, lambda *_: seam.before_micro_batch()
        )
    # As after TRL's `generate`, there are no log-probabilities to correct for: the trained model wrote these.
    return {"prompt_ids": prompt_ids, "completion_ids": [own.tokens for own in written], "logprobs": None}
