"""Export a model as a Transformers folder, or as a GGUF file with a Modelfile for Ollama.

An adapter is first merged into its full-precision base.
"""

import json
import logging
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)
from transformers.utils import cached_file

from sprout_hf.data.task import Task
from sprout_hf.data.templates import for_llama_cpp
from sprout_hf.display import progress_bar
from sprout_hf.engine.kv_cache import cache_shape
from sprout_hf.errors import SproutError
from sprout_hf.interop.ollama import modelfile, write_modelfile
from sprout_hf.loading.models import (
    load_config,
    load_model,
    row_tokenizer_of,
    stop_tokens,
    without_peft,
)
from sprout_hf.loading.names import has_file, locate
from sprout_hf.loading.registration import ADAPTER_CONFIG
from sprout_hf.loading.tasks import load_task, save_task
from sprout_hf.storage import (
    Json,
    read_json,
    require_replaceable_file,
    sha256_of,
    staged_file,
    staged_folder,
    write_json,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter

logger = logging.getLogger(__name__)

FORMATS = ("sprout", "llama", "gguf")
DTYPES = ("auto", "float32", "bfloat16", "float16")
OUTTYPES = ("f32", "f16", "q8_0")
SOURCE_FILE = "exported_from.json"  # it lets a push tell another format of the same model from another model
WEIGHT_FILES = ["*model*.safetensors", "model.gguf"]

_SHARED_FIELDS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    max_position_embeddings rope_parameters rms_norm_eps tie_word_embeddings bos_token_id eos_token_id pad_token_id"""
_ARCHITECTURES = {"sprout": "llama", "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_Q8_BLOCK = 32

# llama.cpp knows pre-tokenizers by name. The name is found from how a tokenizer splits this text.
_PROBE = "I'LL pay\t12345 (Now).\n\n  x 7"
_GPT_4 = ("I", "'LL", " pay", "\t", "123", "45", " (", "Now", ").\n\n", " ", " x", " ", "7")
_SPLITS = {
    _GPT_4: "dbrx",
    (*_GPT_4[:4], *"12345", *_GPT_4[6:]): "qwen2",
    ("I", "'", "LL", " pay", "\t", "12345", " (", "Now", ").", "\n\n ", " x", " 7"): "gpt-2",
    ("I", "'", "LL", " pay", "\t", *"12345", " (", "Now", ").", "\n\n ", " x", " ", "7"): "smollm",
}


def add_vocabulary(writer: "GGUFWriter", model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    from gguf import TokenType

    rules, size = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.vocab_size
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in by_id else TokenType.UNUSED for number in range(size)]
    if rules["model"]["type"] != "BPE":
        raise SproutError(f"GGUF export covers BPE tokenizers, and this one is {rules['model']['type']}")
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
        if number < size:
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
    if (name := _SPLITS.get(pieces)) is None or "ByteLevel" not in json.dumps(rules["pre_tokenizer"]):
        raise SproutError(
            "this tokenizer splits text in a way that GGUF export does not cover; use llama.cpp's converter"
        )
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
    writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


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
    """Raise if a weight is not finite, as happens when it is downcast to a dtype whose range it exceeds."""
    if not stored.isfinite().all():
        cure = "the model is damaged" if dtype in ("f32", "float32", "bfloat16") else "export it in float32"
        raise SproutError(f"{name} has a weight that is not finite in {dtype}; {cure}")


def write_gguf(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path, outtype: str, greedy: bool
) -> None:
    import gguf

    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    layers, _, head_dim = cache_shape(config)
    _add_sizes(writer, config)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if outtype == 'f32' else 'MOSTLY'}_{outtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, model, tokenizer)
    if greedy:
        writer.add_sampling_temp(0.0)

    if config.rope_parameters.get("rope_type", "default") != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.get_buffer("model.rotary_emb.inv_freq")).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    parameters = dict(model.named_parameters())  # a tied head is listed once, as the embedding
    with progress_bar("Converting", len(parameters), "tensor") as bar:
        for name, parameter in parameters.items():
            weight = parameter.detach()
            if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
                # llama.cpp's RoPE pairs neighbouring channels, where Transformers pairs i with i + head_dim / 2.
                weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            dtype = "f32" if weight.ndim == 1 else outtype
            if dtype == "q8_0" and weight.shape[1] % _Q8_BLOCK:
                dtype = "f16"
            kind = gguf.GGMLQuantizationType[dtype.upper()]
            stored = gguf.quants.quantize(weight.contiguous().numpy(), kind)
            require_finite(name, torch.from_numpy(gguf.quants.dequantize(stored, kind)), dtype)
            writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight", ".bias"])), stored, raw_dtype=kind)
            bar.update()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer: "GGUFWriter", config: PreTrainedConfig) -> None:
    layers, key_heads, head_dim = cache_shape(config)
    # llama.cpp has no sliding window for these architectures, so the context is limited to one window.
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


def export(name: str, out: Path, format: str = "sprout", half: bool = False, dtype: str | None = None) -> Path:
    """Write the model to the Transformers folder `out`, with any adapter merged."""
    if dtype and half:
        raise SproutError("--dtype cannot be used with --half")
    with staged_folder(out) as staging:
        model, tokenizer = _load(name, as_llama=format == "llama")
        if dtype:  # cast after loading, so that an adapter is merged in float32
            model.to((load_config(name).dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype))
        for tensor, weight in (model.half() if half else model).named_parameters():
            require_finite(tensor, weight, str(weight.dtype).removeprefix("torch."))
        model.save_pretrained(staging)
        _record_source(name, staging)
        if half:  # stored in half the space, but still loaded as float32, which a CPU runs far faster
            model.config.dtype = "float32"
            model.config.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
    return out


def export_gguf(name: str, out: Path, outtype: str) -> tuple[Path, Path | None]:
    """Write `out`, a .gguf file or a folder for `model.gguf`. Return that file, and its Modelfile if one is written."""
    task = load_task(name)

    def write(path: Path, final_name: str) -> str:
        require_gguf_form(config := load_config(name))
        model, tokenizer = _load(name, as_llama=config.model_type == "sprout")
        write_gguf(model, tokenizer, path, outtype, task.has_one_answer)
        return modelfile(model, tokenizer, final_name, task)

    if out.suffix != ".gguf":
        with staged_folder(out) as staging:
            write_modelfile(staging / "Modelfile", write(staging / "model.gguf", "model.gguf"))
            _record_source(name, staging)
        return out / "model.gguf", out / "Modelfile"
    require_replaceable_file(out, is_ours=lambda path: False, inputs=())
    with staged_file(out) as staging:
        text = write(staging, out.name)
    beside = out.with_suffix(".Modelfile")
    return out, beside if write_modelfile(beside, text) else None


def source_weights(folder: Path) -> list[str]:
    """Return the hashes of the weight files that `folder` was exported from, or else of its own."""
    if (folder / SOURCE_FILE).is_file():
        return read_json(folder / SOURCE_FILE)["weights_sha256"]
    return [sha256_of(path) for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern))]


def _record_source(name: str, export: Path) -> None:
    """Give the folder `export` the task of the model `name`, and the hashes of its weights."""
    if (task := load_task(name)) != Task():
        save_task(task, export)
    location = locate(name)
    config = cached_file(location, ADAPTER_CONFIG if has_file(location, ADAPTER_CONFIG) else "config.json")
    if hashes := source_weights(Path(str(config)).parent):
        write_json(export / SOURCE_FILE, {"weights_sha256": hashes})


def _load(name: str, as_llama: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    merged, tokenizer = load_model(name, device="cpu", dequantize=True)
    model = without_peft(merged)
    if as_llama and model.config.model_type != "llama":
        return _as_llama(name, model), stock_tokenizer(tokenizer)
    return model, tokenizer


def _as_llama(name: str, model: PreTrainedModel) -> LlamaForCausalLM:
    if model.config.model_type != "sprout":
        raise SproutError(f"{name} is a {model.config.model_type} model, which has no Llama form here")
    if model.config.position_embedding_type != "rope":
        raise SproutError(f"{name} has learned positions, which have no Llama form; export it with --format sprout")
    llama = LlamaForCausalLM(LlamaConfig(**{field: getattr(model.config, field) for field in _SHARED_FIELDS.split()}))
    llama.load_state_dict(model.state_dict())
    llama.generation_config = model.generation_config
    return llama


def stock_tokenizer(tokenizer: PreTrainedTokenizerBase) -> TokenizersBackend:
    """Return the tokenizer as a class of Transformers, which loads without this package."""
    settings = ("eos_token", "pad_token", "chat_template", "model_max_length", "padding_side", "model_input_names")
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer, **{name: getattr(tokenizer, name) for name in settings}
    )
