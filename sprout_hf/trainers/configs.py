"""The base of the recipes' configs, with defaults for a small model, and the schedule of logging and saving."""

import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar

from transformers import DefaultFlowCallback, PreTrainedConfig, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import OptimizerNames

from sprout_hf.errors import SproutError
from sprout_hf.loading.devices import best_device, gpu_has_bfloat16, require_device
from sprout_hf.storage import Json, new_folder_name
from sprout_hf.tokenization.rows import Purpose
from sprout_hf.tokenization.sequences import TokenWeigher
from sprout_hf.trainers.columns import TokenColumns
from sprout_hf.trainers.recorded_settings import is_hashed, may_differ, recorded_value, was_once_unrecorded
from sprout_hf.utils.options import Resolvable, option

logger = logging.getLogger(__name__)

_POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
    *("stop_after", "eval_steps", "micro_batch_tokens", "save_total_limit", "replay_rows"),
    *("learning_rate", "adam_epsilon"),
)
_NOT_NEGATIVE = ("weight_decay", "warmup_steps", "replay_weight", "dataloader_num_workers")
_BELOW = {"seed": 2**32, "data_seed": 2**32, "adam_beta1": 1, "adam_beta2": 1, "label_smoothing_factor": 1}
_CHOICES = {
    "average_over": ("update", "batch"),
    "dataset_preparation": ("sprout", "trl"),
    "truncation_mode": (None, "keep_start", "keep_end"),
}
_MPS_CACHE_STEPS = 10  # MPS keeps a graph for each shape, so its caches are cleared this often

ROLLOUTS_FILE = "rollouts_{rank}.safetensors"  # in a checkpoint of GRPO

Metrics = dict[str, float]


class TrainerSettings:
    """The settings that the package's trainers add to TRL's config. With these values, they behave as TRL's do."""

    dataset_preparation: str = "trl"
    micro_batch_tokens: int | None = None
    master_weights: bool = False
    splits_updates: ClassVar[bool] = False  # split each update into micro-batches by token count, across its batches
    resumes_exactly: ClassVar[bool] = False  # seed and log each step separately, so that a resume changes nothing


@dataclass
class RecipeConfig(Resolvable, TrainerSettings, TrainingArguments):
    """The settings that all recipes share. Each method's config joins these with TRL's own."""

    splits_updates: ClassVar[bool] = True
    resumes_exactly: ClassVar[bool] = True
    not_restored: ClassVar[tuple[str, ...]] = ("fp16", "reward", "num_generations", "generation_batch_size")
    method: ClassVar[str]
    purpose: ClassVar[Purpose]
    collator_columns: ClassVar[TokenColumns]
    trains_on_answers: ClassVar[bool] = False  # whether it raises the likelihood of the answers, as SFT does
    inapplicable: ClassVar[tuple[str, ...]] = ()  # inherited settings that the recipe refuses
    positive: ClassVar[tuple[str, ...]] = ("beta",)  # the method's settings that must be above 0

    if TYPE_CHECKING:  # each method's config inherits these from TRL
        trust_remote_code: bool = False
        model_init_kwargs: dict | str | None = None

    output_dir: str | None = option(None, "The run's folder. By default a new one under runs/.")
    resume: bool = option(False, "Continue from the newest complete checkpoint, or start if there is none.")
    stop_after: int | None = option(None, "Pause after this many more steps, without changing the schedule.")
    per_device_train_batch_size: int = option(16, "Rows in each update, for each process and accumulation step.")
    per_device_eval_batch_size: int = option(32, "Rows validated at a time by each process.")
    micro_batch_tokens: int | None = option(
        None, "Tokens run at once, which sets the memory used and not the update. On a GPU, by default a whole batch."
    )
    max_length: int | None = option(None, "The most tokens in a row. By default the context + 1.")
    truncation_mode: str = option(None, "keep_start or keep_end cuts a longer row. By default it is dropped.")
    dataset_preparation: str = option(
        "sprout", "With trl, TRL gets the rows as they are, without checks or a validation split."
    )
    average_over: str = option(
        "update", "Average the loss over the whole update, or with batch, over each batch as TRL does."
    )
    optim: str = option("adamw_torch_fused", "muon, or any optimizer of Transformers' Trainer.")
    adam_beta2: float = option(0.95, "AdamW's second beta.")
    lr_scheduler_type: str = option(
        "cosine_with_min_lr", "How the learning rate changes. By default a cosine down to 10%% of its peak."
    )
    warmup_steps: float = option(0.05, "Warm-up steps, or below 1, their share of the run.")
    logging_steps: float = option(1, "Steps between lines of metrics.jsonl.")
    eval_strategy: str = option("steps", "steps, epoch or no.")
    eval_steps: float = option(500, "Steps between validations.")
    eval_on_start: bool = option(True, "Validate before the first step.")
    eval_on_epoch_end: bool = option(True, "With --eval_strategy steps, also validate at each epoch's end.")
    save_strategy: str | None = option(  # type: ignore[assignment]
        None, "steps, epoch, best or no. By default every save_steps, and at each validation and epoch's end."
    )
    save_total_limit: int | None = option(2, "How many of the newest checkpoints to keep, besides the best.")
    hub_strategy: str = option("checkpoint", "What --push_to_hub sends besides the final model.")
    hub_private_repo: bool | None = option(True, "The repository of --push_to_hub is private. false makes it public.")
    disable_tqdm: bool | None = option(False, "Show no progress bar for training.")
    bf16: bool | None = option(None, "Compute in bfloat16. By default where that is faster.")  # type: ignore[assignment]
    activation_checkpointing: bool | None = option(
        None, "Save memory by computing activations twice. By default on a GPU, and not on a CPU."
    )
    replay_rows: int = option(1, "Context-sized windows of --replay_dataset in each update.")
    replay_weight: float = option(0.2, "The weight of the replay loss beside the task's.")
    hub_base_model: str | None = option(None, "The Hub id that a pushed adapter names, where its base is local.")
    license: str = option("unknown", "The licence in the model card, such as mit.")
    device_name: str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "cpu, cuda or mps. By default the best for this machine and model.", "aliases": ["--device"]},
    )
    master_weights: bool = field(
        default=True, kw_only=True, metadata={"help": "Keep the trained weights in float32, whatever --dtype is."}
    )
    drop_long_rows: bool | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "Drop a row that is too long. By default unless --truncation_mode."},
    )
    save_on_eval: bool | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "Also save at each validation. By default unless --save_strategy."},
    )

    def __post_init__(self) -> None:
        self._validate()
        self.began = datetime.now().isoformat(timespec="seconds")  # a chat template may print the date
        self.recorded: Json = {}  # the settings of the paused run that this one continues
        self.base_eos_token_id: int | None = None  # `load_policy` sets it if an adapter must learn its base's EOS
        self.hub_private_repo = self.hub_private_repo is not False  # to the Hub, None means public
        self.license = "-".join(self.license.lower().split())  # the Hub's spelling
        self.output_dir = str(Path(self.output_dir or self._new_output_dir()).expanduser())
        self._fit_the_device()
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = not self.use_cpu  # on a CPU, micro-batches bound the memory
        if self.lr_scheduler_type == "cosine_with_min_lr" and not self.lr_scheduler_kwargs:
            self.lr_scheduler_kwargs = {"min_lr_rate": 0.1}
        self.ddp_find_unused_parameters = bool(self.ddp_find_unused_parameters)
        self.ddp_broadcast_buffers = bool(self.ddp_broadcast_buffers)

        if self.drop_long_rows is None:
            self.drop_long_rows = not self.truncation_mode
        elif self.drop_long_rows and self.truncation_mode == "keep_end":
            raise SproutError("--truncation_mode keep_end needs --drop_long_rows false")
        self.truncation_mode = self.truncation_mode or "keep_start"
        if self.save_on_eval is None:
            self.save_on_eval = self.save_strategy is None
        if self.save_strategy is None:
            # Transformers loads the best model only if it saves on the same schedule as it validates.
            self.save_strategy = self.eval_strategy if self.load_best_model_at_end else "steps"
            if self.load_best_model_at_end and self.save_steps == TrainingArguments.save_steps:
                self.save_steps = self.eval_steps
        is_muon = self.optim == "muon"
        if is_muon:
            self.optim = "adamw_torch"  # Transformers would refuse the name "muon"
        super().__post_init__()
        if is_muon:
            self.optim = "muon"
        installed = get_available_reporting_integrations() if self.report_to else []
        missing = [name for name in self.report_to or () if name not in installed]
        if missing:
            raise SproutError(
                f"--report_to {missing[0]} is not installed; here there is: {', '.join(installed or ['none'])}"
            )
        if super().n_gpu > 1:
            logger.warning(
                "Using one of %d GPUs. For all of them: accelerate launch --multi_gpu recipes/%s.py ...",
                super().n_gpu,
                self.method,
            )
        self.remember_initial_values()

    def take_recorded(self, recorded: Mapping[str, object]) -> None:
        super().take_recorded({name: value for name, value in recorded.items() if not is_hashed(value)})
        self.recorded = dict(recorded)
        self.set_bf16(bool(self.bf16))
        batches = self.gradient_accumulation_steps * self.world_size
        if self.is_unset("per_device_train_batch_size") and self.splits_updates:  # only the product is recorded
            self.per_device_train_batch_size = max(1, self.recorded["batch_size"] // batches)

    def set_bf16(self, on: bool) -> None:
        """Set `bf16`, and what Transformers has already derived from it."""
        self.bf16 = on
        if self.fp16:
            self.mixed_precision = "fp16"
        else:
            self.mixed_precision = "bf16" if on else "no"

    def _validate(self) -> None:
        for name in (*_POSITIVE, *self.positive):
            value = getattr(self, name, None)
            if value is not None and not 0 < value < math.inf:
                raise SproutError(f"--{name} must be above 0, not {value}")
        for name in _NOT_NEGATIVE:
            if not 0 <= getattr(self, name) < math.inf:
                raise SproutError(f"--{name} must be 0 or more, not {getattr(self, name)}")
        for name, limit in _BELOW.items():
            value = getattr(self, name) or 0
            if not 0 <= value < limit:
                raise SproutError(f"--{name} must be at least 0 and below {limit:,}, not {value}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise SproutError(f"--{name} is {' or '.join(filter(None, choices))}, not {getattr(self, name)}")
        if self.max_steps == 0:
            raise SproutError("--max_steps must be above 0")
        if self.optim not in ["muon", *(name.value for name in OptimizerNames)]:
            raise SproutError(f"--optim {self.optim} is unknown; try adamw_torch_fused, muon or adamw_8bit")
        if self.push_to_hub and not self.hub_model_id:
            raise SproutError("--push_to_hub needs --hub_model_id USER/NAME")
        if self.token_weigher and self.dataset_preparation == "trl":
            raise SproutError("token weights cannot be used with --dataset_preparation trl")

    def _new_output_dir(self) -> str:
        if self.resume or os.environ.get("TORCHELASTIC_RUN_ID"):
            raise SproutError("--output_dir is needed " + ("with --resume" if self.resume else "for several ranks"))
        return f"runs/{new_folder_name(self.method)}"

    def _fit_the_device(self) -> None:
        require_device(self.device_name)
        if self.device_name not in (None, "cpu", "cuda", "cuda:0", "mps"):
            raise SproutError(f"to train on {self.device_name}, set CUDA_VISIBLE_DEVICES={self.device_name[5:]}")
        if self.use_cpu and self.device_name not in (None, "cpu"):
            raise SproutError(f"--use_cpu contradicts --device {self.device_name}; give only one of them")
        device = "cpu" if self.use_cpu else (self.device_name or best_device()).removesuffix(":0")
        self.use_cpu = device == "cpu"  # this also makes Transformers join CPU ranks into one job
        if device == "mps" and self.torch_empty_cache_steps is None:
            self.torch_empty_cache_steps = _MPS_CACHE_STEPS
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # by `accelerate launch --mixed_precision`
        if self.bf16 is None and not self.fp16 and launched in ("bf16", "fp16"):
            self.bf16, self.fp16 = launched == "bf16", launched == "fp16"
            self.pin("fp16")
        if self.fp16 and self.use_cpu:
            raise SproutError("--fp16 needs a GPU")
        if self.bf16 is None:
            has_bf16 = gpu_has_bfloat16(device)
            self.bf16 = has_bf16 and not self.fp16
            if "fp16" not in self._given:
                self.fp16 = self.fp16 or (device == "cuda" and not has_bf16)

    def choose_device(self, config: PreTrainedConfig) -> None:
        """Move to the CPU, if no device was asked for and the model is better off there."""
        if not (self.device_name or self.use_cpu) and best_device(config) == "cpu":
            self.use_cpu = True
            if self.is_unset("activation_checkpointing"):
                self.activation_checkpointing = False
            vars(self).pop("_setup_devices", None)  # Transformers' cache of the choice

    @property
    def n_gpu(self) -> int:
        """Return at most 1, or `Trainer` would use `DataParallel`, under which TRL's fused head cannot run."""
        return min(super().n_gpu, 1)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Return 0 for a run of one step, since a warm-up starts at a learning rate of 0."""
        return super().get_warmup_steps(num_training_steps) if num_training_steps > 1 else 0

    @property
    def folder(self) -> Path:
        return Path(str(self.output_dir))

    @property
    def token_weigher(self) -> TokenWeigher | None:
        """Return the function that weights an answer's tokens. A subclass for SFT or DPO may have one."""
        return None

    @property
    def trains_every_answer(self) -> bool:
        return False

    @property
    def rows_per_update(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def keeps_batches(self) -> bool:
        """Return whether the loss depends on which rows share a batch, so that batches must stay whole."""
        return self.average_over == "batch" or bool(self.neftune_noise_alpha)

    def result_settings(self) -> Json:
        """Return the settings that a resumed run must share with the original run."""
        settings: Json = {"batch_size": self.rows_per_update}
        for setting in fields(self):
            name = setting.name
            if may_differ(name) or name in self.inapplicable:
                continue
            if self.recorded and name not in self.recorded and was_once_unrecorded(name):
                continue
            settings[name] = recorded_value(setting, getattr(self, name))
        if self.keeps_batches:
            settings["per_device_train_batch_size"] = self.per_device_train_batch_size
        settings["base_eos_token_id"] = self.base_eos_token_id
        return settings


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SproutError(f"--{name} is one of {', '.join(choices)}; not {value}")


def ends_epoch(state: TrainerState) -> bool:
    """Return whether this step ends an epoch. The run's last step does, even if its epoch is incomplete."""
    return float(state.epoch).is_integer() or state.global_step >= state.max_steps


class RecipeFlowCallback(DefaultFlowCallback):
    """Decides when a recipe logs, validates and saves, and collects the metrics of each step for the log.

    `Trainer` also calls `on_epoch_end` when a run pauses, so the end of an epoch is handled at its last step instead.
    """

    def __init__(self, args: RecipeConfig) -> None:
        self.args = args
        self.unlogged_steps: list[Metrics] = []  # checkpoints keep them, so that a resume leaves the log as it was
        self.step_metrics: Metrics = {}
        self.step_started = 0.0

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.unlogged_steps.append(self.step_metrics | {"seconds": time.perf_counter() - self.step_started})
        super().on_step_end(args, state, control)
        args = self.args
        if ends_epoch(state):
            control.should_log |= args.logging_strategy != "no" or state.global_step >= state.max_steps
            control.should_save |= bool(args.save_on_eval) or args.save_strategy == "epoch"
            if args.eval_strategy == "epoch":
                control.should_evaluate |= args.eval_delay <= state.epoch
            elif args.eval_strategy == "steps" and args.eval_on_epoch_end:
                control.should_evaluate |= args.eval_delay <= state.global_step
        control.should_save |= bool(args.save_on_eval) and control.should_evaluate  # so the best step is saved

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        pass

    def take_line(self, history: list[Metrics]) -> Metrics:
        """Merge the unlogged steps into one line of the log, and clear them."""
        values = defaultdict(list)
        for step in self.unlogged_steps:
            for name, value in step.items():
                values[name].append(value)
        tokens = values.pop("tokens")
        seconds = values.pop("seconds")
        num_tokens = values.pop("num_tokens", [])
        line = {name: fmean(series) for name, series in values.items()}
        line |= {"tokens": float(sum(tokens)), "tokens_per_second": sum(tokens) / sum(seconds)}
        # Continue TRL's running count of tokens, unless the run's earlier lines lack it.
        before = next((entry.get("num_tokens") for entry in reversed(history) if "loss" in entry), 0)
        if before is not None and len(num_tokens) == len(tokens):
            line["num_tokens"] = before + sum(num_tokens)
        self.unlogged_steps.clear()
        return line
