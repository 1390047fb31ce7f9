"""What `import sprout_hf` tells Transformers: the model's classes, and where the base `sprout-nano` lies."""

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

_CALLERS = ("models.auto.auto_factory", "integrations.peft", "pipelines")
_find = utils.find_adapter_config_file


def version_under(folder: str | Path, base: str | None) -> int | None:
    """Of the adapter in `folder`, which names `base`. Its record of the base's hash outweighs the name."""
    if (named := stored_nano_version(base)) and (record := Path(folder, BASE_RECORD)).is_file():
        return _versions_by_hash().get(read_json(record)["sha256"], named)
    return named


def version_in(config_file: str | Path) -> int | None:
    base = json.loads(Path(config_file).read_bytes()).get("base_model_name_or_path")
    return version_under(Path(config_file).parent, base)


@functools.cache
def _versions_by_hash() -> dict[str, int]:
    return {sha256_of(Path(nano_path(version), "model.safetensors")): version for version in NANO_FOLDERS}


# What `import sprout_hf` tells Transformers: the model's classes, and where the base `sprout-nano` lies.
#
# An adapter names that base and not its folder, which differs from machine to machine. Transformers would look for the
# name on the Hub, and has no hook for it, so its lookup of an adapter's config is wrapped.


@functools.wraps(_find)
def _find_with_embedded_base(*args: Any, **kwargs: Any) -> str | None:
    found = _find(*args, **kwargs)
    if found and (version := version_in(found)):
        return str(Path(_stand_in(version).name, utils.ADAPTER_CONFIG_NAME))
    return found


@functools.cache
def _stand_in(version: int) -> tempfile.TemporaryDirectory:
    """The callers read only the base from this file. The adapter itself is loaded from its own folder."""
    folder = tempfile.TemporaryDirectory(prefix="sprout-")
    config = {"base_model_name_or_path": nano_path(version)}
    Path(folder.name, utils.ADAPTER_CONFIG_NAME).write_text(json.dumps(config))
    return folder


for _module in (utils, *filter(None, (sys.modules.get(f"transformers.{name}") for name in _CALLERS))):
    vars(_module)["find_adapter_config_file"] = _find_with_embedded_base
