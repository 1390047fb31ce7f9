"""What a loaded model says about itself: its context, its embeddings and the tokens at which it stops."""

import re
from contextlib import suppress
from typing import cast

import torch
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.rows import UnusableRecord

CausalLM = PreTrainedModel | PeftModel


def without_peft(model: CausalLM) -> PreTrainedModel:
    """Return the Transformers model inside. It still runs any LoRA layers, which PEFT puts in its modules."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def count_embeddings(model: CausalLM) -> int:
    return len(cast(torch.nn.Embedding, model.get_input_embeddings()).weight)


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048


def row_limit(context: int, max_length: int | None) -> int:
    """Return the most tokens that a row may have. The last token is only a target, so context + 1 of them fit."""
    if max_length is not None and not 2 <= max_length <= context + 1:
        raise SproutError(f"--max_length must be between 2 and {context + 1}, this model's context + 1")
    return max_length or context + 1


def stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return every token that ends generation, starting with the tokenizer's EOS token."""
    listed = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def answer_end_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the stop tokens that complete an answer. <|endoftext|> counts only if it is the tokenizer's EOS token."""
    separator = tokenizer.get_added_vocab().get("<|endoftext|>")
    return {token for token in stop_tokens(model, tokenizer) if token != separator or token == tokenizer.eos_token_id}


def complete_stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make generation stop where the chat template ends a turn, which a base model's config may not know."""
    model.generation_config.eos_token_id = list(
        dict.fromkeys([*stop_tokens(model, tokenizer), *turn_end_tokens(tokenizer)])
    )
    _unset_ineffective_settings(model.generation_config)


def turn_end_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens with which the chat template ends an answer or a tool call."""
    if tokenizer.chat_template and tokenizer.eos_token:
        with suppress(UnusableRecord):
            return cast(list[int], tokenizer.convert_tokens_to_ids(ChatFormat(tokenizer).stop_tokens))
    return []


def _unset_ineffective_settings(config: GenerationConfig) -> None:
    """Unset what Transformers ignores but refuses to save, such as a `temperature` without `do_sample`."""
    try:
        config.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"(?m)^- `(\w+)`", str(error)):  # only the error message lists them
            setattr(config, name, None)


def is_quantized(model: CausalLM) -> bool:
    return getattr(without_peft(model), "hf_quantizer", None) is not None
