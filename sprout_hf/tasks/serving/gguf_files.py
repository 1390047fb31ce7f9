"""Write a model as a GGUF file for llama.cpp, and read its weights back."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.engine.families import family_of
from sprout_hf.engine.kv_cache import cache_shape
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import for_llama_cpp
from sprout_hf.tasks.serving.gguf_vocabulary import NoGGUFForm, add_vocabulary
from sprout_hf.utils.display import progress_bar

if TYPE_CHECKING:
    from gguf import GGUFWriter

_BLOCK = 32  # weights that share a scale in the q types


class _Tensor(np.ndarray):
    """An array that is written through Python's file, since NumPy's own `tofile` does not say why a write failed."""

    def tofile(self, file: BinaryIO) -> None:  # type: ignore[override]
        file.write(np.ascontiguousarray(self).data)


def require_gguf_form(config: PreTrainedConfig) -> None:
    if not find_spec("gguf"):
        raise SproutError("GGUF export needs the gguf package: pip install gguf")
    architecture = family_of(config.model_type).gguf
    if architecture is None:
        raise NoGGUFForm(f"the architecture {config.model_type}")
    rope = _rope(config, "full_attention").get("rope_type", "default")
    activation = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", "silu")
    layers, is_gemma = range(1, config.num_hidden_layers + 1), architecture == "gemma3"
    is_granite_4 = config.model_type == "granitemoehybrid"
    # For each architecture, llama.cpp has these built in.
    unsupported = {
        f"{rope} RoPE": rope not in (("default", "llama3", "linear") if architecture == "llama" else ("default",)),
        f"the activation {activation}": activation != ("gelu_pytorch_tanh" if is_gemma else "silu"),
        "attention biases": architecture != "llama" and getattr(config, "attention_bias", False),
        "Mamba layers": is_granite_4 and set(config.layer_types) != {"full_attention"},
        "experts": is_granite_4 and config.num_local_experts,
        "attention without RoPE": is_granite_4 and config.position_embedding_type != "rope",
        "convolution biases": getattr(config, "conv_bias", False),
        "this attention scale": is_gemma and config.query_pre_attn_scalar != config.head_dim,
        "capped logits": is_gemma and config.final_logit_softcapping,
        "this order of layers": (
            is_gemma and [kind != "full_attention" for kind in config.layer_types] != [n % 6 > 0 for n in layers]
        )
        or (architecture == "smollm3" and list(config.no_rope_layers[: len(layers)]) != [n % 4 > 0 for n in layers]),
    }
    for feature, applies in unsupported.items():
        if applies:
            raise NoGGUFForm(f"{feature} in {config.model_type}")


def _rope(config: PreTrainedConfig, layer_type: str) -> Json:
    return (config.rope_parameters or {}).get(layer_type, config.rope_parameters or {})


def require_finite(name: str, stored: torch.Tensor, dtype: str) -> None:
    """Raise if a weight is not finite, as happens when it is downcast to a dtype whose range it exceeds."""
    if not stored.isfinite().all():
        cure = "the model is damaged" if dtype in ("f32", "float32", "bfloat16") else "export it in float32"
        raise SproutError(f"{name} has a weight that is not finite in {dtype}; {cure}")


def write_gguf(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path, outtype: str, task: Task
) -> None:
    import gguf

    config, architecture = model.config, str(family_of(model.config.model_type).gguf)
    writer = gguf.GGUFWriter(path, architecture)
    head_dim = cache_shape(config)[2]
    _add_sizes(writer, model)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if outtype == 'f32' else 'MOSTLY'}_{outtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, model, tokenizer)
    if tokenizer.chat_template:
        writer.add_chat_template(for_llama_cpp(tokenizer, task))
    if task.has_one_answer:
        writer.add_sampling_temp(0.0)

    if config.rope_parameters.get("rope_type", "default") != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        factors = plain / model.get_buffer("model.rotary_emb.inv_freq")
        writer.add_tensor("rope_freqs.weight", factors.numpy().view(_Tensor))
    weights = list(_weights(model))
    with progress_bar("Converting", len(weights), "tensor") as bar:
        for own in weights:
            weight = own.values.reshape(own.shape)
            if architecture == "gemma3" and own.name.endswith("norm.weight"):
                weight = weight + 1  # Gemma stores each norm's scale minus one
            dtype = _type_of(own, outtype)
            kind = gguf.GGMLQuantizationType[dtype.upper()]
            stored = gguf.quants.quantize(weight.contiguous().numpy(), kind)
            require_finite(own.name, torch.from_numpy(gguf.quants.dequantize(stored, kind)), dtype)
            writer.add_tensor(own.gguf_name, stored.view(_Tensor), raw_dtype=kind)
            bar.update()
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_weights(path: Path, model: PreTrainedModel) -> None:
    """Give `model` the rounded matrices of the GGUF file that was written from it."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for weight in _weights(model):
        if weight.is_matrix:
            tensor = stored[weight.gguf_name]
            weight.values.copy_(
                torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type)).view_as(weight.values)
            )


@dataclass(frozen=True)
class _Weight:
    """A tensor of the file. `values` is a view of the model's parameter, with the elements in the file's order."""

    name: str
    gguf_name: str
    values: torch.Tensor
    shape: tuple[int, ...]
    is_matrix: bool


def _weights(model: PreTrainedModel) -> Iterator[_Weight]:
    import gguf

    architecture, (layers, _, head_dim) = str(family_of(model.config.model_type).gguf), cache_shape(model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    for name, weight in _parameters(model):
        values = weight
        if architecture in ("llama", "smollm3", "granite") and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp's RoPE pairs neighbouring channels, where Transformers pairs i with i + head_dim / 2.
            values = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2)
        shape = weight.squeeze(1).shape if weight.ndim == 3 else weight.shape  # a convolution's filter for each channel
        gguf_name = str(names.get_name(name, try_suffixes=[".weight", ".bias"]))
        yield _Weight(name, gguf_name, values, shape, is_matrix=weight.ndim == 2)


def _parameters(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each parameter once, and Granite 4's MLP as Llama's. A tied head is listed only as the embedding."""
    for name, parameter in model.named_parameters():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), parameter.detach().chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), parameter.detach()


def _type_of(weight: _Weight, outtype: str) -> str:
    if not weight.is_matrix:
        return "f32"
    if not outtype.startswith("q"):
        return outtype
    if weight.shape[1] % _BLOCK:
        return "f16"
    # These two hold the task's own tokens, among which the model has to choose by small margins.
    return "q8_0" if weight.gguf_name in ("token_embd.weight", "output.weight") else outtype


def _add_sizes(writer: "GGUFWriter", model: PreTrainedModel) -> None:
    config, (layers, key_heads, head_dim) = model.config, cache_shape(model.config)
    context, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_freq_base_swa(_rope(config, "sliding_attention")["rope_theta"])
    elif window:  # llama.cpp has no sliding window for the other architectures, so the context is limited to one
        context = min(context, window)
    if config.model_type == "lfm2":
        writer.add_head_count_kv([key_heads * (kind == "full_attention") for kind in config.layer_types])
        writer.add_feed_forward_length(len(model.get_parameter("model.layers.0.feed_forward.w1.weight")))
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_head_count_kv(key_heads)
        writer.add_feed_forward_length(getattr(config, "shared_intermediate_size", config.intermediate_size))
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if family_of(config.model_type).gguf == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(_rope(config, "full_attention")["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
