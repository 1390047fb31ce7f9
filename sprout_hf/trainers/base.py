"""`SproutTrainer`, the base of the package's trainers: how one is built, with its tokenizer and optimizer."""

import copy
import inspect
import logging
import threading
from pathlib import Path
from typing import Any, cast

import torch
from datasets import Dataset
from transformers import (
    DefaultFlowCallback,
    IntervalStrategy,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainingArguments,
    get_scheduler,
)
from transformers.training_args import OptimizerNames

from sprout_hf.assets import nano_version
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.loading.configs import load_config
from sprout_hf.loading.inspection import CausalLM, complete_stop_tokens, context_length, without_peft
from sprout_hf.loading.names import locate
from sprout_hf.trainers.configs import RecipeConfig, RecipeFlowCallback, TrainerSettings
from sprout_hf.trainers.muon import MuonWithAdamW
from sprout_hf.trainers.patching import attach_patch
from sprout_hf.trainers.tokens import DatasetTokenizer
from sprout_hf.trainers.updates import MicroBatchTrainer
from sprout_hf.utils.isolation import overriding

logger = logging.getLogger(__name__)

ParentArguments = dict[str, Any]  # the keyword arguments for the constructor of TRL's trainer


class SproutTrainer(MicroBatchTrainer):
    """The base of every method's trainer. What each does beyond TRL's is decided by `self.settings`."""

    is_in_run = False  # set by a `Run`, which writes the model card itself

    def __init__(self, *positional: object, replay_dataset: Dataset | None = None, **keywords: object) -> None:
        parent: ParentArguments = inspect.signature(super().__init__).bind(*positional, **keywords).arguments
        args, model = parent.get("args"), parent.get("model")
        self.settings = args if isinstance(args, TrainerSettings) else TrainerSettings()
        if replay_dataset is not None and not self.settings.splits_updates:
            raise SproutError("replay_dataset needs a recipe's config, such as SFTArguments; for GRPO, use --beta")
        if isinstance(model, str | Path):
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
            self.replay_dataset = self.dataset_tokenizer(self.args, self.processing_class)(
                replay_dataset, plain_text=True
            )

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
        if args.eval_strategy == "no":
            args.eval_on_start = False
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
        self.flow = RecipeFlowCallback(args)
        callbacks = self.callback_handler.callbacks
        for index, callback in enumerate(callbacks):
            if type(callback) is DefaultFlowCallback:
                callbacks[index] = self.flow
        if args.dataloader_drop_last and args.splits_updates:
            self._require_a_whole_batch(args)

    def _require_a_whole_batch(self, args: RecipeConfig) -> None:
        batch_size = args.per_device_train_batch_size * args.world_size
        if isinstance(self.train_dataset, Dataset) and len(self.train_dataset) < batch_size:
            raise SproutError(
                "--dataloader_drop_last leaves no batch: the data has fewer rows than one; leave that flag out"
            )

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        """Call the constructor of TRL's trainer. Subclasses override this to adjust the `parent` arguments first."""
        self.build_parent(parent)

    def build_parent(self, parent: ParentArguments, **settings: object) -> None:
        """Call the constructor of TRL's trainer. `settings` override the config's fields only while it runs.

        It cannot be given a copy of the config, because it keeps that object and writes to it.
        """
        with overriding(parent["args"], **settings):
            super().__init__(**parent)

    def dataset_tokenizer(
        self, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | ProcessorMixin
    ) -> DatasetTokenizer:
        if not isinstance(args, RecipeConfig) or not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise SproutError("a processor's rows are for TRL to prepare; pass --dataset_preparation trl")
        return DatasetTokenizer(args, tokenizer, self._config)

    def should_tokenize(self, dataset: object) -> bool:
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
        if not self.is_in_run:
            super().create_model_card(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Restore the RNG state, except for a run in a background thread, which must leave the application's alone.

        Such a run still resumes exactly, because each step seeds itself.
        """
        if not self.is_in_run or threading.current_thread() is threading.main_thread():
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
