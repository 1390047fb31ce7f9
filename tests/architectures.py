"""A small model of each architecture that the engine covers, and of some that it does not."""

import pytest
import torch
from helpers import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from sprout_hf.engine.families import FAMILIES

WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
OTHERS = {"gpt2": {}, "gemma2": {"sliding_window": 8, "head_dim": 8}, "cohere": {}}
SETTINGS = OTHERS | {
    "granite": {"logits_scaling": 3.0},
    "gemma3_text": WINDOW | {"head_dim": 8, "query_pre_attn_scalar": 12, "final_logit_softcapping": 4.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "windowed mistral": {"sliding_window": 8},
    "windowed qwen3": WINDOW | {"use_sliding_window": True},
}


def build(kind):
    if kind in ("sprout", "learned"):
        return tiny_model(position_embedding_type="rope" if kind == "sprout" else kind)
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
    sizes |= {"sliding_window": None, "bos_token_id": 0, "eos_token_id": 0} | SETTINGS.get(kind, {})
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind.split()[-1], **sizes)).eval()


UNPADDED = [model_type for model_type, family in FAMILIES.items() if family.unpadded]
every_kind = pytest.mark.parametrize("kind", list(dict.fromkeys([*UNPADDED, "learned", *SETTINGS])))
