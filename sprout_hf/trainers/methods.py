"""Each method's config: TRL's, under the recipes' defaults."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from trl import DPOConfig, GRPOConfig, KTOConfig, SFTConfig

from sprout_hf.data.shapes import Purpose
from sprout_hf.errors import SproutError
from sprout_hf.options import option
from sprout_hf.rewards.options import RewardOptions
from sprout_hf.storage import Json, public_name
from sprout_hf.trainers.configs import Default, RecipeConfig
from sprout_hf.trainers.experimental import ORPOConfig


@dataclass
class SFTRecipeConfig(RecipeConfig, SFTConfig):
    method: ClassVar[str] = "sft"
    purpose: ClassVar[Purpose] = "supervised"

    learning_rate: float = option(Default(2e-4), "The peak learning rate. LoRA on a small file gets more.")
    num_train_epochs: float = option(Default(3), "Passes over the data. A small file gets more.")
    per_device_train_batch_size: int = option(
        Default(16), "Rows in each update, for each process and accumulation step. A small file gets fewer."
    )
    assistant_only_loss: bool | None = option(  # type: ignore[assignment]
        None, "Train every answer of a conversation, which is the default. false trains only the last."
    )

    def __post_init__(self) -> None:
        if self.dataset_kwargs:  # they are for TRL's preparation
            self.dataset_preparation = "trl"
        super().__post_init__()
        if self.token_weigher and (self.packing or self.label_smoothing_factor):
            raise SproutError("token weights cannot be used with --packing or --label_smoothing_factor")

    @property
    def trains_every_answer(self) -> bool:
        if self.assistant_only_loss is not None:
            return self.assistant_only_loss
        is_ours_to_choose = self.completion_only_loss is None and self.dataset_preparation == "sprout"
        return self.origin.settings.get("assistant_only_loss", is_ours_to_choose and self.purpose == "supervised")


@dataclass
class PretrainRecipeConfig(SFTRecipeConfig):
    method: ClassVar[str] = "pretrain"
    purpose: ClassVar[Purpose] = "text"
    inapplicable: ClassVar[tuple[str, ...]] = (
        *("assistant_only_loss", "completion_only_loss", "truncation_mode", "packing", "packing_strategy"),
        *("eval_packing", "eos_token", "chat_template_path", "model_init_kwargs", "trust_remote_code"),
    )

    learning_rate: float = option(3e-3, "The peak learning rate.")
    per_device_train_batch_size: int = option(8, "Context-sized windows in each update, for each process.")
    weight_decay: float = option(0.1, "Weight decay on matrices, the embedding too.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(
        default="auto", kw_only=True, metadata={"help": "The type to compute in. The weights are float32."}
    )

    def __post_init__(self) -> None:
        if self.dtype != "auto":
            self.bf16, self.fp16 = self.dtype == "bfloat16", self.dtype == "float16"
        super().__post_init__()


@dataclass
class DPORecipeConfig(RecipeConfig, DPOConfig):
    method: ClassVar[str] = "dpo"
    purpose: ClassVar[Purpose] = "preference"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
    precompute_ref_log_probs: bool | None = option(  # type: ignore[assignment]
        None, "Score the pairs once, and keep no reference model. By default wherever that is possible."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_weigher and ("sft" not in self.loss_type or self.use_weighting):
            cure = "drop --use_weighting" if self.use_weighting else "add sft to --loss_type"
            raise SproutError(f"the token weights apply to the chosen answer's likelihood; {cure}")

    @property
    def keeps_batches(self) -> bool:
        sorts_the_batch = any(name.startswith("aot") for name in self.loss_type)
        return super().keeps_batches or sorts_the_batch or (self.use_weighting and "sft" in self.loss_type)


@dataclass
class ORPORecipeConfig(RecipeConfig, ORPOConfig):
    method: ClassVar[str] = "orpo"
    purpose: ClassVar[Purpose] = "preference"

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the pairs.")
    completion_only_loss: bool = option(True, "The likelihood term covers the answer alone; TRL's adds the prompt.")

    @property
    def keeps_batches(self) -> bool:
        return super().keeps_batches or not self.completion_only_loss


@dataclass
class KTORecipeConfig(RecipeConfig, KTOConfig):
    method: ClassVar[str] = "kto"
    purpose: ClassVar[Purpose] = "unpaired"
    own_settings: ClassVar[tuple[str, ...]] = ("desirable_weight", "undesirable_weight")
    positive: ClassVar[tuple[str, ...]] = ("beta", *own_settings)

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the rows.")
    desirable_weight: float = option(Default(1), "The weight of rows labelled true. By default it balances the labels.")
    undesirable_weight: float = option(Default(1), "The weight of rows labelled false.")
    train_sampling_strategy: str = option("sequential", "The rows are shuffled once: each is matched with a neighbour.")
    precompute_ref_log_probs: bool | None = option(  # type: ignore[assignment]
        None, "Score the rows once, and keep no reference model. By default wherever that is possible."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_choice("loss_type", self.loss_type, ("kto", "apo_zero_unpaired"))

    @property
    def keeps_batches(self) -> bool:
        return True  # its baseline is a mean over the batch


@dataclass
class GRPORecipeConfig(RewardOptions, RecipeConfig, GRPOConfig):
    method: ClassVar[str] = "grpo"
    purpose: ClassVar[Purpose] = "prompts"
    inapplicable: ClassVar[tuple[str, ...]] = (
        *("truncation_mode", "average_over", "replay_dataset", "replay_rows", "replay_weight"),
        *("train_sampling_strategy", "label_smoothing_factor"),
    )
    own_settings: ClassVar[tuple[str, ...]] = (
        *("num_generations", "generation_batch_size", "max_completion_length", "temperature", "reward_weights"),
    )
    own_rare_settings: ClassVar[tuple[str, ...]] = (
        *("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "chat_template_kwargs", "use_vllm"),
        *("num_iterations", "epsilon", "epsilon_high", "delta", "sapo_temperature_neg", "sapo_temperature_pos"),
        *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg", "importance_sampling_level"),
        *("multi_objective_aggregation", "scale_rewards", "mask_truncated_completions", "top_entropy_quantile"),
        *("entropy_coef", "use_adaptive_entropy", "entropy_coef_min", "entropy_coef_max", "entropy_coef_delta"),
        *("entropy_target", "off_policy_mask_threshold", "use_bias_correction_kl", "num_generations_eval"),
    )
    positive: ClassVar[tuple[str, ...]] = (
        *("temperature", "max_completion_length", "num_generations", "num_generations_eval", "num_iterations"),
    )

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the prompts.")
    per_device_train_batch_size: int = option(16, "Completions in each update, for each process and accumulation step.")
    max_completion_length: int | None = option(Default(512), "The most tokens in a completion.")
    num_generations_eval: int | None = option(4, "Completions for each held-out prompt.")
    max_length: int | None = option(None, "Drop the prompts that leave no room under this. By default the context + 1.")
    remove_unused_columns: bool = option(False, "Keep every column but the prompt from the rewards.")
    reward_model_name_or_path: str | None = option(None, "A reward model, which comes before any other reward.")

    def __post_init__(self) -> None:
        if self.load_best_model_at_end or self.save_strategy == "best":
            self.metric_for_best_model = self.metric_for_best_model or "reward"
        super().__post_init__()
        if self.beta < 0:
            raise SproutError(f"--beta must be 0 or more, not {self.beta}")
        losses = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
        _require_choice("loss_type", self.loss_type, losses)
        _require_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))

    @property
    def keeps_batches(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, object]:
        """`Trainer` pickles its arguments, and a reward from Python may be a local function."""
        return vars(self) | {"reward": self.reward_settings(), "reward_funcs": None}

    def to_dict(self) -> Json:
        return super().to_dict() | {"reward": self.reward_settings(), "reward_funcs": None}

    def result_settings(self) -> Json:
        """A reward is known by its name, so that one which failed can be mended before a resume."""
        model = [public_name(self.reward_model_name_or_path)] if self.reward_model_name_or_path else []
        settings = {name: own for name, own in super().result_settings().items() if not name.startswith("replay")}
        return {"reward": model + self.reward_settings() or None} | settings


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SproutError(f"--{name} is one of {', '.join(choices)}; not {value}")
