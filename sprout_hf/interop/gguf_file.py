"""Write a model of the Llama or Qwen family as one GGUF file for llama.cpp."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.engine.caches import cache_shape
from sprout_hf.errors import SproutError
from sprout_hf.interop.gguf_vocabulary import add_vocabulary
from sprout_hf.progress import progress_bar

if TYPE_CHECKING:
    from gguf import GGUFWriter

OUTTYPES = ("f32", "f16", "q8_0")
_ARCHITECTURES = {"sprout": "llama", "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_Q8_BLOCK = 32


def require_gguf_form(config: PreTrainedConfig) -> None:
    if not find_spec("gguf"):
        raise SproutError("GGUF export needs the gguf package: pip install gguf")
    if (architecture := _ARCHITECTURES.get(config.model_type)) is None:
        raise SproutError(
            f"GGUF export covers {', '.join(_ARCHITECTURES)}; for {config.model_type}, export a folder and use "
            "llama.cpp's converter"
        )
    rope = (config.rope_parameters or {}).get("rope_type", "default")
    if rope not in (("default", "llama3", "linear") if architecture == "llama" else ("default",)):
        raise SproutError(f"GGUF export does not cover {rope} RoPE in {config.model_type}")
    if (activation := getattr(config, "hidden_act", "silu")) != "silu":
        raise SproutError(f"GGUF export does not cover the activation {activation}")
    if architecture == "qwen3" and config.attention_bias:
        raise SproutError("GGUF export does not cover attention biases in qwen3")


def require_finite(name: str, stored: torch.Tensor, dtype: str) -> None:
    """A weight beyond the range of a narrow type would be stored as infinity."""
    if not stored.isfinite().all():
        cure = "the model is damaged" if dtype in ("f32", "float32", "bfloat16") else "export it in float32"
        raise SproutError(f"{name} has a weight that is not finite in {dtype}; {cure}")


def write_gguf(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path, outtype: str) -> None:
    import gguf

    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    layers, _, head_dim = cache_shape(config)
    _add_sizes(writer, config)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if outtype == 'f32' else 'MOSTLY'}_{outtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, model, tokenizer)

    if config.rope_parameters.get("rope_type", "default") != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.get_buffer("model.rotary_emb.inv_freq")).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    parameters = dict(model.named_parameters())  # a tied head is listed once, as the embedding
    with progress_bar("Converting", len(parameters), "tensor") as bar:
        for name, parameter in parameters.items():
            weight = parameter.detach()
            if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
                # There llama.cpp rotates neighbouring channels, where Transformers pairs i with i + head_dim / 2.
                weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            own = "f32" if weight.ndim == 1 else "f16" if outtype == "q8_0" and weight.shape[1] % _Q8_BLOCK else outtype
            kind = gguf.GGMLQuantizationType[own.upper()]
            stored = gguf.quants.quantize(weight.contiguous().numpy(), kind)
            require_finite(name, torch.from_numpy(gguf.quants.dequantize(stored, kind)), own)
            writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight", ".bias"])), stored, raw_dtype=kind)
            bar.update()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer: "GGUFWriter", config: PreTrainedConfig) -> None:
    layers, key_heads, head_dim = cache_shape(config)
    # llama.cpp has no sliding window for these, and within one window there is no difference.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(config.max_position_embeddings, window))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
