"""One decoding step of a small Llama-shaped model on a CPU, where calling its modules takes longer than its arithmetic.

It works on a copy of the weights: any LoRA is merged in, each norm's scale is folded into the next matrix, and matrices
that read the same input are joined. So the model must not change while it is in use.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from sprout_hf.engine.llama_shape import adapters_of, embed, is_llama_shaped, is_plain_linear
from sprout_hf.engine.matmul import frozen_linear

# (layer, query, key, value), each (rows, heads, head_dim), to (rows, heads * head_dim)
AttendOne = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_MOST_PARAMETERS = 500_000_000  # they are held twice
_PARAMETERS_PER_STEP = 10_000_000  # that can be copied in the time that one step saves


def steps_before_fusing(model: Any) -> float:
    """A short job would not repay the copy. Infinite for a model that this step would not reproduce."""
    parameters = list(model.parameters())
    suits = (
        is_llama_shaped(model)
        and all(own.is_cpu and own.dtype == torch.float32 for own in parameters)
        and not torch.is_autocast_enabled("cpu")
        and all(is_plain_linear(own) for name, own in model.named_modules() if name.endswith(("_proj", "lm_head")))
    )
    count = sum(own.numel() for own in parameters)
    return count // _PARAMETERS_PER_STEP if suits and count <= _MOST_PARAMETERS else math.inf


class FusedStep:
    def __init__(self, model: Any) -> None:
        self.backbone, self.heads = model.base_model, model.config.num_attention_heads
        self.head_dim = self.backbone.layers[0].self_attn.head_dim
        width, size = model.config.hidden_size, sum(own.numel() for own in model.parameters())
        self.floor = torch.tensor(math.sqrt(width * model.config.rms_norm_eps))

        def joined(*layers: Any, after: Any = None) -> Callable[[Tensor], Tensor]:
            weight = torch.cat([_merged(own) for own in layers])
            bias = None if layers[0].bias is None else torch.cat([own.bias for own in layers])
            return frozen_linear(weight if after is None else weight.mul_(after.weight * math.sqrt(width)), bias, size)

        self.layers = [
            (
                joined(own.self_attn.q_proj, own.self_attn.k_proj, own.self_attn.v_proj, after=own.input_layernorm),
                joined(own.self_attn.o_proj),
                joined(own.mlp.gate_proj, own.mlp.up_proj, after=own.post_attention_layernorm),
                joined(own.mlp.down_proj),
            )
            for own in self.backbone.layers
        ]
        self.head = joined(model.get_output_embeddings(), after=self.backbone.norm)

    def __call__(self, ids: Tensor, positions: Tensor, attend: AttendOne) -> Tensor:
        """The logits of each row."""
        (hidden, rotation), heads = embed(self.backbone, ids, positions), self.heads
        for index, (attention_in, attention_out, mlp_in, mlp_out) in enumerate(self.layers):
            states = attention_in(self._unit(hidden)).view(len(ids), -1, self.head_dim)
            turned, value = states.tensor_split([(states.shape[1] + heads) // 2], 1)
            if rotation is not None:
                turned = (turned * rotation[0]).addcmul_(turned.roll(self.head_dim // 2, -1), rotation[1])
            query, key = turned.tensor_split([heads], 1)
            hidden = attention_out(attend(index, query, key, value)).add_(hidden)
            gate, up = mlp_in(self._unit(hidden)).chunk(2, 1)
            hidden = mlp_out(silu(gate).mul_(up)).add_(hidden)
        return self.head(self._unit(hidden))

    def _unit(self, hidden: Tensor) -> Tensor:
        return hidden / torch.linalg.vector_norm(hidden, dim=1, keepdim=True).hypot_(self.floor)


def _merged(layer: Any) -> Tensor:
    """PEFT's own merge and unmerge would round the base's weights."""
    return sum((layer.get_delta_weight(name) for name in adapters_of(layer)), layer.weight)
