"""Sprout: a pre-norm decoder with SwiGLU, no biases, and rotary or learned positions. Names follow Llama's."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.dynamic_module_utils import custom_object_save
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .configuration_sprout import SproutConfig


class SproutRMSNorm(nn.Module):
    def __init__(self, config: SproutConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        wide = hidden_states.float()
        if wide.is_cpu and not torch.is_autocast_enabled("cpu"):  # faster there, but autocast would narrow `vecdot`
            wide = wide * torch.rsqrt(torch.linalg.vecdot(wide, wide).unsqueeze(-1) / wide.shape[-1] + self.eps)
        else:
            wide = nn.functional.rms_norm(wide, wide.shape[-1:], eps=self.eps)
        return self.weight * wide.to(hidden_states.dtype)


class SproutRotaryEmbedding(nn.Module):
    def __init__(self, config: SproutConfig) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Buffer(self.compute_table().to(torch.get_default_device()), persistent=False)

    def compute_table(self) -> Tensor:
        """Cosines and signed sines, `(2, context, head_dim)`, from angles in float64 as in the original."""
        config: Any = self.config
        channels = torch.arange(0, config.head_dim, 2, dtype=torch.float64, device="cpu")
        positions = torch.arange(config.max_position_embeddings, dtype=torch.float64, device="cpu")
        angles = torch.outer(positions, config.rope_parameters["rope_theta"] ** (-channels / config.head_dim))
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).float()

    def forward(self, position_ids: Tensor) -> Tensor:
        return self.table[:, position_ids].unsqueeze(-2)


def rotate(states: Tensor, rotation: Tensor) -> Tensor:
    """Rotate `(batch, length, heads, head_dim)`, pairing channel i with i + head_dim / 2."""
    cos, signed_sin = rotation.to(states.dtype)
    return torch.addcmul(states * cos, states.roll(states.shape[-1] // 2, -1), signed_sin)


def eager_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    scores = query @ key.transpose(2, 3) * scaling
    weights = torch.softmax(scores if mask is None else scores + mask, -1, dtype=torch.float32).to(query.dtype)
    return (weights @ value).transpose(1, 2), weights


def residual_projection(width: int, config: SproutConfig) -> nn.Linear:
    """A layer that writes to the residual stream, marked for `_init_weights`."""
    projection: Any = nn.Linear(width, config.hidden_size, bias=False)
    projection.writes_to_residual = True
    return projection


class SproutAttention(nn.Module):
    is_causal = True

    def __init__(self, config: SproutConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.head_dim = config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.o_proj = residual_projection(config.hidden_size, config)

    def forward(
        self, hidden_states: Tensor, rotation: Tensor | None, mask: Tensor | None, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        query = self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
        key = self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
        value = self.v_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        output, weights = attention(self, query, key, value, mask, scaling=self.head_dim**-0.5, **kwargs)
        return self.o_proj(output.flatten(-2)), weights


class SproutMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = residual_projection(config.intermediate_size, config)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


class SproutDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: SproutConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = SproutRMSNorm(config)
        self.self_attn = SproutAttention(config, layer_idx)
        self.post_attention_layernorm = SproutRMSNorm(config)
        self.mlp = SproutMLP(config)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class SproutPreTrainedModel(PreTrainedModel):
    config: SproutConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["SproutDecoderLayer"]
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_record_outputs = {"hidden_states": SproutDecoderLayer, "attentions": SproutAttention}

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        own: Any = next(cls for cls in type(self).__mro__ if not cls.__module__.startswith("torch."))
        if own is not type(self) and own.is_remote_code():
            # FSDP made a subclass, and Transformers would save that one's source file in place of this.
            type(self)._auto_class = None
            os.makedirs(save_directory, exist_ok=True)  # noqa: PTH103
            custom_object_save(own.__new__(own), save_directory, self.config)  # type: ignore[arg-type]
        super().save_pretrained(save_directory, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        super()._init_weights(module)
        if isinstance(module, SproutRotaryEmbedding):
            init.copy_(module.table, module.compute_table())  # loading leaves unsaved buffers uninitialised
        elif getattr(module, "writes_to_residual", False) and module.weight.is_floating_point():
            std = self.config.initializer_range / math.sqrt(2 * self.config.num_hidden_layers)
            init.normal_(module.weight, std=std)  # so that the stream's size does not grow with the depth


class SproutModel(SproutPreTrainedModel):
    """The decoder without its head."""

    def __init__(self, config: SproutConfig) -> None:
        super().__init__(config)
        learned = config.position_embedding_type == "learned"
        # No padding_idx: the pad token also separates documents, so its embedding has to be learned.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size) if learned else None
        self.rotary_emb = None if learned else SproutRotaryEmbedding(config)
        self.layers = nn.ModuleList(SproutDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = SproutRMSNorm(config)
        self.gradient_checkpointing = False
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is None:
            seen = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(hidden_states.shape[1], device=hidden_states.device).unsqueeze(0) + seen
        context = self.config.max_position_embeddings
        if not torch.compiler.is_compiling() and (length := int(position_ids.max()) + 1) > context:
            raise ValueError(f"The input has {length} tokens, but this model's context is {context}.")

        # The mask comes before a new cache: with a cache, it would let packed documents see each other.
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=hidden_states,
            attention_mask=attention_mask,
            cache=cache,
            position_ids=position_ids,
        )
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if self.embed_positions is not None:
            hidden_states = hidden_states + self.embed_positions(position_ids)
        rotation = self.rotary_emb(position_ids) if self.rotary_emb is not None else None
        for layer in self.layers:
            hidden_states = layer(hidden_states, rotation=rotation, mask=mask, cache=cache, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden_states), cache=cache)


class SproutForCausalLM(SproutPreTrainedModel, GenerationMixin):
    """The decoder with a head that is tied to its embedding."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: SproutConfig) -> None:
        super().__init__(config)
        self.model = SproutModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """With `labels`, a row may have context + 1 tokens: the last is only a target, and its logits mean nothing."""
        context = self.config.max_position_embeddings
        if labels is not None and labels.shape[1] > context and cache is None:
            if position_ids is None:
                position_ids = torch.arange(labels.shape[1], device=labels.device).unsqueeze(0)
            position_ids = position_ids.masked_fill(position_ids == context, 0)
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )

    def _prepare_generated_length(  # type: ignore[override]
        self, generation_config: GenerationConfig, has_default_max_length: bool, input_ids_length: int, **kwargs: Any
    ) -> GenerationConfig:
        """Generate up to the end of the context by default, and never past it."""
        context = self.config.max_position_embeddings
        if input_ids_length >= context:
            raise ValueError(f"The prompt has {input_ids_length} tokens, which fills the context of {context}.")
        if has_default_max_length and generation_config.max_new_tokens is None:
            generation_config.max_new_tokens = context - input_ids_length
        generation_config = super()._prepare_generated_length(  # type: ignore[misc]
            generation_config, has_default_max_length, input_ids_length=input_ids_length, **kwargs
        )
        generation_config.max_length = min(generation_config.max_length, context)
        return generation_config


class SproutForSequenceClassification(GenericForSequenceClassification, SproutPreTrainedModel):
    """The decoder with a linear head on the last token that is not padding, as for a reward model."""

    def __init__(self, config: SproutConfig) -> None:
        # The generic one asks `AutoModel`, which without the package would ask again whether to trust this file.
        SproutPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels or 1
        self.model = SproutModel(config)
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)
        self.post_init()
