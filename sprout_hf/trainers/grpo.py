"""Group relative policy optimization."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput
from trl.trainer.utils import RepeatSampler

from sprout_hf.data.cases import CASE
from sprout_hf.data.records import Row
from sprout_hf.errors import SproutError
from sprout_hf.guest import own_torch_randomness
from sprout_hf.loading.models import count_embeddings
from sprout_hf.overriding import overriding
from sprout_hf.trainers.base import Given, SproutTrainer, data_seed
from sprout_hf.trainers.generations import EpochSeeded, Generation, Group, means_of
from sprout_hf.trainers.methods import GRPORecipeConfig
from sprout_hf.trainers.rewarding import recipe_rewards
from sprout_hf.trainers.rollouts import roll_out, unsampled
from sprout_hf.trainers.schedule import Metrics
from sprout_hf.trainers.speed import weights_as_slopes
from sprout_hf.trainers.stock_grpo import GRPOTrainer

logger = logging.getLogger(__name__)


class SproutGRPOTrainer(SproutTrainer, GRPOTrainer):
    """TRL's `GRPOTrainer`, faster. It takes the same arguments. `GRPOArguments` may name the rewards."""

    args: GRPORecipeConfig
    num_generations: int
    num_generations_eval: int
    chat_template_kwargs: dict
    _buffered_inputs: list[dict[str, Tensor]] | None  # type: ignore[assignment]

    def __init__(self, *positional: object, **keywords: object) -> None:
        self._rows: list[Row] = []
        self._unfinished: list[tuple[Metrics, bool, float, int]] = []  # the batches of this step so far
        self.generation = Generation()
        self.groups: list[Group] = []  # of the latest step, if it sampled any
        super().__init__(*positional, **keywords)
        if self.rollout_func or self.use_vllm or self.use_transformers_continuous_batching or self.seam.uncovered:
            return
        if reason := "a processor" if self._is_vlm else unsampled(self):
            logger.warning("The sampler does not cover %s, so TRL's own code writes the completions.", reason)
        else:
            self.rollout_func = partial(roll_out, self.seam)

    @contextmanager
    def setting_up(self, args: GRPORecipeConfig, given: Given) -> Iterator[None]:  # type: ignore[override]
        rows, prompts = (
            given.get("train_dataset"),
            cast(int, args.generation_batch_size) // cast(int, args.num_generations),
        )
        if isinstance(rows, Dataset) and len(rows) < prompts:
            raise SproutError(f"a step takes {prompts} prompts and the data has {len(rows)}; lower the batch size")
        given["reward_funcs"] = recipe_rewards(args, given.get("reward_funcs"), rows, self)
        yield
        if isinstance(self.ref_model, PreTrainedModel) and not self.is_fsdp_enabled:
            # TRL loaded it again by its name, which is the base's if an adapter was merged into it.
            self.ref_model.resize_token_embeddings(count_embeddings(self.model))
            self.ref_model.load_state_dict(self.model.state_dict())

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], list | None, dict]:
        """The package's rows are rendered as in the other recipes, each with its own tools and documents."""
        if not (self._rows and CASE in self._rows[0]) or self.tools:
            found = super()._tokenize_prompts(prompts)
        else:
            encoder, found = self.tokenizing(self.args, self.processing_class).encoder, (list[list[int]](), None, {})
            for prompt, row in zip(prompts, self._rows, strict=True):
                settings = self.chat_template_kwargs | (row.get("chat_template_kwargs") or {})
                found[0].append(encoder.prompt(prompt, row | {"chat_template_kwargs": settings}))
        if self.as_recipe and not self.use_vllm:  # TRL's `generate` would run past the context
            room = self._context - max(map(len, found[0]))
            self.generation_config.max_new_tokens = min(self.max_completion_length or room, room)
        return found

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """On fresh completions, the slope in each log-probability is its advantage, so no activations need to wait."""
        self._trained_tokens = int(inputs["prompt_mask"].sum() + inputs["completion_mask"].sum())
        changed = self.beta or self.top_entropy_quantile < 1 or self.off_policy_mask_threshold is not None
        changed = changed or self.use_vllm or self.args.fp16 or self.args.delta or "old_per_token_logps" in inputs
        if changed or "tool_mask" in inputs or type(self)._compute_loss is not GRPOTrainer._compute_loss:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if type(self).compute_loss is not SproutGRPOTrainer.compute_loss or inputs["advantages"].ndim != 1:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        lengths = inputs["completion_mask"].sum(1)
        weights = inputs["advantages"] / (lengths.clamp(min=1) if self.loss_type in ("grpo", "sapo") else 1)
        with overriding(self.seam, slopes=weights_as_slopes, token_weights=weights.repeat_interleave(lengths)):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    # A recipe's log and exact resume

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not self.as_recipe:
            return super().training_step(model, inputs, num_items_in_batch)
        if not self._unfinished:
            self.seed_step()
            self.groups = []
        with overriding(self, _rows=inputs):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if sampled := "reward" in (metrics := self.take_metrics()):
            self.groups += Group.all_in(self._logs, self.reward_weights.tolist(), self.num_generations)
        self._unfinished.append((metrics, sampled, loss.item(), self._trained_tokens))
        if self.accelerator.sync_gradients:
            self.schedule.step = self._finish_step()
        return loss

    def _finish_step(self) -> Metrics:
        noted, sampled, losses, tokens = zip(*self._unfinished, strict=True)
        self._unfinished = []
        # Completions that serve several steps give each of them their rewards.
        metrics = means_of(noted) if any(sampled) else self.generation.metrics | means_of(noted)
        self.generation = Generation(self._step, self._buffered_inputs, metrics)
        sums = self.accelerator.reduce(
            torch.tensor([sum(losses), sum(tokens)], device=self.args.device), "sum"
        ).tolist()
        return metrics | {"loss": sums[0] / self.args.world_size, "tokens": sums[1], "num_tokens": sums[1]}

    def take_metrics(self) -> Metrics:
        return {name: value for name, value in super().take_metrics().items() if name != "step_time"}

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Every validation has the same seeds, so that a change in its reward is the model's."""
        if not self.as_recipe:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        means = self._validation[0]
        seed = self.args.seed + means.parts * self.args.world_size + self.args.process_index
        with overriding(self, _rows=inputs), own_torch_randomness(seed):
            result = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        metrics = means_of([self.take_metrics()])  # each is its own unit, since a batch may lack a reward
        means.add(dict.fromkeys(metrics, len(inputs)), {(name, name): value for name, value in metrics.items()})
        return result

    def _get_train_sampler(self, dataset: Dataset | None = None) -> Sampler:
        sampler = cast(RepeatSampler, super()._get_train_sampler(dataset))
        return (
            EpochSeeded(sampler, lambda: data_seed(self.args) + int(self.state.epoch or 0))
            if self.as_recipe
            else sampler
        )

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        super()._save_checkpoint(model, trial)
        if self.as_recipe and not self.args.push_to_hub:  # outside a `Run`, `Trainer` would upload these prompts
            self.generation.save(self.args.folder / f"checkpoint-{self.state.global_step}", self.args.process_index)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.as_recipe and isinstance(resume_from_checkpoint, str):
            self.generation = Generation.load(Path(resume_from_checkpoint), self.args.process_index, self.args.device)
            self._step, self._buffered_inputs = self.generation.micro_steps, self.generation.batches
        self._unfinished = []
        return super().train(resume_from_checkpoint, *args, **kwargs)
