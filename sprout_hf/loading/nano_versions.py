"""An adapter records which `sprout-nano` it was trained on, and loads with that one."""

import functools
import json
from pathlib import Path

from sprout_hf.assets import NANO_FOLDERS, nano_path, stored_nano_version
from sprout_hf.storage import read_json, sha256_of

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "adapter_base.json"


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
