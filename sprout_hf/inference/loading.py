"""The one loader, for a path, Hub id, adapter or embedded name, and the way back to a folder."""

import copy
import hashlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.assets import NANO, nano_path
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.sources import looks_like_hub_id
from sprout_hf.errors import SproutError, blame
from sprout_hf.storage import read_json, sha256_of, write_json

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "adapter_base.json"
DEFAULT_CONTEXT = 512


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def locate(name: str | Path) -> str:
    """An absolute folder, or a Hub id."""
    path = Path(name).expanduser()
    if str(name) == NANO:
        return nano_path()
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise SproutError(f"{name} is a file, not a model's folder; `sprout convert` takes the original's files")
    if not looks_like_hub_id(str(name)):
        raise SproutError(f"{name}: no such model folder")
    return str(name)


def _has_file(location: str, file: str, revision: str | None = None) -> bool:
    with blame(f"{location} is no local folder, and the Hub did not give it"):
        return bool(cached_file(location, file, revision=revision, _raise_exceptions_for_missing_entries=False))


def adapter_config(name: str | Path, revision: str | None = None) -> Any:
    """The PEFT config if `name` is an adapter, else None."""
    location = locate(name)
    if not _has_file(location, ADAPTER_CONFIG, revision):
        return None
    with blame(f"cannot read the adapter {name}"):
        return PeftConfig.from_pretrained(location, revision=revision)


def _base_of(name: str | Path, adapter: Any) -> str:
    """Where an adapter's base is, provided that it is still the model that the adapter was trained on."""
    try:
        base = locate(adapter.base_model_name_or_path or "")
    except SproutError as error:
        raise SproutError(f"the base of the adapter {name} is gone ({error}); set it in {ADAPTER_CONFIG}") from error
    record = Path(name, BASE_RECORD)
    if record.is_file() and Path(base).is_dir() and read_json(record)["sha256"] != _weight_files_hash(base):
        raise SproutError(f"{base} is no longer the model that the adapter {name} was trained on")
    return base


def load_tokenizer(name: str | Path, revision: str | None = None) -> Any:
    location, adapter = locate(name), adapter_config(name, revision)
    if not _has_file(location, "tokenizer_config.json", revision):
        if adapter:
            return load_tokenizer(_base_of(name, adapter))
        hint = "; `sprout convert` makes one from it" if Path(location, "tokenizer.model").exists() else ""
        if not _has_file(location, "tokenizer.json", revision):
            raise SproutError(f"{name} holds no Transformers tokenizer{hint}")
    with blame(f"cannot load the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=False)


def load_encoder(name: str | Path, max_length: int | None = None) -> Encoder:
    """A model's tokenizer and limit, without its weights. A bare tokenizer has the original's context."""
    tokenizer, adapter = load_tokenizer(name), adapter_config(name)
    location = _base_of(name, adapter) if adapter else locate(name)
    context = DEFAULT_CONTEXT
    if _has_file(location, "config.json"):
        with blame(f"cannot read the config of {name}"):
            context = context_of(AutoConfig.from_pretrained(location, trust_remote_code=False))
        return Encoder(tokenizer, row_limit(context, max_length))
    return Encoder(tokenizer, max_length or context + 1)


def context_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048


def row_limit(context: int, max_length: int | None) -> int:
    if max_length is not None and not 2 <= max_length <= context + 1:
        raise SproutError(f"--max_length must be between 2 and {context + 1}, this model's context + 1")
    return max_length or context + 1


def load_model(
    name: str | Path,
    *,
    device: str | torch.device | None = None,
    quantization: Any = None,
    keep_adapter: bool = False,
    revision: str | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """The model, in float32 unless `dtype` says otherwise, and its tokenizer.

    An adapter is merged into its base, unless `keep_adapter` asks for a trainable `PeftModel` or the base is quantized.
    """
    if quantization is not None and find_spec("bitsandbytes") is None:
        raise SproutError("8-bit and 4-bit loading need bitsandbytes: pip install bitsandbytes")
    tokenizer, adapter = load_tokenizer(name, revision), adapter_config(name, revision)
    with blame(f"cannot load the model {name}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            _base_of(name, adapter) if adapter else locate(name),
            revision=adapter.revision if adapter else revision,
            quantization_config=quantization,
            device_map={"": device or best_device()},
            output_loading_info=True,
            **{"dtype": torch.float32, "trust_remote_code": False, **options},
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        for module in model.modules():
            # On such a CPU, a first validation would repack 4-bit weights for good into a form that cannot be trained.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        model.generation_config.eos_token_id = stop_tokens(model, tokenizer)
        if adapter:
            if _changes_one_end(adapter):
                untie_head(model)
            model = PeftModel.from_pretrained(model, locate(name), revision=revision, is_trainable=keep_adapter)
            if not keep_adapter and quantization is None:
                model = _merge(model)
    return model.eval(), tokenizer


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Every token that ends generation, the tokenizer's own end token first."""
    listed = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def _changes_one_end(adapter: Any) -> bool:
    names = [*(getattr(adapter, "modules_to_save", None) or []), str(getattr(adapter, "target_modules", ""))]
    touches = any(end in name for name in names for end in ("lm_head", "embed_tokens"))
    return touches and not getattr(adapter, "ensure_weight_tying", False)


def untie_head(model: Any) -> None:
    """Give the head its own weights, so that an adapter on it, once merged, leaves the embedding alone."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _merge(model: Any) -> Any:
    merged = model.merge_and_unload().requires_grad_(True)
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    merged.config.tie_word_embeddings = torch.equal(head.weight, embedding.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    return merged


def replica(model: Any, data_of: Callable[[torch.nn.Parameter], torch.Tensor] = torch.Tensor.detach) -> Any:
    """A copy of `model` with parameters and gradients of its own. By default they lie in the original's memory."""
    parameters = {id(p): torch.nn.Parameter(data_of(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, parameters | {id(item): item for item in (*model.buffers(), model.config)})


def name_adapter_base(model: Any, folder: Path) -> None:
    """Complete an adapter saved in `folder`: name its base so that it is found from anywhere, and record its hash."""
    if not isinstance(model, PeftModel):
        return
    config, base = PeftConfig.from_pretrained(str(folder)), model.get_base_model().name_or_path
    config.base_model_name_or_path = NANO if base == nano_path() else base
    config.save_pretrained(str(folder))
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank card, which names the base's local path
    if base and Path(base).is_dir():
        write_json(folder / BASE_RECORD, {"sha256": _weight_files_hash(base)})


def _weight_files_hash(folder: str) -> str:
    return sha256_of(*sorted(Path(folder).glob("*.safetensors")))


def weights_hash(model: Any) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.data.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
