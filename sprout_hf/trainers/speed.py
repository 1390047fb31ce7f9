"""Attach the engine to one of TRL's trainers."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel, Trainer
from trl import DPOTrainer, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from sprout_hf.data.encoding import IGNORE
from sprout_hf.engine import forward
from sprout_hf.engine.attention import unsupported
from sprout_hf.engine.head import Head
from sprout_hf.engine.seam import Seam
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import without_peft
from sprout_hf.trainers.experimental import ORPOTrainer

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_ROUNDING = 3e-7  # of a float32 sum of log-probabilities

# What each trainer reads besides the log-probabilities. By name, since importing some of them takes seconds.
_METRICS = {
    "SFTTrainer": ("entropy", "is_top1"),
    "DPOTrainer": ("entropy", "is_top1", "mean_logits"),
    "KTOTrainer": ("entropy", "mean_logits"),
    "GRPOTrainer": ("entropy",),
    "RLOOTrainer": ("entropy",),
    "ORPOTrainer": ("mean_logits",),
}
_UNCOVERED_SETTINGS = (
    "neftune_noise_alpha",  # its noise depends on the padded length
    "torch_compile",
    "use_liger_kernel",
    "activation_offloading",
    "cast_lm_head_to_fp32",
    "entropy_coef",
    "use_adaptive_entropy",
)


def speed_up(trainer: AnyTrainer, micro_batch_tokens: int | None = None) -> AnyTrainer:
    """Make TRL's SFT, DPO, ORPO, KTO, GRPO or RLOO trainer faster, with the same losses, and return it.

    Its model then runs without padding, about `micro_batch_tokens` at a time. A set-up that this does not cover is
    left as it is, with one warning.
    """
    if not isinstance(trainer, Trainer):
        raise SproutError(f"speed_up takes a trainer that is already built, not {type(trainer).__name__}")
    if micro_batch_tokens is not None and micro_batch_tokens < 1:
        raise SproutError(f"micro_batch_tokens must be above 0, not {micro_batch_tokens}")
    if (seam := getattr(trainer, "seam", None)) is None:
        attach_seam(trainer, micro_batch_tokens)
    elif micro_batch_tokens:
        seam.head = replace(seam.head, chunk_tokens=micro_batch_tokens)
    return trainer


def attach_seam(trainer: Any, micro_batch_tokens: int | None, even_if_uncovered: bool = False) -> None:
    """Sets `trainer.seam`."""
    family = next((cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), "")
    metrics = _METRICS.get(family, ()) + ("log_sum_sq_probs",) * getattr(trainer, "use_weighting", False)
    tokens = micro_batch_tokens or (
        forward.micro_batch_tokens(trainer.model, training=True) if family in _METRICS else 1
    )
    head = Head(tokens, getattr(trainer, "temperature", 1.0), metrics)
    trainer.seam = seam = Seam(head, trainer.accelerator.autocast)
    if reason := _uncovered(trainer) if family in _METRICS else type(trainer).__name__:
        seam.step_aside(reason)
        if not even_if_uncovered:
            return
    if family == "ORPOTrainer":  # it alone asks its model for logits
        add_fused_lm_head(without_peft(trainer.model), outputs=("log_probs", *metrics))
        if not overrides_orpo(trainer):
            trainer.concatenated_forward = partial(fused_concatenated_forward, trainer)
    if getattr(type(trainer), "_compute_loss", None) is DPOTrainer._compute_loss:
        trainer._compute_loss = partial(_dpo_loss_with_ties, trainer)
    if type(trainer).compute_loss is SFTTrainer.compute_loss and not trainer.args.fp16:  # fp16 scales the loss first
        seam.slopes = _dft_slopes if trainer.args.loss_type == "dft" else weights_as_slopes
    for model in (without_peft(trainer.model), getattr(trainer, "ref_model", None)):
        if isinstance(model, PreTrainedModel):
            seam.attach(model)


def _dpo_loss_with_ties(trainer: DPOTrainer, model: torch.nn.Module, *args: object, **kwargs: object) -> object:
    """A policy that still is its reference wins no pair, though their scores may come from kernels that round apart."""
    loss = type(trainer)._compute_loss(trainer, model, *args, **kwargs)
    logged = trainer._metrics["train" if model.training else "eval"]
    rounding = _ROUNDING * trainer.beta * abs(logged["logps/chosen"][-1] + logged["logps/rejected"][-1])
    if abs(logged["rewards/chosen"][-1]) + abs(logged["rewards/rejected"][-1]) < rounding:
        logged["rewards/accuracies"][-1] = 0.0
    return loss


def weights_as_slopes(log_probs: Tensor, weights: Tensor) -> Tensor:
    return weights / 1024  # any factor would do; a power of two rounds nothing


def _dft_slopes(log_probs: Tensor, weights: Tensor) -> Tensor:
    return weights_as_slopes(log_probs, weights) * log_probs.exp()


def _uncovered(trainer: Any) -> str | None:
    args, model = trainer.args, trainer.model
    adapters = model.peft_config.values() if isinstance(model, PeftModel) else []
    reasons = {
        **{name: getattr(args, name, None) for name in _UNCOVERED_SETTINGS},
        "a sharded model": trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config,
        "a model on several devices": len({parameter.device for parameter in model.parameters()}) > 1,
        "DataParallel": args.n_gpu > 1,
        "model_init": trainer.model_init,
        "an ORPO trainer with its own forward pass": isinstance(trainer, ORPOTrainer) and overrides_orpo(trainer),
        "reentrant checkpointing": args.activation_checkpointing
        and (args.activation_checkpointing_kwargs or {}).get("use_reentrant"),
        "adapters other than plain LoRA": not all(
            isinstance(own, LoraConfig) and not own.alora_invocation_tokens and not own.target_parameters
            for own in adapters
        ),
        "an adapter on the head": isinstance(model.get_output_embeddings(), BaseTunerLayer),
        # They would run once for each micro-batch, and again for the sum.
        "hooks on gradients": any(parameter._backward_hooks for parameter in model.parameters()),
    }
    models = [own for own in (model, getattr(trainer, "ref_model", None)) if own is not None]
    return next((reason for reason, holds in reasons.items() if holds), None) or next(
        filter(None, map(unsupported, models)), None
    )


def overrides_orpo(trainer: object) -> bool:
    """Whether the user has replaced a method that `fused_concatenated_forward` would pass over."""
    names = ("concatenated_forward", "get_batch_logps")
    methods = ((getattr(trainer, name), getattr(ORPOTrainer, name)) for name in names)
    return any(getattr(method, "__func__", method) is not trls for method, trls in methods)


def fused_concatenated_forward(trainer: ORPOTrainer, model: torch.nn.Module, batch: dict) -> tuple[Tensor, ...]:
    """ORPO's `concatenated_forward` through the seam. In place of logits, which ORPO only averages, it gives means."""
    answer_only = getattr(trainer.args, "completion_only_loss", False)  # TRL's own config has no such setting
    joined = trainer.concatenated_inputs(batch, padding_value=trainer.padding_value, device=trainer.accelerator.device)
    ids, mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    scored = labels if answer_only else ids.masked_fill(mask == 0, IGNORE)
    output = model(input_ids=ids, attention_mask=mask, labels=scored, fused_lm_head=True)
    in_answer, pairs = labels[:, 1:] != IGNORE, len(ids) // 2
    means = (output.log_probs * in_answer).sum(1) / in_answer.sum(1)
    if answer_only:
        nll, means = -means[:pairs].mean(), means.clamp(max=-1e-6)  # a memorised answer has infinite odds
    else:
        nll = -output.log_probs[:pairs].sum() / output.label_mask[:pairs].sum()
    logits = (own[where] for own, where in zip(output.mean_logits.chunk(2), output.label_mask.chunk(2), strict=True))
    return *means.chunk(2), *logits, nll, output.aux_loss
