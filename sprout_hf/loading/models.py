"""Load a model and its tokenizer from a path, a Hub id, an adapter or the embedded model, onto a device."""

import hashlib
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory
from sprout_hf.loading.adapters import merge, with_adapter
from sprout_hf.loading.configs import adapter_config, base_of, load_config, weights_location
from sprout_hf.loading.devices import best_device, gains_from_bfloat16, gpu_has_bfloat16, require_device
from sprout_hf.loading.inspection import (
    CausalLM,
    complete_stop_tokens,
    context_length,
    count_embeddings,
    is_quantized,
    row_limit,
    without_peft,
)
from sprout_hf.loading.names import RUN_FILE, has_file, load_record, locate, require_reachable
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.utils.isolation import PROCESS_LOCK
from sprout_hf.utils.options import option

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 512  # the original Sprout's context, for a tokenizer that comes without a model
TOKENIZER_SIZE = "tokenizer_size"  # in the config of a model that writes tokens which its base's tokenizer lacks


@dataclass(frozen=True)
class DeviceOptions:
    device: str | None = option(None, "cpu, cuda, cuda:N or mps. By default the best for this machine and model.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = option(
        None, "auto is the type of the saved weights. By default bfloat16 where it is faster and safe, else float32."
    )

    def __post_init__(self) -> None:
        require_device(self.device)
        if self.dtype not in (None, "auto", "float32", "bfloat16", "float16"):
            raise SproutError(f"dtype is auto, float32, bfloat16 or float16, not {self.dtype!r}")


def load_tokenizer(
    name: str | Path, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    location, adapter = locate(name), adapter_config(name, revision)
    if not has_file(location, "tokenizer_config.json", revision):
        if adapter:
            return load_tokenizer(base_of(name, adapter), adapter.revision, trust_remote_code)
        hint = "; `sprout convert` makes one from it" if Path(location, "tokenizer.model").exists() else ""
        if not has_file(location, "tokenizer.json", revision):
            require_reachable(location, revision)
            raise SproutError(f"{name} holds no Transformers tokenizer{hint}")
    with as_sprout_error(f"cannot load the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)


def load_row_tokenizer(name: str | Path, max_length: int | None = None) -> RowTokenizer:
    """Load a model's tokenizer and length limit, without its weights."""
    tokenizer = load_tokenizer(name)
    if has_file(weights_location(name), "config.json"):
        return RowTokenizer(tokenizer, row_limit(context_length(load_config(name)), max_length), every_turn=True)
    return RowTokenizer(tokenizer, max_length or DEFAULT_CONTEXT + 1, every_turn=True)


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
    """Load a model and its tokenizer. The model is in float32 unless `dtype` says otherwise.

    An adapter is merged into its base, unless `keep_adapter` asks for a trainable `PeftModel` or the base is quantized.
    """
    if quantization is not None and find_spec("bitsandbytes") is None:
        raise SproutError("8-bit and 4-bit loading need bitsandbytes: pip install bitsandbytes")
    if quantization is not None:  # an explicit None would override the config of a model that was saved quantized
        options["quantization_config"] = quantization
    tokenizer, adapter = load_tokenizer(name, revision, trust_remote_code), adapter_config(name, revision)
    location, base_revision = (base_of(name, adapter), adapter.revision) if adapter else (locate(name), revision)
    source: dict = {"revision": base_revision, "trust_remote_code": trust_remote_code}
    advice = "use a smaller model, --dtype bfloat16, or to train, --use_peft --load_in_4bit"
    with as_sprout_error(f"cannot load the model {name}"), if_out_of_memory(advice), PROCESS_LOCK:
        config = AutoConfig.from_pretrained(location, **source)
        device = str(device or best_device(config))
        quantized = quantization is not None or hasattr(config, "quantization_config")
        # Converting weights on MPS races in Transformers' loading threads, and crashes.
        load_device = "cpu" if device.startswith("mps") and not quantized else device
        options = {"dtype": torch.float32, "device_map": {"": load_device}, **options}
        loaded = AutoModelForCausalLM.from_pretrained(location, output_loading_info=True, **source, **options)
        model, report = cast(tuple[CausalLM, dict[str, set[str]]], loaded)
        missing = sorted(report["missing_keys"])
        if missing:
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        unused = sorted(report["unexpected_keys"])
        if unused:
            raise ValueError(f"its config has no place for {len(unused)} of its weights, such as {unused[0]}")
        for module in model.modules():
            # On a CPU with AVX-512 BF16, the first evaluation would permanently repack 4-bit weights as untrainable.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        complete_stop_tokens(model, tokenizer)
        if dequantize and quantized:
            model = without_peft(model).dequantize()
        if adapter:
            model = with_adapter(without_peft(model), name, adapter, revision, trainable=keep_adapter)
            if not keep_adapter and not is_quantized(model):
                model = merge(model)
        require_own_tokenizer(model, tokenizer)
        if load_device != device:
            cast(torch.nn.Module, model).to(device)
    return model.eval(), tokenizer


def require_own_tokenizer(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a tokenizer that would silently leave the model's answer tokens out of its answers."""
    size = getattr(model.config, TOKENIZER_SIZE, 0)
    if len(tokenizer) < size:
        raise SproutError(
            f"this model writes {size:,} different tokens, and the tokenizer of {tokenizer.name_or_path} knows "
            f"{len(tokenizer):,}; use the tokenizer that its run saved"
        )


def load_on_device(
    name: str | Path, device_options: DeviceOptions, keep_adapter: bool = False, cpu_bfloat16: bool = True
) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """Call `load_model` with the machine's defaults. Without `cpu_bfloat16`, a CPU's default is always float32.

    A merged adapter's small changes would round away in 16 bits, so by default it is merged only in float32.
    """
    config = load_config(name)
    device = device_options.device or best_device(config)
    if device == "cpu":
        is_faster = cpu_bfloat16 and gains_from_bfloat16(config) and _fits_bfloat16(name, config)
    else:
        is_faster = gpu_has_bfloat16(device)
    dtype = device_options.dtype or ("bfloat16" if is_faster else "float32")
    keep_adapter |= is_faster and not device_options.dtype
    if dtype == "float32" or keep_adapter or not adapter_config(name):
        return load_model(name, device=device, dtype=dtype, keep_adapter=keep_adapter)
    model, tokenizer = load_model(name, device="cpu", dequantize=True)
    target_dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
    for parameter in model.parameters():  # not the buffers: rotary frequencies must keep their precision
        parameter.data = parameter.data.to(target_dtype)
    with if_out_of_memory("use a smaller model, or --device cpu"):
        cast(torch.nn.Module, model).to(device)
    return model, tokenizer


def _fits_bfloat16(name: str | Path, config: PreTrainedConfig) -> bool:
    """Return whether the weights are stored in bfloat16, or were rounded to it in training, so that nothing is lost."""
    if hasattr(config, "quantization_config"):
        return False
    record = load_record(name, RUN_FILE)
    settings = record.get("settings", {})
    is_merged = settings.get("use_peft") and not record["adapter"]  # in training, only its base was rounded
    return config.dtype == torch.bfloat16 or bool(settings.get("bf16") and not is_merged)


def row_tokenizer_of(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None
) -> RowTokenizer:
    """Return a `RowTokenizer` for `model`. The default limit suits prompts, which may fill the context."""
    return RowTokenizer(tokenizer, max_length or context_length(model.config), embeddings=count_embeddings(model))


def weights_hash(model: torch.nn.Module, only_trainable: bool = False) -> str:
    """Return the SHA-256 of the model's weights. For a sharded model, every rank must call this."""
    digest = hashlib.sha256()
    for weight in (param.data for param in model.parameters() if param.requires_grad or not only_trainable):
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        digest.update(whole.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
