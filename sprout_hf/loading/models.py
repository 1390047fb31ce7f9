"""Load a model and its tokenizer from a path, a Hub id, an adapter or the embedded name."""

import hashlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.records import Unusable
from sprout_hf.errors import SproutError, blame
from sprout_hf.loading.adapters import adapter_config, base_of, changes_one_end, embedding_rows, merge, untie_head
from sprout_hf.loading.names import has_file, locate

DEFAULT_CONTEXT = 512

CausalLM = PreTrainedModel | PeftModel


def without_peft(model: CausalLM) -> PreTrainedModel:
    """The Transformers model inside. It still runs any LoRA layers, which PEFT puts in its modules."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def count_embeddings(model: CausalLM) -> int:
    return len(cast(torch.nn.Embedding, model.get_input_embeddings()).weight)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def load_tokenizer(
    name: str | Path, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    location, adapter = locate(name), adapter_config(name, revision)
    if not has_file(location, "tokenizer_config.json", revision):
        if adapter:
            return load_tokenizer(base_of(name, adapter), adapter.revision, trust_remote_code)
        hint = "; `sprout convert` makes one from it" if Path(location, "tokenizer.model").exists() else ""
        if not has_file(location, "tokenizer.json", revision):
            raise SproutError(f"{name} holds no Transformers tokenizer{hint}")
    with blame(f"cannot load the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)


def load_config(name: str | Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    """For an adapter, its base's."""
    with blame(f"cannot read the config of {name}"):
        return AutoConfig.from_pretrained(_weights_location(name), trust_remote_code=trust_remote_code)


def load_encoder(name: str | Path, max_length: int | None = None) -> Encoder:
    """A model's tokenizer and limit, without its weights. A bare tokenizer has the original's context."""
    tokenizer = load_tokenizer(name)
    if has_file(_weights_location(name), "config.json"):
        return Encoder(tokenizer, row_limit(context_of(load_config(name)), max_length))
    return Encoder(tokenizer, max_length or DEFAULT_CONTEXT + 1)


def _weights_location(name: str | Path) -> str:
    return base_of(name, adapter) if (adapter := adapter_config(name)) else locate(name)


def context_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048


def row_limit(context: int, max_length: int | None) -> int:
    if max_length is not None and not 2 <= max_length <= context + 1:
        raise SproutError(f"--max_length must be between 2 and {context + 1}, this model's context + 1")
    return max_length or context + 1


def load_model(
    name: str | Path,
    *,
    device: str | torch.device | None = None,
    quantization: BitsAndBytesConfig | None = None,
    keep_adapter: bool = False,
    dequantize: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: object,
) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """The model, in float32 unless `dtype` says otherwise, and its tokenizer.

    An adapter is merged into its base, unless `keep_adapter` asks for a trainable `PeftModel` or the base is quantized.
    """
    if quantization is not None and find_spec("bitsandbytes") is None:
        raise SproutError("8-bit and 4-bit loading need bitsandbytes: pip install bitsandbytes")
    if quantization is not None:  # an explicit None would replace that of a model which was saved quantized
        options["quantization_config"] = quantization
    tokenizer, adapter = load_tokenizer(name, revision, trust_remote_code), adapter_config(name, revision)
    with blame(f"cannot load the model {name}"):
        loaded = AutoModelForCausalLM.from_pretrained(
            base_of(name, adapter) if adapter else locate(name),
            revision=adapter.revision if adapter else revision,
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
            **{"dtype": torch.float32, "device_map": {"": device or best_device()}, **options},
        )
        model, report = cast(tuple[CausalLM, dict[str, set[str]]], loaded)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        for module in model.modules():
            # On such a CPU, a first validation would repack 4-bit weights for good into a form that cannot be trained.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        complete_stop_tokens(model, tokenizer)
        if dequantize and is_quantized(model):
            model = model.dequantize()
        if adapter:
            rows = embedding_rows(name, revision) or count_embeddings(model)
            if rows != count_embeddings(model):  # the adapter added tokens
                model.resize_token_embeddings(rows, mean_resizing=False)
            if changes_one_end(adapter):
                untie_head(without_peft(model))
            model = PeftModel.from_pretrained(model, locate(name), revision=revision, is_trainable=keep_adapter)
            if not keep_adapter and not is_quantized(model):
                model = merge(model)
    return model.eval(), tokenizer


def stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every token that ends generation, the tokenizer's own end token first."""
    listed = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def complete_stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make generation stop where the chat template ends a turn, which a base model's config may not know."""
    ends = []
    if tokenizer.chat_template and tokenizer.eos_token:
        with suppress(Unusable):
            ends = [tokenizer.convert_tokens_to_ids(token) for token in ChatFormat(tokenizer).stop_tokens]
    model.generation_config.eos_token_id = list(dict.fromkeys([*stop_tokens(model, tokenizer), *ends]))


def is_quantized(model: CausalLM) -> bool:
    return getattr(without_peft(model), "hf_quantizer", None) is not None


def encoder_of(model: CausalLM, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None) -> Encoder:
    """By default for prompts, which may fill the context."""
    return Encoder(tokenizer, max_length or context_of(model.config), embeddings=count_embeddings(model))


def weights_hash(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
