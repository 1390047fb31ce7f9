"""Supervised fine-tuning, and pretraining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import FusedCausalLMOutput

from sprout_hf.overriding import overriding
from sprout_hf.trainers.base import Given, SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.parts import Batch, Part
from sprout_hf.trainers.updates import Terms


class SproutSFTTrainer(SproutTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, faster. It takes the same arguments, and with `SFTArguments` also a `replay_dataset`."""

    paired = False
    token_columns = ("input_ids",)

    @contextmanager
    def setting_up(self, args: RecipeConfig, given: Given) -> Iterator[None]:
        self._assistant_only_loss = getattr(args, "assistant_only_loss", None)
        own = self.tokenizes(args, given.get("train_dataset")) and not given.get("formatting_func")
        args.remove_unused_columns &= not own  # the token weights are a column
        # TRL would look in the template for a mask that the package makes without it.
        with overriding(args, assistant_only_loss=bool(self._assistant_only_loss) and not own):
            yield

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable[[dict], str] | None,
        dataset_name: str,
    ) -> Dataset:
        if formatting_func or not self.tokenizes(args, dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        with overriding(args, assistant_only_loss=self._assistant_only_loss):
            tokenizing = self.tokenizing(args, processing_class)
        tokens = tokenizing(dataset, training=dataset_name == "train")
        if packing:
            with overriding(args, max_length=tokenizing.limit):
                return super()._prepare_dataset(tokens, processing_class, args, True, None, dataset_name)
        return tokens.shuffle(seed=args.seed) if args.shuffle_dataset else tokens

    def model_inputs(self, batch: Batch) -> Batch:
        return batch

    def loss_terms(self, loss: Tensor, output: FusedCausalLMOutput, part: Part) -> Terms:
        if part.weights is None:
            return {"weight": loss}
        losses = -output["log_probs"][output.label_mask]
        if getattr(self.args, "loss_type", None) == "dft":
            losses = losses * (-losses).exp().detach()
        return {"weight": loss - losses.mean() + part.weighted_mean(losses)}
