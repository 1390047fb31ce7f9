"""`speed_up`, which puts the fast path into a TRL trainer that is already built, if its set-up is supported."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import trl
from peft import LoraConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel, Trainer
from trl.trainer.utils import add_fused_lm_head

from sprout_hf.engine import forward
from sprout_hf.engine.attention import has_length_dependent_rope
from sprout_hf.engine.families import untested_library
from sprout_hf.engine.linear import Head
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM, without_peft
from sprout_hf.tokenization.sequences import IGNORE
from sprout_hf.trainers.micro_batches import WHOLE_BATCHES

if TYPE_CHECKING:  # only ORPO should wait for `trl.experimental`
    from trl.experimental.orpo import ORPOTrainer

logger = logging.getLogger(__name__)

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_ROUNDING = 3e-7  # the relative rounding error of a float32 sum of log-probabilities

# The outputs that each trainer reads besides log-probabilities. The keys are names, as some imports take seconds.
_METRICS = {
    "SFTTrainer": ("entropy", "is_top1"),
    "DPOTrainer": ("entropy", "is_top1", "mean_logits"),
    "KTOTrainer": ("entropy", "mean_logits"),
    "GRPOTrainer": ("entropy",),
    "RLOOTrainer": ("entropy",),
    "ORPOTrainer": ("mean_logits",),
}
_PRIVATE_OVERRIDES = ("_prepare_dataset", "_precompute_ref_logps", "_tokenize_prompts", "_get_train_sampler")
_UNSUPPORTED_SETTINGS = (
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

    On a CPU, its model then runs without padding. Any other trainer is left as it is, with one warning.

    Args:
        trainer: A trainer that is already built. It is changed in place.
        micro_batch_tokens: About how many tokens run at once. By default this depends on the model.

    Example:
        >>> speed_up(SFTTrainer(model, args=SFTConfig("runs/out"), train_dataset=rows)).train()
    """
    if not isinstance(trainer, Trainer):
        raise SproutError(f"speed_up takes a trainer that is already built, not {type(trainer).__name__}")
    if micro_batch_tokens is not None and micro_batch_tokens < 1:
        raise SproutError(f"micro_batch_tokens must be above 0, not {micro_batch_tokens}")
    patch = getattr(trainer, "patch", None)
    if patch is None:
        attach_patch(trainer, micro_batch_tokens)
    elif micro_batch_tokens:
        patch.head = replace(patch.head, chunk_tokens=micro_batch_tokens)
    return trainer


def is_on_cpu(model: CausalLM) -> bool:
    """Return whether the fast path can apply. It has been measured on no other device, so there TRL's code runs."""
    return model.device.type == "cpu"


def attach_patch(trainer: Any, micro_batch_tokens: int | None, is_recipe: bool = False) -> None:
    """Set `trainer.patch`, and attach it to the policy and the reference model if the set-up is supported."""
    parent = _trl_class(trainer)
    trl_class = parent.__name__ if parent else ""
    metrics = _METRICS.get(trl_class, ())
    if getattr(trainer, "use_weighting", False):
        metrics += ("log_sum_sq_probs",)
    on_cpu = is_on_cpu(trainer.model)
    if not micro_batch_tokens:
        is_split = on_cpu and trl_class in _METRICS
        micro_batch_tokens = forward.micro_batch_tokens(trainer.model) if is_split else WHOLE_BATCHES
    head = Head(micro_batch_tokens, getattr(trainer, "temperature", 1.0), metrics)
    trainer.patch = patch = ForwardPatch(head, trainer.accelerator.autocast)
    if is_recipe and not on_cpu:  # this is how a recipe always runs there, so it needs no warning
        patch.fallback_reason = "a GPU"
    else:
        reason = _fallback_reason(trainer, trl_class) if trl_class in _METRICS else type(trainer).__name__
        if reason:
            patch.fall_back(reason)
            if not is_recipe:
                return
    if _is_moe_without_experts(trainer.model):
        # TRL would ask for the logits of routers that it lacks. Older versions also ask through the model's config.
        trainer.aux_loss_enabled = False
        without_peft(trainer.model).config.get_text_config().output_router_logits = False
    if trl_class == "ORPOTrainer":  # the only one that asks for logits, so TRL gives it no fused head
        add_fused_lm_head(without_peft(trainer.model), outputs=("log_probs", *metrics))
        if not overrides_orpo(trainer):
            trainer.concatenated_forward = partial(_fused_concatenated_forward, trainer)
    if trl_class == "DPOTrainer" and _is_defined_by_trl(trainer, "_compute_loss"):
        trainer._compute_loss = partial(_dpo_loss_with_ties, trainer)
    if trl_class == "SFTTrainer" and _is_defined_by_trl(trainer, "compute_loss"):
        patch.grad_output = _dft_grad_output if trainer.args.loss_type == "dft" else weights_as_grad_output
    for model in (without_peft(trainer.model), getattr(trainer, "ref_model", None)):
        if isinstance(model, PreTrainedModel):
            patch.attach(model)


def _is_moe_without_experts(model: CausalLM) -> bool:
    """Return whether a model of an architecture with experts has none, as the small Granite 4 models do."""
    return getattr(model.config, "num_local_experts", None) == 0


def _trl_class(trainer: Trainer) -> type | None:
    """Return the class of TRL's from which this trainer derives, if there is one."""
    return next((cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)


def _is_defined_by_trl(trainer: Trainer, method: str) -> bool:
    owner = next((cls for cls in type(trainer).__mro__ if method in vars(cls)), object)
    return owner.__module__.startswith("trl.")


def _overrides_nothing(trainer: Trainer, method: str) -> bool:
    """Return whether the package's trainer has this method and its parents do not, as happens if TRL renames it."""
    owners = [cls.__module__ for cls in type(trainer).__mro__ if method in vars(cls)]
    return bool(owners) and owners[-1].startswith("sprout_hf.")


def _dpo_loss_with_ties(trainer: "trl.DPOTrainer", model: torch.nn.Module, *args: object, **kwargs: object) -> object:
    """Compute TRL's DPO loss, and log an accuracy of 0 where the rewards are only rounding error between kernels."""
    loss = type(trainer)._compute_loss(trainer, model, *args, **kwargs)
    logged = trainer._metrics["train" if model.training else "eval"]
    rounding = _ROUNDING * trainer.beta * abs(logged["logps/chosen"][-1] + logged["logps/rejected"][-1])
    if abs(logged["rewards/chosen"][-1]) + abs(logged["rewards/rejected"][-1]) < rounding:
        logged["rewards/accuracies"][-1] = 0.0
    return loss


def overrides_orpo(trainer: Trainer) -> bool:
    """Return whether the user has overridden a method that `_fused_concatenated_forward` would bypass."""
    for name in ("concatenated_forward", "get_batch_logps"):
        method = getattr(trainer, name)
        if getattr(method, "__func__", method) is not getattr(_trl_class(trainer), name):
            return True
    return False


def _fused_concatenated_forward(trainer: "ORPOTrainer", model: torch.nn.Module, batch: dict) -> tuple[Tensor, ...]:
    """Run ORPO's `concatenated_forward` on the fused head. Mean logits replace the logits, which ORPO only averages."""
    answer_only = getattr(trainer.args, "completion_only_loss", False)  # TRL's own config has no such setting
    joined = trainer.concatenated_inputs(batch, padding_value=trainer.padding_value, device=trainer.accelerator.device)
    ids, mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    scored = labels if answer_only else ids.masked_fill(mask == 0, IGNORE)
    output = model(input_ids=ids, attention_mask=mask, labels=scored, fused_lm_head=True)

    pairs = len(ids) // 2  # the chosen sequences come first
    in_answer = labels[:, 1:] != IGNORE
    means = (output.log_probs * in_answer).sum(1) / in_answer.sum(1)
    if answer_only:
        nll = -means[:pairs].mean()
        means = means.clamp(max=-1e-6)  # a memorised answer has infinite odds
    else:
        nll = -output.log_probs[:pairs].sum() / output.label_mask[:pairs].sum()
    chosen_logits = output.mean_logits[:pairs][output.label_mask[:pairs]]
    rejected_logits = output.mean_logits[pairs:][output.label_mask[pairs:]]
    return *means.chunk(2), chosen_logits, rejected_logits, nll, output.aux_loss


def weights_as_grad_output(log_probs: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of a weighted sum of `log_probs`, up to a constant factor."""
    return weights / 1024  # any factor would do, and a power of two adds no rounding error


def _dft_grad_output(log_probs: Tensor, weights: Tensor) -> Tensor:
    return weights_as_grad_output(log_probs, weights) * log_probs.exp()


def _fallback_reason(trainer: Any, trl_class: str) -> str | None:
    """Return the first feature of this trainer that the patch does not support, if there is one."""
    args, model = trainer.args, trainer.model
    adapters = model.peft_config.values() if isinstance(model, PeftModel) else []
    reasons = {
        "a GPU": not is_on_cpu(model),
        **{name: getattr(args, name, None) for name in _UNSUPPORTED_SETTINGS},
        "a sharded model": trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config,
        "a model on several devices": len({parameter.device for parameter in model.parameters()}) > 1,
        "a RoPE that depends on the longest row of a batch": has_length_dependent_rope(model.config),
        "a mixture of experts": hasattr(model.config.get_text_config(), "output_router_logits")
        and not _is_moe_without_experts(model),
        **{f"a TRL without {name}": _overrides_nothing(trainer, name) for name in _PRIVATE_OVERRIDES},
        "model_init": trainer.model_init,
        "an ORPO trainer with its own forward pass": trl_class == "ORPOTrainer" and overrides_orpo(trainer),
        "reentrant checkpointing": args.activation_checkpointing
        and (args.activation_checkpointing_kwargs or {}).get("use_reentrant"),
        "adapters other than plain LoRA": not all(
            isinstance(adapter, LoraConfig) and not adapter.alora_invocation_tokens and not adapter.target_parameters
            for adapter in adapters
        ),
        "an adapter on the head": isinstance(model.get_output_embeddings(), BaseTunerLayer),
        # They would run once for each micro-batch, and again for the sum.
        "hooks on gradients": any(parameter._backward_hooks for parameter in model.parameters()),
    }
    return next((reason for reason, applies in reasons.items() if applies), None) or untested_library()
