"""Register the model's classes with Transformers, and let it find the base `sprout-nano` of an adapter.

An adapter names that base and not its folder, which differs from machine to machine. Transformers would look for the
name on the Hub, and has no hook for it, so its lookup of an adapter's config is wrapped.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import utils

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.assets import NANO_FOLDERS, nano_path, stored_nano_version
from sprout_hf.storage import read_json, sha256_of

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "adapter_base.json"

_CALLERS = ("models.auto.auto_factory", "integrations.peft", "pipelines")  # these import the wrapped function by name
_find = utils.find_adapter_config_file


def base_nano_version(folder: str | Path, base: str | None) -> int | None:
    """Return which `sprout-nano` the adapter in `folder` was trained on, if any. A recorded hash outranks `base`."""
    named = stored_nano_version(base)
    record = Path(folder, BASE_RECORD)
    if named and record.is_file():
        return _versions_by_hash().get(read_json(record)["sha256"], named)
    return named


def nano_version_of_adapter(config_file: str | Path) -> int | None:
    """Return `base_nano_version` for the adapter with this config file."""
    base = json.loads(Path(config_file).read_bytes()).get("base_model_name_or_path")
    return base_nano_version(Path(config_file).parent, base)


@functools.cache
def _versions_by_hash() -> dict[str, int]:
    return {sha256_of(Path(nano_path(version), "model.safetensors")): version for version in NANO_FOLDERS}


@functools.wraps(_find)
def _find_with_embedded_base(*args: Any, **kwargs: Any) -> str | None:
    config_file = _find(*args, **kwargs)
    version = nano_version_of_adapter(config_file) if config_file else None
    if version:
        return str(Path(_stand_in(version).name, utils.ADAPTER_CONFIG_NAME))
    return config_file


@functools.cache
def _stand_in(version: int) -> tempfile.TemporaryDirectory:
    """Return a folder whose adapter config names only the base's path, which is all that the callers read from it."""
    folder = tempfile.TemporaryDirectory(prefix="sprout-")
    config = {"base_model_name_or_path": nano_path(version)}
    Path(folder.name, utils.ADAPTER_CONFIG_NAME).write_text(json.dumps(config))
    return folder


for _module in (utils, *filter(None, (sys.modules.get(f"transformers.{name}") for name in _CALLERS))):
    vars(_module)["find_adapter_config_file"] = _find_with_embedded_base
