"""Load a model and its tokenizer from a path, a Hub id, an adapter or the embedded model, onto a device."""

import hashlib
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, cast

import psutil
import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.records import UnusableRecord
from sprout_hf.data.tokenization import RowTokenizer
from sprout_hf.errors import SproutError, as_sprout_error, if_out_of_memory
from sprout_hf.isolation import PROCESS_LOCK
from sprout_hf.loading.adapters import adapter_config, base_of, merge, with_adapter
from sprout_hf.loading.names import has_file, locate, require_reachable
from sprout_hf.loading.tasks import RUN_FILE, load_record
from sprout_hf.options import option

logger = logging.getLogger(__name__)

_WORTH_MPS = 100_000_000  # a model with fewer parameters gains nothing from MPS
_WIDTH_FOR_BFLOAT16 = 512  # a narrower model spends too little of its time in matmuls
DEFAULT_CONTEXT = 512  # the original Sprout's context, for a tokenizer that comes without a model

CausalLM = PreTrainedModel | PeftModel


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


def best_device(config: PreTrainedConfig | None = None) -> str:
    """Return the default device. Only a large model gains from MPS, which compiles a graph for each batch's shape."""
    if torch.cuda.is_available():
        return "cuda"
    _warn_of_idle_gpu()
    return "mps" if torch.backends.mps.is_available() and not (config and _is_small(config)) else "cpu"


@cache
def _warn_of_idle_gpu() -> None:
    if torch.version.cuda is None and shutil.which("nvidia-smi"):  # on Windows, pip installs such a build
        logger.warning(
            "Note: this PyTorch cannot use the NVIDIA GPU; install a CUDA build from pytorch.org/get-started."
        )


def gpu_has_bfloat16(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def gains_from_bfloat16(config: PreTrainedConfig) -> bool:
    """Return whether this CPU runs the model clearly faster in bfloat16. Only x86 processors have been measured."""
    is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _WIDTH_FOR_BFLOAT16
    return is_wide and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def spare_memory(device: torch.device) -> int:
    """Return how many bytes a cache or a micro-batch may take: a quarter of a CPU's memory, or of a GPU's free one."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 4
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 4
    return psutil.virtual_memory().total // 4  # not what is free, so that the same job always has the same batches


def require_device(name: str | None) -> None:
    present = ["cpu", *["mps"] * torch.backends.mps.is_available()]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name is not None and str(name) not in present:
        raise SproutError(f"this machine has no device {name!r}, only: {', '.join(present)}")


def _is_small(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    return 0 < width * (12 * width * depth + text.vocab_size) < _WORTH_MPS


def without_peft(model: CausalLM) -> PreTrainedModel:
    """Return the Transformers model inside. It still runs any LoRA layers, which PEFT puts in its modules."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def count_embeddings(model: CausalLM) -> int:
    return len(cast(torch.nn.Embedding, model.get_input_embeddings()).weight)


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


def load_config(name: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> PreTrainedConfig:
    """Load a model's config, or for an adapter the config of its base."""
    adapter = adapter_config(name, revision)
    location, revision = (base_of(name, adapter), adapter.revision) if adapter else (locate(name), revision)
    if not has_file(location, "config.json", revision):
        require_reachable(location, revision)
    with as_sprout_error(f"cannot load the model {name}"):
        return AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)


def load_row_tokenizer(name: str | Path, max_length: int | None = None) -> RowTokenizer:
    """Load a model's tokenizer and length limit, without its weights."""
    tokenizer = load_tokenizer(name)
    if has_file(_weights_location(name), "config.json"):
        return RowTokenizer(tokenizer, row_limit(context_length(load_config(name)), max_length), every_turn=True)
    return RowTokenizer(tokenizer, max_length or DEFAULT_CONTEXT + 1, every_turn=True)


def _weights_location(name: str | Path) -> str:
    return base_of(name, adapter) if (adapter := adapter_config(name)) else locate(name)


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048


def row_limit(context: int, max_length: int | None) -> int:
    """Return the most tokens that a row may have. The last token is only a target, so context + 1 of them fit."""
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
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        if unused := sorted(report["unexpected_keys"]):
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
        if load_device != device:
            cast(torch.nn.Module, model).to(device)
    return model.eval(), tokenizer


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
    return config.dtype == torch.bfloat16 or bool(load_record(name, RUN_FILE).get("settings", {}).get("bf16"))


def stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return every token that ends generation, starting with the tokenizer's EOS token."""
    listed = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def answer_end_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the stop tokens that complete an answer. <|endoftext|> counts only if it is the tokenizer's EOS token."""
    separator = tokenizer.get_added_vocab().get("<|endoftext|>")
    return {token for token in stop_tokens(model, tokenizer) if token != separator or token == tokenizer.eos_token_id}


def complete_stop_tokens(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make generation stop where the chat template ends a turn, which a base model's config may not know."""
    model.generation_config.eos_token_id = list(
        dict.fromkeys([*stop_tokens(model, tokenizer), *turn_end_tokens(tokenizer)])
    )
    _unset_ineffective_settings(model.generation_config)


def turn_end_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens with which the chat template ends an answer or a tool call."""
    if tokenizer.chat_template and tokenizer.eos_token:
        with suppress(UnusableRecord):
            return cast(list[int], tokenizer.convert_tokens_to_ids(ChatFormat(tokenizer).stop_tokens))
    return []


def _unset_ineffective_settings(config: GenerationConfig) -> None:
    """Unset what Transformers ignores but refuses to save, such as a `temperature` without `do_sample`."""
    try:
        config.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"(?m)^- `(\w+)`", str(error)):  # only the error message lists them
            setattr(config, name, None)


def is_quantized(model: CausalLM) -> bool:
    return getattr(without_peft(model), "hf_quantizer", None) is not None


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
