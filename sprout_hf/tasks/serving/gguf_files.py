"""Write a model and its tokenizer as a GGUF file for llama.cpp."""

import json
import re
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.engine.families import family_of
from sprout_hf.engine.kv_cache import cache_shape
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import stop_tokens
from sprout_hf.loading.models import row_tokenizer_of
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.templates import for_llama_cpp
from sprout_hf.tokenization.chat import any_of
from sprout_hf.tokenization.rows import message
from sprout_hf.utils.display import progress_bar

if TYPE_CHECKING:
    from gguf import GGUFWriter

_Q8_BLOCK = 32

# llama.cpp knows pre-tokenizers by name. The name is found from how a tokenizer splits this text.
_PROBE = "I'LL pay\t12345 (Now).\n\n  x 7 inCase e\u0301a"
_GPT_4 = ("I", "'LL", " pay", "\t", "123", "45", " (", "Now", ").\n\n", " ", " x", " ", "7", " inCase", " e", "\u0301a")
_GPT_2 = ("I", "'", "LL", " pay", "\t", "12345", " (", "Now", ").", "\n\n ", " x", " 7", " inCase", " e", "\u0301", "a")
_QWEN_2 = (*_GPT_4[:4], *"12345", *_GPT_4[6:])
_SPLITS = {
    _GPT_4: "dbrx",
    _GPT_2: "gpt-2",
    _QWEN_2: "qwen2",
    (*_QWEN_2[:-3], " in", "Case", " e\u0301a"): "tekken",
    (*_GPT_2[:5], *"12345", *_GPT_2[6:11], " ", "7", *_GPT_2[12:]): "smollm",
}


class NoGGUFForm(SproutError):
    """The model has something that the export does not write, although llama.cpp's own converter may."""


class _Tensor(np.ndarray):
    """An array that is written through Python's file, since NumPy's own `tofile` does not say why a write failed."""

    def tofile(self, file: BinaryIO) -> None:  # type: ignore[override]
        file.write(np.ascontiguousarray(self).data)


def _add_vocabulary(writer: "GGUFWriter", model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    from gguf import TokenType

    rules, size = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.vocab_size
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in by_id else TokenType.UNUSED for number in range(size)]
    if rules["model"]["type"] != "BPE":
        raise NoGGUFForm(f"a {rules['model']['type']} tokenizer")
    if rules["model"]["byte_fallback"]:
        _add_sentencepiece(writer, tokens, rules, tokenizer)
        kinds = [
            TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, kinds, strict=True)
        ]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer, rules))
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    stops = stop_tokens(model, tokenizer)
    for number, token in tokenizer.added_tokens_decoder.items():
        if number < size and token.content.strip("▁"):  # llama.cpp would print Gemma's runs of spaces as ▁
            kinds[number] = TokenType.CONTROL if token.special or number in stops else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    row_tokenizer = row_tokenizer_of(model, tokenizer)
    spare = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    # A BOS token is named even if it is never added, since llama.cpp would otherwise use token 11.
    writer.add_bos_token_id(spare if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(row_tokenizer.bos is not None)
    writer.add_pad_token_id(spare)
    for add, stop in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(stop)
    if tokenizer.chat_template:
        writer.add_chat_template(for_llama_cpp(tokenizer.get_chat_template()))


def _pre_tokenizer_name(tokenizer: PreTrainedTokenizerBase, rules: Json) -> str:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    pieces = tuple(_PROBE[start:end] for _, (start, end) in splitter.pre_tokenize_str(_PROBE)) if splitter else ()
    name = _SPLITS.get(pieces)
    if name is None or "ByteLevel" not in json.dumps(rules["pre_tokenizer"]):
        raise NoGGUFForm("the way in which this tokenizer splits text")
    # llama-bpe splits as dbrx does, but looks a whole word up before it tries merges.
    return "llama-bpe" if name == "dbrx" and rules["model"].get("ignore_merges") else name


def _add_sentencepiece(
    writer: "GGUFWriter", tokens: list[str], rules: Json, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Add token scores that follow the merge ranks, since llama.cpp merges by score and Transformers by rank."""
    merges = rules["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(_adds_space_prefix(tokenizer))
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _adds_space_prefix(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return the setting under which llama.cpp gives a prompt its trained tokens.

    llama.cpp puts a space before every stretch of text between added tokens, or before none.
    """
    prompt = "One two"
    if tokenizer.chat_template:
        turns = [message("user", "One"), message("assistant", "Two"), message("user", "Three")]
        prompt = str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
    added, model = tokenizer.get_added_vocab(), tokenizer.backend_tokenizer.model
    parts = any_of(added).split(prompt)
    for prefix in ("", "▁"):
        ids = []
        for part in filter(None, parts):
            ids += (
                [added[part]]
                if part in added
                else [token.id for token in model.tokenize(prefix + part.replace(" ", "▁"))]
            )
        if ids == tokenizer.encode(prompt, add_special_tokens=False):
            return bool(prefix)
    raise SproutError(
        "llama.cpp would tokenize this model's prompts differently from training; export a folder instead"
    )


def require_gguf_form(config: PreTrainedConfig) -> None:
    if not find_spec("gguf"):
        raise SproutError("GGUF export needs the gguf package: pip install gguf")
    architecture = family_of(config.model_type).gguf
    if architecture is None:
        raise NoGGUFForm(f"the architecture {config.model_type}")
    rope = _rope(config, "full_attention").get("rope_type", "default")
    activation = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", "silu")
    layers, is_gemma = range(1, config.num_hidden_layers + 1), architecture == "gemma3"
    # For each architecture, llama.cpp has these built in.
    unsupported = {
        f"{rope} RoPE": rope not in (("default", "llama3", "linear") if architecture == "llama" else ("default",)),
        f"the activation {activation}": activation != ("gelu_pytorch_tanh" if is_gemma else "silu"),
        "attention biases": architecture != "llama" and getattr(config, "attention_bias", False),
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
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path, outtype: str, greedy: bool
) -> None:
    import gguf

    config, architecture = model.config, str(family_of(model.config.model_type).gguf)
    writer = gguf.GGUFWriter(path, architecture)
    layers, _, head_dim = cache_shape(config)
    _add_sizes(writer, model)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if outtype == 'f32' else 'MOSTLY'}_{outtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_vocabulary(writer, model, tokenizer)
    if greedy:
        writer.add_sampling_temp(0.0)

    if config.rope_parameters.get("rope_type", "default") != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        factors = plain / model.get_buffer("model.rotary_emb.inv_freq")
        writer.add_tensor("rope_freqs.weight", factors.numpy().view(_Tensor))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    parameters = dict(model.named_parameters())  # a tied head is listed once, as the embedding
    with progress_bar("Converting", len(parameters), "tensor") as bar:
        for name, parameter in parameters.items():
            weight = parameter.detach()
            if architecture in ("llama", "smollm3") and name.split(".")[-2] in ("q_proj", "k_proj"):
                # llama.cpp's RoPE pairs neighbouring channels, where Transformers pairs i with i + head_dim / 2.
                weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            if architecture == "gemma3" and name.endswith("norm.weight"):
                weight = weight + 1  # Gemma stores each norm's scale minus one
            dtype = outtype if weight.ndim == 2 else "f32"
            weight = weight.squeeze(1) if weight.ndim == 3 else weight  # a convolution, with a filter for each channel
            if dtype == "q8_0" and weight.shape[1] % _Q8_BLOCK:
                dtype = "f16"
            kind = gguf.GGMLQuantizationType[dtype.upper()]
            stored = gguf.quants.quantize(weight.contiguous().numpy(), kind)
            require_finite(name, torch.from_numpy(gguf.quants.dequantize(stored, kind)), dtype)
            gguf_name = str(names.get_name(name, try_suffixes=[".weight", ".bias"]))
            writer.add_tensor(gguf_name, stored.view(_Tensor), raw_dtype=kind)
            bar.update()
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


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
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(_rope(config, "full_attention")["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
