"""What `import sprout_hf` tells Transformers: the model's classes, and where the base `sprout-nano` lies.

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
from sprout_hf.assets import nano_path
from sprout_hf.loading.nano_versions import version_in

_CALLERS = ("models.auto.auto_factory", "integrations.peft", "pipelines")
_find = utils.find_adapter_config_file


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
