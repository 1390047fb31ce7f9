"""`speed_up`, which patches the model of a TRL trainer, and `SproutTrainer`, the base of the package's trainers."""

import copy
import inspect
import logging
import threading
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import (
    DefaultFlowCallback,
    IntervalStrategy,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
    get_scheduler,
)
from transformers.training_args import OptimizerNames
from trl.trainer.utils import add_fused_lm_head

from sprout_hf.assets import nano_version
from sprout_hf.engine import forward
from sprout_hf.engine.attention import has_length_dependent_rope
from sprout_hf.engine.families import untested_library
from sprout_hf.engine.linear import Head
from sprout_hf.engine.patch import ForwardPatch
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.loading.models import CausalLM, complete_stop_tokens, context_length, load_config, without_peft
from sprout_hf.loading.names import locate
from sprout_hf.trainers.configs import RecipeConfig, RecipeFlowCallback, TrainerSettings
from sprout_hf.trainers.muon import MuonWithAdamW
from sprout_hf.trainers.tokens import DatasetTokenizer
from sprout_hf.trainers.updates import WHOLE_BATCHES, MicroBatchTrainer

logger = logging.getLogger(__name__)

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)
ParentArguments = dict[str, Any]  # the keyword arguments for the constructor of TRL's trainer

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
    if (patch := getattr(trainer, "patch", None)) is None:
        attach_patch(trainer, micro_batch_tokens)
    elif micro_batch_tokens:
        patch.head = replace(patch.head, chunk_tokens=micro_batch_tokens)
    return trainer


def is_on_cpu(model: CausalLM) -> bool:
    """Return whether the fast path can apply. It has been measured on no other device, so there TRL's code runs."""
    return model.device.type == "cpu"


def attach_patch(trainer: Any, micro_batch_tokens: int | None, is_recipe: bool = False) -> None:
    """Set `trainer.patch`, and attach it to the policy and the reference model if the set-up is supported."""
    trl_class = next((cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), "")
    metrics = _METRICS.get(trl_class, ()) + ("log_sum_sq_probs",) * getattr(trainer, "use_weighting", False)
    on_cpu = is_on_cpu(trainer.model)
    if not micro_batch_tokens:
        is_split = on_cpu and trl_class in _METRICS
        micro_batch_tokens = forward.micro_batch_tokens(trainer.model) if is_split else WHOLE_BATCHES
    head = Head(micro_batch_tokens, getattr(trainer, "temperature", 1.0), metrics)
    trainer.patch = patch = ForwardPatch(head, trainer.accelerator.autocast)
    if is_recipe and not on_cpu:  # this is how a recipe always runs there, so it needs no warning
        patch.fallback_reason = "a GPU"
    elif reason := _fallback_reason(trainer, trl_class) if trl_class in _METRICS else type(trainer).__name__:
        patch.fall_back(reason)
        if not is_recipe:
            return
    if _is_moe_without_experts(trainer.model):
        # TRL would ask for the logits of routers that it lacks. Older versions also ask through the model's config.
        trainer.aux_loss_enabled = without_peft(trainer.model).config.get_text_config().output_router_logits = False
    if trl_class == "ORPOTrainer":  # the only one that asks for logits, so TRL gives it no fused head
        add_fused_lm_head(without_peft(trainer.model), outputs=("log_probs", *metrics))
        if not _orpo().overrides_orpo(trainer):
            trainer.concatenated_forward = partial(_orpo().fused_concatenated_forward, trainer)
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


def _orpo() -> ModuleType:
    return import_module("sprout_hf.trainers.orpo")  # only ORPO should wait for `trl.experimental`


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
        "an ORPO trainer with its own forward pass": trl_class == "ORPOTrainer" and _orpo().overrides_orpo(trainer),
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


class SproutTrainer(MicroBatchTrainer):
    """The base of the five trainers. What each does beyond TRL's is decided by `self.settings`."""

    has_run = False  # set by a `Run`, which writes the model card itself

    def __init__(self, *positional: object, replay_dataset: Dataset | None = None, **keywords: object) -> None:
        parent: ParentArguments = inspect.signature(super().__init__).bind(*positional, **keywords).arguments
        args, model = parent.get("args"), parent.get("model")
        self.settings = args if isinstance(args, TrainerSettings) else TrainerSettings()
        if replay_dataset is not None and not self.settings.splits_updates:
            raise SproutError("replay_dataset needs a recipe's config, such as SFTArguments; for GRPO, use --beta")
        if isinstance(model, Path) or (isinstance(model, str) and nano_version(model)):
            parent["model"] = locate(model) if nano_version(model) else str(model)
        trained = _trainable_weights(model) if self.settings.master_weights else {}

        if isinstance(args, RecipeConfig):
            self._build_for_recipe(args, parent)
        else:
            super().__init__(**parent)
        _keep_in_float32(trained)
        attach_patch(self, self.settings.micro_batch_tokens, is_recipe=self.settings.resumes_exactly)
        self.replay_dataset = None
        if replay_dataset is not None:
            self.replay_dataset = self.tokenizing(self.args, self.processing_class)(replay_dataset, plain_text=True)

    def _build_for_recipe(self, args: RecipeConfig, parent: ParentArguments) -> None:
        """Build the trainer from a recipe's config, check it against the data, and add the `RecipeFlowCallback`."""
        model = parent["model"]
        self._config = load_config(model, args.trust_remote_code) if isinstance(model, str) else model.config
        self._context = context_length(self._config)
        if isinstance(model, str) and getattr(args, "chat_template_path", None):
            self._config.get_text_config().vocab_size = None  # TRL will resize the model that it loads
        if parent.get("eval_dataset") is None:
            if args.load_best_model_at_end or args.save_strategy == "best":
                raise SproutError(
                    "the best model is chosen by validation, and this data has no rows for that; "
                    "pass --validation or --validation_fraction"
                )
            args.eval_strategy = IntervalStrategy.NO
        args.eval_on_start &= args.eval_strategy != "no"
        try:
            self.build(args, parent)
        except SproutError:
            raise
        except (ValueError, ImportError, NotImplementedError) as error:  # the libraries raise these for bad settings
            raise SproutError(first_line(error)) from error
        # Without its own seed, the order of the rows would follow the last call of `torch.manual_seed`.
        self.accelerator.dataloader_config.data_seed = data_seed(args)
        if isinstance(self.processing_class, PreTrainedTokenizerBase):
            complete_stop_tokens(self.model, self.processing_class)
        self.schedule = RecipeFlowCallback(args)
        callbacks = self.callback_handler.callbacks
        callbacks[:] = [self.schedule if type(callback) is DefaultFlowCallback else callback for callback in callbacks]
        rows = args.per_device_train_batch_size * args.world_size
        too_few = args.splits_updates and isinstance(self.train_dataset, Dataset) and len(self.train_dataset) < rows
        if args.dataloader_drop_last and too_few:
            raise SproutError(
                "--dataloader_drop_last leaves no batch: the data has fewer rows than one; leave that flag out"
            )

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        """Call the constructor of TRL's trainer. Subclasses override this to adjust the `parent` arguments first."""
        super().__init__(**parent)

    def tokenizing(
        self, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | ProcessorMixin
    ) -> DatasetTokenizer:
        if not isinstance(args, RecipeConfig) or not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise SproutError("a processor's rows are for TRL to prepare; pass --dataset_preparation trl")
        return DatasetTokenizer(args, tokenizer, self._config)

    def tokenizes(self, dataset: object) -> bool:
        """Return whether the package tokenizes this dataset. Streams and tokenized datasets are left to TRL."""
        has_text = isinstance(dataset, Dataset) and "input_ids" not in dataset.column_names
        return has_text and self.settings.dataset_preparation == "sprout"

    def planned_steps(self) -> tuple[int, int]:
        """Return the number of steps in an epoch and in the whole run."""
        _, per_epoch, *_, total = self.set_initial_training_values(self.args, self.get_train_dataloader())
        return per_epoch, total

    def create_optimizer(self, model: CausalLM | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and self.args.optim == "muon":
            if self.is_fsdp_enabled:
                raise SproutError("--optim muon needs whole matrices, so it cannot run under FSDP")
            self.optimizer = MuonWithAdamW(model or self.model, self.args)
        return super().create_optimizer(model)

    def check_optimizer(self) -> None:
        """Build a trial optimizer and scheduler, so that bad settings fail before the run's folder is written."""
        args, weight = self.args, torch.nn.Parameter(torch.zeros(2, 2))
        name = getattr(args.optim, "value", args.optim)
        with as_sprout_error(f"cannot set up --optim {name} with its schedule"):
            if self.optimizer is None and self.optimizer_cls_and_kwargs is None and name != "muon":
                trial_args = copy.copy(args)
                trial_args.optim = OptimizerNames(name.removesuffix("_layerwise"))  # layerwise ones hook the model
                cls, options = self.get_optimizer_cls_and_kwargs(trial_args, without_peft(self.model))
                if not options.keys() & {"params", "model"}:
                    cls([weight], **options)
            if self.lr_scheduler is None:
                trial = torch.optim.SGD([weight], args.learning_rate)
                get_scheduler(args.lr_scheduler_type, trial, 1, 9, cast(dict, args.lr_scheduler_kwargs))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_run:
            super().create_model_card(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Restore the RNG state, except for a run in a background thread, which must leave the application's alone.

        Such a run still resumes exactly, because each step seeds itself.
        """
        if not self.has_run or threading.current_thread() is threading.main_thread():
            super()._load_rng_state(checkpoint)

    def _send_telemetry(self) -> None:
        pass


def _trainable_weights(model: object) -> dict[torch.nn.Parameter, torch.Tensor]:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return {parameter: parameter.data for parameter in parameters if parameter.requires_grad}


def _keep_in_float32(weights: dict[torch.nn.Parameter, torch.Tensor]) -> None:
    """Put the trained parameters in float32, from the `weights` that they had before TRL's constructor ran.

    In 16 bits, most steps are too small to move a weight. TRL would also downcast an adapter on a quantized base.
    """
    trained = {parameter: data for parameter, data in weights.items() if parameter.requires_grad}
    if any(data.dtype != torch.float32 for data in trained.values()):
        logger.warning("Note: the trained weights are kept in float32; --master_weights false leaves them in --dtype.")
    for parameter, data in trained.items():
        if parameter.dtype != torch.float32:
            parameter.data = data.to(parameter.device, torch.float32)


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
