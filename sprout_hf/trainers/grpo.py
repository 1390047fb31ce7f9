"""Group relative policy optimization."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput
from trl import GRPOConfig
from trl.trainer.utils import RepeatSampler

from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import count_embeddings
from sprout_hf.storage import Json, public_name
from sprout_hf.tokenization.rows import EXAMPLE_COLUMN, Purpose, Row
from sprout_hf.trainers.base import ParentArguments, SproutTrainer, data_seed
from sprout_hf.trainers.columns import NO_COLUMNS, TokenColumns
from sprout_hf.trainers.configs import Metrics, RecipeConfig, require_choice
from sprout_hf.trainers.patching import weights_as_grad_output
from sprout_hf.trainers.rewards import RewardOptions
from sprout_hf.trainers.rollouts import (
    EpochSeededSampler,
    Generation,
    Group,
    GRPOTrainer,
    mean_metrics,
    recipe_rewards,
    roll_out,
    sampler_fallback_reason,
)
from sprout_hf.utils.isolation import fork_torch_rng
from sprout_hf.utils.options import option

logger = logging.getLogger(__name__)


@dataclass
class GRPOArguments(RewardOptions, RecipeConfig, GRPOConfig):
    """TRL's `GRPOConfig` with the recipe's defaults and settings. `training/` adds further built-in rewards."""

    method: ClassVar[str] = "grpo"
    purpose: ClassVar[Purpose] = "prompts"
    collator_columns: ClassVar[TokenColumns] = NO_COLUMNS
    splits_updates: ClassVar[bool] = False  # a group's completions belong together, so the step stays TRL's
    answer_columns: ClassVar[tuple[str, ...]] = ("completion",)  # where a row that TRL prepares has its right answer
    inapplicable: ClassVar[tuple[str, ...]] = (
        *("truncation_mode", "average_over", "replay_dataset", "replay_rows", "replay_weight"),
        *("train_sampling_strategy", "label_smoothing_factor", "drop_long_rows"),
    )
    positive: ClassVar[tuple[str, ...]] = (
        *("temperature", "max_completion_length", "num_generations", "num_generations_eval", "num_iterations"),
    )

    learning_rate: float = option(5e-5, "The peak learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the prompts.")
    per_device_train_batch_size: int = option(16, "Completions in each update, for each process and accumulation step.")
    max_completion_length: int | None = option(512, "The most tokens in a completion.")
    num_generations_eval: int | None = option(4, "Completions for each held-out prompt.")
    max_length: int | None = option(None, "Drop prompts too long for an answer to fit. By default the context + 1.")
    remove_unused_columns: bool = option(False, "Keep every column but the prompt from the rewards.")
    reward_model_name_or_path: str | None = option(None, "A reward model, which comes before any other reward.")

    def __post_init__(self) -> None:
        if self.load_best_model_at_end or self.save_strategy == "best":
            self.metric_for_best_model = self.metric_for_best_model or "reward"
        super().__post_init__()
        if self.beta < 0:
            raise SproutError(f"--beta must be 0 or more, not {self.beta}")
        losses = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
        require_choice("loss_type", self.loss_type, losses)
        require_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))

    @property
    def keeps_batches(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, object]:
        """Replace the rewards with their names, since `Trainer` pickles its config and they may be local functions."""
        by_name = {"reward": self.reward_names(), "reward_funcs": None}
        return vars(self) | by_name | {"_initial": self._initial | by_name}

    def to_dict(self) -> Json:
        return super().to_dict() | {"reward": self.reward_names(), "reward_funcs": None}

    def result_settings(self) -> Json:
        """Identify each reward by its name alone, so that a failing one can be fixed before a resume."""
        model = [public_name(self.reward_model_name_or_path)] if self.reward_model_name_or_path else []
        names = model + self.reward_names()
        return {"reward": names or None} | super().result_settings()


class SproutGRPOTrainer(SproutTrainer, GRPOTrainer):
    """TRL's `GRPOTrainer`, with the same losses and a faster forward and backward pass.

    Args:
        *args, **kwargs: The arguments of `trl.GRPOTrainer`. Pass `GRPOArguments` as `args` to train as the recipe does.
            `GRPOArguments` may name the rewards, in place of `reward_funcs`.

    Example:
        >>> trainer = SproutGRPOTrainer("sprout-nano", reward, args=GRPOConfig("runs/out"), train_dataset=rows)
        >>> trainer.train()
    """

    args: GRPOArguments
    num_generations: int
    num_generations_eval: int
    chat_template_kwargs: dict
    _buffered_inputs: list[dict[str, Tensor]] | None  # type: ignore[assignment]

    def __init__(self, *positional: object, **keywords: object) -> None:
        self._rows: list[Row] = []  # the dataset rows of the current batch
        self._step_batches: list[tuple[Metrics, bool, float, int]] = []  # (metrics, sampled, loss, tokens)
        self.generation = Generation()
        self.groups: list[Group] = []  # the groups that the latest step sampled, if any
        super().__init__(*positional, **keywords)
        has_other_sampler = self.rollout_func or self.use_vllm or self.use_transformers_continuous_batching
        if has_other_sampler or self.patch.fallback_reason:
            return
        reason = "a processor" if self._is_vlm else sampler_fallback_reason(self)
        if reason:
            logger.warning("The sampler does not cover %s, so TRL's own code writes the completions.", reason)
        else:
            self.rollout_func = partial(roll_out, self.patch)

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        args, rows = cast(GRPOArguments, args), parent.get("train_dataset")
        prompts = cast(int, args.generation_batch_size) // cast(int, args.num_generations)
        if isinstance(rows, Dataset) and len(rows) < prompts:
            raise SproutError(f"a step takes {prompts} prompts and the data has {len(rows)}; lower the batch size")
        parent["reward_funcs"] = recipe_rewards(args, parent.get("reward_funcs"), rows, args.answer_columns, self)
        super().build(args, parent)
        if isinstance(self.ref_model, PreTrainedModel) and not self.is_fsdp_enabled:
            # TRL loaded it again by its name, which is the base's if an adapter was merged into it.
            self.ref_model.resize_token_embeddings(count_embeddings(self.model))
            for part in ("get_decoder", "get_output_embeddings"):  # Qwen 3.5 is loaded with a vision model around them
                getattr(self.ref_model, part)().load_state_dict(getattr(self.model, part)().state_dict())

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], list | None, dict]:
        """Render the package's rows as the other recipes do, each with its own `tools` and `documents`."""
        if not (self._rows and EXAMPLE_COLUMN in self._rows[0]) or self.tools:
            prompt_ids, images, multimodal_fields = super()._tokenize_prompts(prompts)
        else:
            row_tokenizer = self.dataset_tokenizer(self.args, self.processing_class).row_tokenizer
            prompt_ids, images, multimodal_fields = [], None, {}
            for prompt, row in zip(prompts, self._rows, strict=True):
                settings = self.chat_template_kwargs | (row.get("chat_template_kwargs") or {})
                prompt_ids.append(row_tokenizer.prompt(prompt, row | {"chat_template_kwargs": settings}))
        if self.settings.resumes_exactly and not self.use_vllm:  # TRL's `generate` would run past the context
            remaining = self._context - max(map(len, prompt_ids))
            self.generation_config.max_new_tokens = min(self.max_completion_length or remaining, remaining)
        return prompt_ids, images, multimodal_fields

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """Compute TRL's loss, and tell the patch its gradient in advance where that is known.

        On fresh completions, the gradient in each log-probability is proportional to its advantage. Each micro-batch
        can then run its backward pass at once and free its activations.
        """
        self._trained_tokens = int(inputs["prompt_mask"].sum() + inputs["completion_mask"].sum())
        masks_tokens = self.top_entropy_quantile < 1 or self.off_policy_mask_threshold is not None
        off_policy = self.use_vllm or "old_per_token_logps" in inputs
        other_settings = self.beta or self.args.delta
        other_inputs = "tool_mask" in inputs or inputs["advantages"].ndim != 1
        overridden = (
            type(self)._compute_loss is not GRPOTrainer._compute_loss
            or type(self).compute_loss is not SproutGRPOTrainer.compute_loss
        )
        if masks_tokens or off_policy or other_settings or other_inputs or overridden:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        lengths = inputs["completion_mask"].sum(1)
        weights = inputs["advantages"] / (lengths.clamp(min=1) if self.loss_type in ("grpo", "sapo") else 1)
        with self.patch.expecting(weights.repeat_interleave(lengths), weights_as_grad_output):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    # The methods below give a recipe its log and its exact resume.

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not self.settings.resumes_exactly:
            return super().training_step(model, inputs, num_items_in_batch)
        if not self._step_batches:
            self.seed_step()
            self.groups = []
        self._rows = inputs
        loss = super().training_step(model, inputs, num_items_in_batch)
        metrics = self.take_metrics()
        sampled = "reward" in metrics
        if sampled:
            self.groups += Group.all_in(self._logs, self.reward_weights.tolist(), self.num_generations)
        self._step_batches.append((metrics, sampled, loss.item(), self._trained_tokens))
        if self.accelerator.sync_gradients:
            self.flow.step_metrics = self._finish_step()
        return loss

    def _finish_step(self) -> Metrics:
        """Merge the metrics of this step's batches, and record the `Generation` that a checkpoint would save."""
        batch_metrics, sampled, losses, tokens = zip(*self._step_batches, strict=True)
        self._step_batches = []
        metrics = mean_metrics(batch_metrics)
        if not any(sampled):  # a step that reuses earlier completions logs their rewards again
            metrics = self.generation.metrics | metrics
        self.generation = Generation(self._step, self._buffered_inputs, metrics)
        sums = torch.tensor([sum(losses), sum(tokens)], device=self.args.device)
        loss, num_tokens = self.accelerator.reduce(sums, "sum").tolist()
        return metrics | {"loss": loss / self.args.world_size, "tokens": num_tokens, "num_tokens": num_tokens}

    def take_metrics(self) -> Metrics:
        return {name: value for name, value in super().take_metrics().items() if name != "step_time"}

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Sample with the same seeds in every validation, so that a change in the reward comes from the model."""
        if not self.settings.resumes_exactly:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        means = self._eval_means
        seed = self.args.seed + means.micro_batches * self.args.world_size + self.args.process_index
        self._rows = inputs
        with fork_torch_rng(seed):
            result = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        metrics = mean_metrics([self.take_metrics()])  # each is its own unit, since a batch may lack a reward
        means.add(dict.fromkeys(metrics, len(inputs)), {(name, name): value for name, value in metrics.items()})
        return result

    def _get_train_sampler(self, dataset: Dataset | None = None) -> Sampler:
        sampler = cast(RepeatSampler, super()._get_train_sampler(dataset))
        if not self.settings.resumes_exactly:
            return sampler
        return EpochSeededSampler(sampler, lambda: data_seed(self.args) + int(self.state.epoch or 0))

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        super()._save_checkpoint(model, trial)
        # With `push_to_hub` outside a `Run`, `Trainer` would upload the prompts in this file.
        if self.settings.resumes_exactly and not self.args.push_to_hub:
            self.generation.save(self.args.folder / f"checkpoint-{self.state.global_step}", self.args.process_index)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.settings.resumes_exactly and isinstance(resume_from_checkpoint, str):
            self.generation = Generation.load(Path(resume_from_checkpoint), self.args.process_index, self.args.device)
            self._step, self._buffered_inputs = self.generation.micro_steps, self.generation.batches
        self._step_batches = []
        return super().train(resume_from_checkpoint, *args, **kwargs)
