"""A small model of each architecture that the engine covers, and of some that it does not."""

import pytest
import torch
from helpers import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from sprout_hf.engine.attention import LLAMA_STYLE

OTHERS = {"gpt2": {}, "gemma2": {"sliding_window": 8, "head_dim": 8}, "windowed mistral": {"sliding_window": 8}}


def build(kind):
    if kind in ("sprout", "learned"):
        return tiny_model(position_embedding_type="rope" if kind == "sprout" else kind)
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
    sizes |= {"logits_scaling": 3.0} if kind == "granite" else {}
    sizes |= OTHERS.get(kind, {"sliding_window": None}) | {"bos_token_id": 0, "eos_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind.split()[-1], **sizes)).eval()


every_kind = pytest.mark.parametrize("kind", [*LLAMA_STYLE, "learned", *OTHERS])
