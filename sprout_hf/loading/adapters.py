"""Load and merge PEFT adapters, and record which base model an adapter was trained on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import torch
from peft import LoraModel, PeftConfig, PeftModel, load_peft_weights
from peft.tuners.lora import model as lora_model
from peft.utils import quantization_utils
from transformers import GenerationConfig, PreTrainedModel

from sprout_hf.assets import lasting_name
from sprout_hf.errors import SproutError
from sprout_hf.loading.configs import weight_files_hash
from sprout_hf.loading.names import locate
from sprout_hf.loading.registration import BASE_RECORD
from sprout_hf.storage import write_json
from sprout_hf.utils.isolation import fork_torch_rng, hiding_bitsandbytes

_BITSANDBYTES_IMPORTERS = (lora_model, quantization_utils)


def with_adapter(
    model: PreTrainedModel, name: str | Path, adapter: PeftConfig, revision: str | None, trainable: bool
) -> PeftModel:
    with adding_layers(model):
        own_rows = len(_head_and_embedding(model)[1].weight)
        rows = _embedding_rows(name, revision) or max(own_rows, _last_trained_token(adapter) + 1)
        if rows != own_rows:  # the adapter added tokens
            model.resize_token_embeddings(rows, mean_resizing=False)
        if _needs_untied_head(adapter):
            untie_head(model)
        options: dict = {"revision": revision, "is_trainable": trainable, "strict_adapter_check": "ignore"}
        adapted = PeftModel.from_pretrained(model, locate(name), **options)
        report = adapted.load_adapter(locate(name), "default", **options)  # only this call says what did not fit
    # PEFT saves a tied or resized embedding twice, and has no place for the second copy.
    copies = re.compile(r"\.modules_to_save\.weight$|\.token_adapter\.")
    unused = [key for key in report.unexpected_keys if not copies.search(key)]
    causes = []
    if unused:
        causes.append(f"the model has no place for {unused[0]}")
    if report.missing_keys:
        causes.append(f"it lacks {report.missing_keys[0]}")
    if causes:
        raise SproutError(f"the tensors of the adapter {name} do not fit its base: {', and '.join(causes)}")
    return adapted


@contextmanager
def adding_layers(model: torch.nn.Module, seed: int | None = None) -> Iterator[None]:
    """Wrap PEFT's changes to `model`: fork the RNG, and hide bitsandbytes unless the model is quantized.

    PEFT imports bitsandbytes wherever it is installed, and on some CPUs that import asks the Hub for a kernel.
    """
    importers = () if getattr(model, "hf_quantizer", None) else _BITSANDBYTES_IMPORTERS
    with fork_torch_rng(seed), hiding_bitsandbytes(*importers):
        yield


def _needs_untied_head(adapter: PeftConfig) -> bool:
    names = [*(getattr(adapter, "modules_to_save", None) or []), str(getattr(adapter, "target_modules", ""))]
    touches = any(layer in name for name in names for layer in ("lm_head", "embed_tokens"))
    return touches and not getattr(adapter, "ensure_weight_tying", False)


def _embedding_rows(name: str | Path, revision: str | None) -> int | None:
    """Return how many tokens the adapter's own embedding or head has, or None if it has neither."""
    weights = load_peft_weights(locate(name), device="cpu", revision=revision)
    pattern = re.compile(
        r"(embed_tokens|wte|embed_in|word_embeddings|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"
    )
    return next((len(tensor) for key, tensor in weights.items() if pattern.search(key)), None)


def _last_trained_token(adapter: PeftConfig) -> int:
    """Return the highest of `trainable_token_indices`. Offline, PEFT cannot tell that it should save the embedding."""
    indices = getattr(adapter, "trainable_token_indices", None) or [0]
    return max(map(max, indices.values())) if isinstance(indices, dict) else max(indices)


def _head_and_embedding(model: PreTrainedModel) -> tuple[torch.nn.Linear, torch.nn.Embedding]:
    return cast(torch.nn.Linear, model.get_output_embeddings()), cast(torch.nn.Embedding, model.get_input_embeddings())


def untie_head(model: PreTrainedModel) -> None:
    """Give the head its own weights, so that an adapter on it, once merged, leaves the embedding alone."""
    head, embedding = _head_and_embedding(model)
    if head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def merge(model: PeftModel) -> PreTrainedModel:
    merged = cast(PreTrainedModel, cast(LoraModel, model.base_model).merge_and_unload().requires_grad_(True))
    head, embedding = _head_and_embedding(merged)
    merged.config.tie_word_embeddings = torch.equal(head.weight, embedding.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    return merged


def record_adapter_base(model: torch.nn.Module, folder: Path) -> None:
    """Complete an adapter saved in `folder`: name its base so that it is found from anywhere, and record its hash."""
    if not isinstance(model, PeftModel):
        return
    config, base = PeftConfig.from_pretrained(str(folder)), str(model.get_base_model().name_or_path)
    config.base_model_name_or_path = lasting_name(base)
    config.save_pretrained(str(folder))
    model.generation_config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank card, which names the base's local path
    if base and Path(base).is_dir():
        write_json(folder / BASE_RECORD, {"sha256": weight_files_hash(base)})


def base_stop_tokens(base: PreTrainedModel) -> list[int]:
    """Return the base's stop tokens. Transformers loads an adapter with its base's generation config, not its own."""
    try:
        eos = GenerationConfig.from_pretrained(str(base.name_or_path)).eos_token_id
    except OSError:
        eos = getattr(base.config, "eos_token_id", None)
    return [] if eos is None else np.ravel(eos).tolist()
