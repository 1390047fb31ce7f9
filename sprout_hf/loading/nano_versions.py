"""Keep an adapter on the version of the embedded model that it was trained on, whatever loads it."""

import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from sprout_hf.assets import NANO, NANO_FOLDERS, nano_path, nano_version, stored_nano_version
from sprout_hf.errors import SproutError
from sprout_hf.storage import read_json, sha256_of

if TYPE_CHECKING:  # importing Transformers imports this file
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "adapter_base.json"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def version_under(folder: str | Path, base: str | None) -> int | None:
    """Of the adapter in `folder`, which names `base`. Its record of the base's hash outweighs the name."""
    if (named := stored_nano_version(base)) and (record := Path(folder, BASE_RECORD)).is_file():
        return _versions_by_hash().get(read_json(record)["sha256"], named)
    return named


def version_in(config_file: str | Path) -> int | None:
    base = json.loads(Path(config_file).read_bytes()).get("base_model_name_or_path")
    return version_under(Path(config_file).parent, base)


def fit_base_to(model: torch.nn.Module, adapter: str | Path, wanted: int | None, slot: str = "default") -> None:
    """Give `model` the `wanted` version's weights, if it has another's and nothing else rests on those."""
    base = _base_of(model)
    loaded = nano_version(base.name_or_path or "")
    if not wanted or not loaded or wanted == loaded:
        return
    old, new, adapters = _weights(loaded), _weights(wanted), getattr(model, "peft_config", {})
    places = {
        plain: (name, parameter)
        for name, parameter in base.named_parameters(remove_duplicate=False)
        if (plain := name.replace(".base_layer", "").replace(".original_module", "")) in old
    }
    if adapters.keys() - {slot} or not all(torch.equal(own, old[key].to(own)) for key, (_, own) in places.items()):
        raise SproutError(f"{adapter} was trained on {NANO}-v{wanted}; load it on sprout_hf.nano_path({wanted})")
    # New parameters, since a sampler may share the old ones. A tied pair stays tied.
    fresh = {id(own): torch.nn.Parameter(new[key].to(own), own.requires_grad) for key, (_, own) in places.items()}
    for name, parameter in places.values():
        module, _, attribute = name.rpartition(".")
        setattr(base.get_submodule(module), attribute, fresh[id(parameter)])
    base.name_or_path = base.config.name_or_path = nano_path(wanted)
    for config in adapters.values():
        config.base_model_name_or_path = base.name_or_path
    logger.warning("Note: %s was trained on %s-v%d, so its base now has those weights.", adapter, NANO, wanted)


def fitting_the_base(load: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a stock function that takes a model, an adapter's place and `adapter_name`."""

    @functools.wraps(load)
    def fit_and_load(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = inspect.signature(load).bind(*args, **kwargs)
        call.apply_defaults()
        model, adapter, *_ = call.args
        if adapter and nano_version(getattr(_base_of(model), "name_or_path", "")):
            options = {**kwargs, **(call.arguments.get("adapter_kwargs") or {})}
            wanted = version_in(_config_file(adapter, options))
            fit_base_to(model, adapter, wanted, call.arguments["adapter_name"] or "default")
        return load(*args, **kwargs)

    return fit_and_load


def _base_of(model: torch.nn.Module) -> "PreTrainedModel":
    return cast("PreTrainedModel", next((own for own in model.modules() if "name_or_path" in vars(own)), model))


def _config_file(adapter: str | Path, options: Mapping) -> str | Path:
    file = Path(options.get("subfolder") or "", ADAPTER_CONFIG)
    if Path(adapter).is_dir():
        return adapter / file
    return hf_hub_download(
        str(adapter), file.as_posix(), **{key: options[key] for key in _HUB_OPTIONS if key in options}
    )


def _weights(version: int) -> dict[str, torch.Tensor]:
    weights = load_file(Path(nano_path(version), "model.safetensors"))
    return weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}


@functools.cache
def _versions_by_hash() -> dict[str, int]:
    return {sha256_of(Path(nano_path(version), "model.safetensors")): version for version in NANO_FOLDERS}
