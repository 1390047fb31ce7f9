"""Supervised fine-tuning, and pretraining."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import ClassVar, Literal, cast

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tokenization.rows import Purpose, Row
from sprout_hf.trainers.base import ParentArguments, SproutTrainer
from sprout_hf.trainers.columns import LANGUAGE_MODELING, TokenColumns
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.micro_batches import Batch, MicroBatch, Terms
from sprout_hf.utils.options import option


@dataclass
class SFTArguments(RecipeConfig, SFTConfig):
    """TRL's `SFTConfig` with the recipe's defaults and settings. `training/` adds the flags of a `token_weigher`."""

    method: ClassVar[str] = "sft"
    trains_on_answers: ClassVar[bool] = True
    purpose: ClassVar[Purpose] = "supervised"
    collator_columns: ClassVar[TokenColumns] = LANGUAGE_MODELING

    learning_rate: float = option(
        2e-4, "The peak learning rate. By default 0.0002, or for LoRA on a small file, up to 0.002."
    )
    num_train_epochs: float = option(3.0, "Passes over the data. By default 3, or for a small file, 1 to 6.")
    per_device_train_batch_size: int = option(
        16, "Rows in each update, for each process and accumulation step. By default 16, or for a small file, 4 to 16."
    )
    assistant_only_loss: bool | None = option(  # type: ignore[assignment]
        None, "Train every answer of a conversation, which is the default. false trains only the last."
    )

    def __post_init__(self) -> None:
        if self.dataset_kwargs:  # only TRL's preparation reads them
            self.dataset_preparation = "trl"
        super().__post_init__()
        if self.token_weigher and (self.packing or self.label_smoothing_factor):
            raise SproutError("token weights cannot be used with --packing or --label_smoothing_factor")

    @property
    def trains_every_answer(self) -> bool:
        if self.assistant_only_loss is not None:
            return self.assistant_only_loss
        return self.completion_only_loss is None and self.dataset_preparation == "sprout" and self.purpose != "text"

    def result_settings(self) -> Json:
        return super().result_settings() | {"assistant_only_loss": self.trains_every_answer}


@dataclass
class PretrainArguments(SFTArguments):
    """The settings of SFT, with the defaults for training a new model on plain text."""

    method: ClassVar[str] = "pretrain"
    trains_on_answers: ClassVar[bool] = False
    purpose: ClassVar[Purpose] = "text"
    inapplicable: ClassVar[tuple[str, ...]] = (
        *("assistant_only_loss", "completion_only_loss", "truncation_mode", "packing", "packing_strategy"),
        *("eval_packing", "eos_token", "chat_template_path", "model_init_kwargs", "trust_remote_code"),
    )

    learning_rate: float = option(3e-3, "The peak learning rate.")
    num_train_epochs: float = option(3.0, "Passes over the text.")
    per_device_train_batch_size: int = option(8, "Context-sized windows in each update, for each process.")
    weight_decay: float = option(0.1, "Weight decay on matrices, the embedding too.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(
        default="auto", kw_only=True, metadata={"help": "The type to compute in. The weights are float32."}
    )

    def __post_init__(self) -> None:
        if self.dtype != "auto":
            self.bf16 = self.dtype == "bfloat16"
            self.fp16 = self.dtype == "float16"
            self.pin("fp16")
        super().__post_init__()


class UnpackingCollator(DataCollatorForLanguageModeling):
    """Pads each sequence of a packed row as a row of its own."""

    def torch_call(self, examples: list[Row]) -> Row:
        rows: list[Row] = []
        for example in examples:
            columns = [name for name in ("input_ids", "labels") if name in example]
            lengths = example.get("seq_lengths", [len(example["input_ids"])])
            for start, end in pairwise([0, *accumulate(lengths)]):
                rows.append({name: example[name][start:end] for name in columns})
        return super().torch_call(rows)


class SproutSFTTrainer(SproutTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, with the same losses and a faster forward and backward pass.

    Args:
        *args, **kwargs: The arguments of `trl.SFTTrainer`. Pass `SFTArguments` as `args` to train as the recipe does.
        replay_dataset: Plain text to mix into every update. It needs `SFTArguments`.

    Example:
        >>> trainer = SproutSFTTrainer("sprout-nano", args=SFTConfig("runs/out"), train_dataset=rows)
        >>> trainer.train()
    """

    paired = False
    token_columns = ("input_ids",)

    def build(self, args: RecipeConfig, parent: ParentArguments) -> None:
        args = cast(SFTArguments, args)
        if not self.should_tokenize(parent.get("train_dataset")) or parent.get("formatting_func"):
            args.assistant_only_loss = bool(args.assistant_only_loss)  # TRL prepares these rows, under its default
            super().build(args, parent)
        else:
            args.remove_unused_columns = False  # keep the column of token weights
            self._tokenizing_args = copy.copy(args)
            # The package builds the answers' mask itself, so the chat template needs no `{% generation %}`.
            self.build_parent(parent, assistant_only_loss=False)
        # A convolution or a recurrent state would carry one sequence of a packed row over into the next.
        layer_types = set(getattr(self._config.get_text_config(), "layer_types", None) or ())
        if layer_types - {"full_attention", "sliding_attention"} and self.padding_free:  # as TRL packs such a model
            padding = {name: getattr(self.data_collator, name) for name in ("pad_token_id", "pad_to_multiple_of")}
            self.data_collator = UnpackingCollator(**padding)

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable[[dict], str] | None,
        dataset_name: str,
    ) -> Dataset:
        if formatting_func or not self.should_tokenize(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        tokenizing = self.dataset_tokenizer(getattr(self, "_tokenizing_args", args), processing_class)
        tokens = tokenizing(dataset, weighted=dataset_name == "train")
        if packing:
            packing_args = copy.copy(args)
            packing_args.max_length = tokenizing.limit
            return super()._prepare_dataset(tokens, processing_class, packing_args, True, None, dataset_name)
        return tokens.shuffle(seed=args.seed) if args.shuffle_dataset else tokens

    def model_inputs(self, batch: Batch) -> Batch:
        return batch

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, micro_batch: MicroBatch) -> Terms:
        if micro_batch.weights is None:
            return {"weight": loss}
        losses = -output["log_probs"][output.label_mask]
        if getattr(self.args, "loss_type", None) == "dft":
            losses = losses * (-losses).exp().detach()
        # Swap the plain mean for the weighted one, which keeps any auxiliary loss.
        return {"weight": loss - losses.mean() + micro_batch.weighted_mean(losses)}
