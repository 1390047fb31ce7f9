"""The embeddings of new answer tokens: how they start, how fast they learn, and how they are saved."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME, AuxiliaryTrainingWrapper
from peft.utils.other import set_additional_trainable_modules
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from sprout_hf.engine.trainable_tokens import TokenLayer
from sprout_hf.loading.inspection import CausalLM, count_embeddings, without_peft
from sprout_hf.loading.models import TOKENIZER_SIZE, load_model
from sprout_hf.loading.registration import ADAPTER_CONFIG, BASE_RECORD
from sprout_hf.tasks.training.fixed_pieces import Piece
from sprout_hf.utils.isolation import fork_torch_rng

_WORD = re.compile(r"[^\W_]+")
_RATE_OVER_SCALE = 0.04  # a new token's peak learning rate, over the standard deviation of the embeddings
_MEASURED_ROWS = 4096


def adapts_embeddings(model: CausalLM) -> bool:
    """Return whether an adapter already trains the embeddings or the head, which then cannot grow."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return any(isinstance(layer, AuxiliaryTrainingWrapper) or hasattr(layer, "base_layer") for layer in layers)


def trains_tokens(model: CausalLM) -> bool:
    return isinstance(model, PeftModel) and bool(getattr(model.active_peft_config, "trainable_token_indices", None))


def add_embeddings(model: CausalLM, tokenizer: PreTrainedTokenizerBase, new: Mapping[int, Piece]) -> None:
    """Start each `new` token as the mean embedding of its words. Under LoRA, make those rows trainable."""
    base = without_peft(model)
    if count_embeddings(base) <= max(new):  # some models have spare rows
        with fork_torch_rng(0):
            base.resize_token_embeddings(max(new) + 1, mean_resizing=False)
    setattr(base.config, TOKENIZER_SIZE, max(new) + 1)
    layers = _token_layers(base)
    for token, piece in new.items():
        words = "".join(f" {word}" for word in _WORD.findall(piece.name))
        ids = tokenizer.encode(words or piece.text, add_special_tokens=False)
        if words and piece.text.endswith((': "', ':"')):
            # Weight the quote that opens the value as much as the key's words, since the model copies after a quote.
            ids += tokenizer.encode(' "', add_special_tokens=False)[-1:] * len(ids)
        for layer in layers:
            weight = cast(Tensor, layer.weight).data
            weight[token] = weight[ids].float().mean(0)
    if isinstance(model, PeftModel):
        config = cast(LoraConfig, model.active_peft_config)
        config.trainable_token_indices = {name: list(new) for name, layer in base.named_modules() if layer in layers}
        set_additional_trainable_modules(base, config, base.config.to_dict(), model.active_adapter)
        for parameter in _trained_rows(base):
            parameter.data = parameter.data.float()


def _token_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the embedding, and the head unless it is tied to that."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return layers[:1] if model.config.get_text_config().tie_word_embeddings else layers


def _trained_rows(model: PreTrainedModel) -> list[Tensor]:
    return [layer.trained for layer in map(TokenLayer, _token_layers(model)) if layer.trained is not None]


class TokenLearningRate(TrainerCallback):
    """Gives the `new` tokens a higher learning rate, since they have much further to move than any other weight.

    An optimizer has one rate for a whole embedding, so this lengthens each step of those rows after it is taken.
    """

    def __init__(self, model: CausalLM, new: list[int], learning_rate: float) -> None:
        self.layers = list(map(TokenLayer, _token_layers(without_peft(model))))
        self.new = slice(min(new), max(new) + 1)
        scales = [cast(Tensor, layer.base.weight).data[:_MEASURED_ROWS].float().std().item() for layer in self.layers]
        self.factors = [_RATE_OVER_SCALE * scale / learning_rate for scale in scales]

    def _rows(self) -> list[Tensor]:
        return [
            cast(Tensor, layer.base.weight).data[self.new] if layer.trained is None else layer.trained.data
            for layer in self.layers
        ]

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._before = [rows.clone() for rows in self._rows()]

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        for rows, before, factor in zip(self._rows(), self._before, self.factors, strict=True):
            rows.copy_(torch.lerp(before, rows, factor))


def replace_by_merged_model(folder: Path) -> None:
    """Replace the adapter in `folder` by the whole model.

    `pipeline` opens an adapter with its base's tokenizer, which lacks the new tokens, and vLLM takes no such adapter.
    """
    model, tokenizer = load_model(folder, device="cpu", dequantize=True)
    setattr(model.config, TOKENIZER_SIZE, len(tokenizer))
    model.generation_config = GenerationConfig.from_pretrained(folder)
    for name in (ADAPTER_CONFIG, SAFETENSORS_WEIGHTS_NAME, BASE_RECORD):
        (folder / name).unlink(missing_ok=True)
    model.save_pretrained(str(folder))
