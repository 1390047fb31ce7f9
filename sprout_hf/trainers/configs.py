"""The recipes' settings: TRL's names, with defaults for a small model on the machine at hand."""

import math
import os
import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers.training_args import OptimizerNames
from trl import DPOConfig, ModelConfig, SFTConfig

from sprout_hf.assets import NANO
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import best_device
from sprout_hf.options import option
from sprout_hf.storage import new_folder_name
from sprout_hf.stories.reading import StoryOptions

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TRL warns that ORPO is experimental; the version range and a test cover that
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer  # noqa: F401

DPO_LOSSES = ("sigmoid", "hinge", "ipo", "sft")

# Of Transformers' and TRL's many settings, those that the recipes honour. Any other is refused, never ignored.
_SHAPE_THE_RESULT = """
    num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args
    weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 seed data_seed dataloader_drop_last
    max_length assistant_only_loss beta loss_weights loss_type replay_rows replay_weight
    word_weight repeat_weight sentence_weight copy_weight"""
_LEAVE_THE_RESULT = """
    output_dir per_device_train_batch_size gradient_accumulation_steps activation_checkpointing gradient_checkpointing
    tf32 use_cpu logging_steps report_to run_name project eval_strategy eval_steps save_steps
    save_total_limit push_to_hub hub_token hub_private_repo hub_model_id ddp_backend ddp_timeout ddp_bucket_cap_mb
    resume stop_after micro_batch_tokens hub_base_model license"""
RESULT_SETTINGS = tuple(_SHAPE_THE_RESULT.split())
TOKEN_WEIGHTS = ("word_weight", "repeat_weight", "sentence_weight", "copy_weight")


@dataclass
class DataArguments(StoryOptions):
    dataset_name: str | None = option(None, "A file, folder or Hub data set. By default a small embedded sample.")
    replay_dataset: str | None = option(None, "Plain text to mix into every step, which holds the base loss.")


@dataclass
class ModelArguments(ModelConfig):
    model_name_or_path: str = option(NANO, "A folder, a Hub id, an adapter, or the embedded sprout-nano.")
    lora_dropout: float = option(0.0, "LoRA's dropout. Above 0, a CPU runs micro-batches one at a time.")

    def __post_init__(self) -> None:
        if (self.load_in_8bit or self.load_in_4bit) and not self.use_peft:
            flag = "--load_in_8bit" if self.load_in_8bit else "--load_in_4bit"
            raise SproutError(f"{flag} needs --use_peft: quantized weights cannot be trained, only a LoRA adapter can")
        self.lora_target_modules: Any = self.lora_target_modules or "all-linear"
        super().__post_init__()


@dataclass
class ArchitectureArguments:
    """A new model's size. The defaults give 1.6M parameters, which a laptop trains in minutes."""

    tokenizer_name: str | None = option(None, "A Sprout tokenizer's folder. By default one is trained on the data.")
    vocab_size: int = option(4096, "The size of the tokenizer to train.")
    hidden_size: int = option(128, "The model's width.")
    intermediate_size: int | None = option(None, "The MLP's width. By default 8/3 of the width, rounded up to 256.")
    num_hidden_layers: int = option(4, "The model's depth.")
    num_attention_heads: int = option(4, "Attention heads in each layer.")
    max_position_embeddings: int = option(512, "The context.")
    position_embedding_type: str = option("rope", "rope or learned.")


@dataclass
class _RunArguments:
    method: ClassVar[str]
    honoured: ClassVar[frozenset[str]] = frozenset(RESULT_SETTINGS) | frozenset(_LEAVE_THE_RESULT.split())

    output_dir: str | None = option(None, "The run's folder. By default a new one under runs/.")
    resume: bool = option(False, "Continue from the newest complete checkpoint, or start if there is none.")
    stop_after: int | None = option(None, "Pause after this many more steps, without changing the schedule.")
    per_device_train_batch_size: int = option(16, "Rows in each update, for each process and accumulation step.")
    micro_batch_tokens: int | None = option(None, "Tokens run at once, which sets the memory used and not the update.")
    max_length: int | None = option(None, "Longer rows are dropped and counted. By default the context + 1.")
    optim: str = option("adamw_torch_fused", "muon, or any optimizer of Transformers' Trainer.")
    adam_beta2: float = option(0.95, "AdamW's second beta.")
    lr_scheduler_type: str = option("cosine_with_min_lr", "The schedule. By default a cosine down to 10%%.")
    warmup_steps: float = option(0.05, "Warm-up steps, or below 1, their share of the run.")
    logging_steps: float = option(1, "Steps between lines of metrics.jsonl.")
    eval_strategy: str = option("steps", "steps (at step 0, every eval_steps and each epoch's end), epoch or no.")
    eval_steps: float = option(500, "Steps between validations. Each validation is followed by a checkpoint.")
    save_total_limit: int = option(2, "How many of the newest checkpoints to keep, besides the best.")
    bf16: bool | None = option(None, "Mixed precision in bfloat16. By default on a GPU that has it.")
    replay_rows: int = option(1, "Context-sized windows of --replay_dataset in each update.")
    replay_weight: float = option(0.2, "The weight of the replay loss beside the task's.")
    hub_base_model: str | None = option(None, "The Hub id that a pushed adapter names, where its base is local.")
    license: str = option("unknown", "The licence in the model card, such as mit.")

    def __post_init__(self: Any) -> None:
        self._validate()
        if self.output_dir is None:
            launch = os.environ.get("TORCHELASTIC_RUN_ID")
            if self.resume or launch:
                raise SproutError("--output_dir is needed " + ("with --resume" if self.resume else "for several ranks"))
            self.output_dir = f"runs/{new_folder_name(self.method)}"
        self.output_dir = str(Path(self.output_dir).expanduser())
        if self.push_to_hub and not self.hub_model_id:
            raise SproutError("--push_to_hub needs --hub_model_id USER/NAME")

        device = "cpu" if self.use_cpu else best_device()
        self.use_cpu = device == "cpu"  # also what joins CPU ranks into one job
        if self.bf16 is None:
            has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            self.bf16 = has_bf16 and not self.fp16
            self.fp16 = self.fp16 or (device == "cuda" and not has_bf16)
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = False
        if self.lr_scheduler_type == "cosine_with_min_lr" and not self.lr_scheduler_kwargs:
            self.lr_scheduler_kwargs = {"min_lr_rate": 0.1}
        self.ddp_find_unused_parameters = self.ddp_broadcast_buffers = self.remove_unused_columns = False

        muon = self.optim == "muon"  # a name that Transformers would refuse
        self.optim = "adamw_torch" if muon else self.optim
        super().__post_init__()  # type: ignore[misc]
        self.optim = "muon" if muon else self.optim

    def _validate(self: Any) -> None:
        positive = """per_device_train_batch_size gradient_accumulation_steps num_train_epochs stop_after eval_steps
            micro_batch_tokens save_total_limit replay_rows beta"""
        for name in (*positive.split(), *TOKEN_WEIGHTS):
            if (value := getattr(self, name, None)) is not None and not 0 < value < math.inf:
                raise SproutError(f"--{name} must be above 0, not {value}")
        for name in ("learning_rate", "weight_decay", "warmup_steps", "replay_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise SproutError(f"--{name} must be 0 or more, not {getattr(self, name)}")
        if self.max_steps == 0:
            raise SproutError("--max_steps must be above 0")
        if self.optim not in ["muon", *(name.value for name in OptimizerNames)]:
            raise SproutError(f"--optim {self.optim} is unknown; try adamw_torch_fused, muon or adamw_8bit")
        if self.fp16 and (self.use_cpu or best_device() == "cpu"):
            raise SproutError("--fp16 needs a GPU")

    @property
    def rows_per_update(self: Any) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    def result_settings(self: Any) -> dict[str, Any]:
        """What a resumed run must share with its start. How a batch is divided makes no difference."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name in RESULT_SETTINGS}
        return {"batch_size": self.rows_per_update} | {key: getattr(v, "value", v) for key, v in values.items()}


@dataclass
class _TokenWeights:
    word_weight: float = option(1.0, "The loss weight of a requested word's first occurrence.")
    repeat_weight: float = option(1.0, "The loss weight of its later occurrences.")
    sentence_weight: float = option(1.0, "The loss weight of the requested sentence's first tokens.")
    copy_weight: float = option(1.0, "The loss weight of the rest of that sentence.")


@dataclass
class SFTArguments(_RunArguments, _TokenWeights, SFTConfig):
    method: ClassVar[str] = "sft"
    honoured: ClassVar[frozenset[str]] = _RunArguments.honoured - {"loss_type"}

    learning_rate: float = option(2e-4, "The peak learning rate.")
    assistant_only_loss: bool = option(False, "Train on every assistant turn of a conversation, not only the last.")


@dataclass
class PretrainArguments(SFTArguments):
    method: ClassVar[str] = "pretrain"
    honoured: ClassVar[frozenset[str]] = SFTArguments.honoured - {"assistant_only_loss", *TOKEN_WEIGHTS}

    learning_rate: float = option(3e-3, "The peak learning rate.")
    per_device_train_batch_size: int = option(8, "Context-sized windows in each update, for each process.")
    weight_decay: float = option(0.1, "Weight decay on matrices, the embedding too.")


@dataclass
class DPOArguments(_RunArguments, _TokenWeights, DPOConfig):
    method: ClassVar[str] = "dpo"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.loss_type if name not in DPO_LOSSES]:
            raise SproutError(f"--loss_type {unknown[0]} is not supported; choose among {', '.join(DPO_LOSSES)}")
        if "sft" not in self.loss_type and any(getattr(self, name) != 1 for name in TOKEN_WEIGHTS):
            raise SproutError("the token weights apply to the chosen answer's likelihood; add sft to --loss_type")
        self.precompute_ref_log_probs = True


@dataclass
class ORPOArguments(_RunArguments, ORPOConfig):
    method: ClassVar[str] = "orpo"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
