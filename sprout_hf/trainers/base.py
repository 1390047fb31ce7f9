"""What the trainers share: their parent's arguments, the engine, and a recipe's set-up."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from datasets import Dataset, IterableDataset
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
from sprout_hf.errors import SproutError, blame, first_line
from sprout_hf.loading.models import CausalLM, complete_stop_tokens, context_of, load_config, without_peft
from sprout_hf.overriding import overriding
from sprout_hf.trainers.configs import Origin, RecipeConfig
from sprout_hf.trainers.muon import MuonWithAdamW
from sprout_hf.trainers.schedule import Schedule
from sprout_hf.trainers.speed import attach_seam
from sprout_hf.trainers.tokens import Tokenizing
from sprout_hf.trainers.updates import WholeUpdates

logger = logging.getLogger(__name__)

Given = dict[str, Any]  # the arguments of the parent's constructor, by name

_SHORT_ORDER = ("model", "args", "train_dataset", "eval_dataset", "replay_dataset")


class SproutTrainer(WholeUpdates):
    """With TRL's config, TRL's trainer with `speed_up`. With a recipe's config, that recipe's trainer."""

    def __init__(self, *positional: object, **keywords: object) -> None:
        given = self._name_arguments(positional, keywords)
        args, replay = given.get("args"), given.pop("replay_dataset", None)
        if isinstance(given.get("model"), Path) or (
            isinstance(given.get("model"), str) and nano_version(given["model"])
        ):
            origin = args.origin if isinstance(args, RecipeConfig) else Origin()
            given["model"] = origin.model(str(given["model"]))
        self.as_recipe, self.replay_dataset = isinstance(args, RecipeConfig), None
        self.in_parts = isinstance(args, RecipeConfig) and args.purpose != "prompts"
        if replay is not None and self.as_recipe and not self.in_parts:
            raise SproutError("GRPO takes no replay_dataset; --beta holds it near the starting model")
        if not isinstance(args, RecipeConfig):
            if replay is not None:
                raise SproutError("replay_dataset needs a recipe's config, such as SFTArguments, in place of TRL's")
            super().__init__(**given)
            attach_seam(self, None)
            return

        model = given["model"]
        self._config = load_config(model, args.trust_remote_code) if isinstance(model, str) else model.config
        self._context = context_of(self._config)
        if isinstance(model, str) and getattr(args, "chat_template_path", None):
            self._config.get_text_config().vocab_size = None  # TRL will resize the model that it loads
        if given.get("eval_dataset") is None:
            if args.load_best_model_at_end or args.save_strategy == "best":
                raise SproutError("the best model is chosen by validation, and this data has no rows for that")
            args.eval_strategy = IntervalStrategy.NO
        args.eval_on_start &= args.eval_strategy != "no"
        # Without its own seed, the order of the rows would follow the last call of `torch.manual_seed`.
        with overriding(args, data_seed=data_seed(args)), self.setting_up(args, given), _master_weights(model, args):
            try:
                super().__init__(**given)
            except SproutError:
                raise
            except (ValueError, ImportError, NotImplementedError) as error:  # how the libraries refuse settings
                raise SproutError(first_line(error)) from error
        if isinstance(self.processing_class, PreTrainedTokenizerBase):
            complete_stop_tokens(self.model, self.processing_class)
        attach_seam(self, args.micro_batch_tokens, even_if_uncovered=True)
        self.schedule = Schedule(args)
        callbacks = self.callback_handler.callbacks
        callbacks[:] = [self.schedule if type(own) is DefaultFlowCallback else own for own in callbacks]
        if replay is not None:
            self.replay_dataset = self.tokenizing(args, self.processing_class)(replay, True, plain_text=True)
        rows = args.per_device_train_batch_size * args.world_size
        too_few = self.in_parts and isinstance(self.train_dataset, Dataset) and len(self.train_dataset) < rows
        if args.dataloader_drop_last and too_few:
            raise SproutError("--dataloader_drop_last leaves no batch: the data has fewer rows than one")

    def _name_arguments(self, positional: tuple, keywords: Given) -> Given:
        """The parent's order, or `(model, args, train_dataset, ...)`, which could not be meant in that order."""
        short = len(positional) > 1 and isinstance(positional[1], TrainingArguments)
        short = short and (len(positional) == 2 or isinstance(positional[2], Dataset | IterableDataset))
        names = _SHORT_ORDER if short else tuple(inspect.signature(super().__init__).parameters)
        named = dict(zip(names, positional, strict=False))
        if len(named) < len(positional) or named.keys() & keywords.keys():
            raise TypeError(f"{type(self).__name__} got too many arguments, or one of them twice")
        return named | keywords

    @contextmanager
    def setting_up(self, args: RecipeConfig, given: Given) -> Iterator[None]:
        """Around the parent's constructor, in a recipe. It may change `given`."""
        yield

    def tokenizing(self, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | ProcessorMixin) -> Tokenizing:
        if not isinstance(args, RecipeConfig) or not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise SproutError("a processor's rows are for TRL to prepare; pass --dataset_preparation trl")
        return Tokenizing(args, tokenizer, self._config)

    def tokenizes(self, args: TrainingArguments, dataset: object) -> bool:
        """Whether the package turns these rows into tokens. A stream, and rows that have tokens, are left to TRL."""
        own = isinstance(args, RecipeConfig) and args.dataset_preparation == "sprout"
        return own and isinstance(dataset, Dataset) and "input_ids" not in dataset.column_names

    def planned_steps(self) -> tuple[int, int]:
        """In an epoch, and in all."""
        _, per_epoch, *_, total = self.set_initial_training_values(self.args, self.get_train_dataloader())
        return per_epoch, total

    def create_optimizer(self, model: CausalLM | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and self.args.optim == "muon":
            if self.is_fsdp_enabled:
                raise SproutError("--optim muon needs whole matrices, so it cannot run under FSDP")
            self.optimizer = MuonWithAdamW(model or self.model, self.args)
        return super().create_optimizer(model)

    def try_the_optimizer(self) -> None:
        """Refuse its settings now, and not after the run's folder is written."""
        args, weight = self.args, torch.nn.Parameter(torch.zeros(2, 2))
        name = getattr(args.optim, "value", args.optim)
        with blame(f"cannot set up --optim {name} with its schedule"):
            if self.optimizer is None and self.optimizer_cls_and_kwargs is None and name != "muon":
                # The layerwise ones would put hooks on the model.
                with overriding(args, optim=OptimizerNames(name.removesuffix("_layerwise"))):
                    cls, options = self.get_optimizer_cls_and_kwargs(args, without_peft(self.model))
                if not options.keys() & {"params", "model"}:
                    cls([weight], **options)
            if self.lr_scheduler is None:
                trial = torch.optim.SGD([weight], args.learning_rate)
                get_scheduler(args.lr_scheduler_type, trial, 1, 9, cast(dict, args.lr_scheduler_kwargs))

    def _send_telemetry(self) -> None:
        pass


@contextmanager
def _master_weights(model: CausalLM | str, args: RecipeConfig) -> Iterator[None]:
    """In 16 bits, most steps are too small to move a weight. TRL would also narrow an adapter on a quantized base."""
    keeps = args.master_weights and not args.origin.version_1 and not isinstance(model, str)
    trained = [own for own in cast(CausalLM, model).parameters() if own.requires_grad] if keeps else []
    before = [own.data for own in trained]
    yield
    still = [(own, data) for own, data in zip(trained, before, strict=True) if own.requires_grad]
    if any(data.dtype != torch.float32 for _, data in still):
        logger.warning("Note: the trained weights are kept in float32; --master_weights false leaves them in --dtype.")
    for own, data in still:
        if own.dtype != torch.float32:
            own.data = data.to(own.device, torch.float32)


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
