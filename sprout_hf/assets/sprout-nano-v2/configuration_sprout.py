"""Sprout's configuration."""

import math
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig


@strict
class SproutConfig(PreTrainedConfig):
    """The defaults are the original's main size, with 29,368,832 parameters.

    Args:
        intermediate_size: By default 8/3 of `hidden_size`, rounded up to a multiple of 256.
        position_embedding_type: `"rope"` rotates queries and keys; `"learned"` adds a table to the embeddings.
        eos_token_id: By default `<|end|>` and `<|endoftext|>`, which close an answer and a plain document.
        pad_token_id: By default `<|endoftext|>`.
    """

    model_type = "sprout"
    keys_to_ignore_at_inference = ["cache"]

    vocab_size: int = 4096
    hidden_size: int = 512
    intermediate_size: int | None = None
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    max_position_embeddings: int = 512
    position_embedding_type: str = "rope"
    rope_parameters: dict | None = None
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = 256 * math.ceil(8 * self.hidden_size / 3 / 256)
        if self.eos_token_id is None:
            self.eos_token_id = [self.vocab_size - 1, self.vocab_size - 4]
        if self.pad_token_id is None:
            self.pad_token_id = self.vocab_size - 4
        super().__post_init__(**kwargs)
        # Saving lists only the saved class, which would leave the other Auto classes unable to load the folder.
        self.auto_map = {
            "AutoConfig": "configuration_sprout.SproutConfig",
            "AutoModel": "modeling_sprout.SproutModel",
            "AutoModelForCausalLM": "modeling_sprout.SproutForCausalLM",
            "AutoModelForSequenceClassification": "modeling_sprout.SproutForSequenceClassification",
        }

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def validate_architecture(self) -> None:
        if min(self.hidden_size, self.num_hidden_layers, self.num_attention_heads, self.max_position_embeddings) < 1:
            raise ValueError("the width, depth, number of heads and context must be positive")
        if self.position_embedding_type not in ("rope", "learned"):
            raise ValueError(f"position_embedding_type is 'rope' or 'learned', not {self.position_embedding_type!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"hidden_size {self.hidden_size} is not a multiple of {self.num_attention_heads} heads")
        if self.position_embedding_type == "rope" and self.head_dim % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_dim}")
        if (self.rope_parameters or {}).get("rope_type", "default") != "default":
            raise ValueError("Sprout has no rotary scaling: rope_type must be 'default'")
