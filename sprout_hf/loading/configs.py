"""Read the config of a model or of an adapter's base, without loading any weights."""

from pathlib import Path

from peft import PeftConfig
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

import sprout_hf.model  # noqa: F401  (registers the Auto classes)
from sprout_hf.assets import lasting_name, nano_path
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.names import has_file, locate, require_reachable
from sprout_hf.loading.registration import ADAPTER_CONFIG, BASE_RECORD, base_nano_version
from sprout_hf.storage import read_json, sha256_of


def adapter_config(name: str | Path, revision: str | None = None) -> PeftConfig | None:
    """Return the PEFT config if `name` is an adapter, else None."""
    location = locate(name)
    if not has_file(location, ADAPTER_CONFIG, revision):
        return None
    with as_sprout_error(f"cannot read the adapter {name}"):
        config = PeftConfig.from_pretrained(location, revision=revision)
    version = base_nano_version(location, config.base_model_name_or_path)
    if version:
        config.base_model_name_or_path = lasting_name(nano_path(version))
    return config


def base_of(name: str | Path, adapter: PeftConfig) -> str:
    """Return the location of an adapter's base, after checking it against the recorded hash if there is one."""
    try:
        base = locate(adapter.base_model_name_or_path or "")
    except SproutError as error:
        raise SproutError(f"the base of the adapter {name} is gone ({error}); set it in {ADAPTER_CONFIG}") from error
    record = Path(name, BASE_RECORD)
    recorded_hash = read_json(record)["sha256"] if record.is_file() and Path(base).is_dir() else None
    if recorded_hash and recorded_hash != weight_files_hash(base):
        raise SproutError(
            f"{base} is no longer the model that the adapter {name} was trained on; put the original weights back"
        )
    return base


def weight_files_hash(folder: str) -> str:
    files = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("pytorch_model*.bin"))
    return sha256_of(*files)


def load_config(name: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> PreTrainedConfig:
    """Load a model's config, or for an adapter the config of its base."""
    adapter = adapter_config(name, revision)
    location, revision = (base_of(name, adapter), adapter.revision) if adapter else (locate(name), revision)
    if not has_file(location, "config.json", revision):
        require_reachable(location, revision)
    with as_sprout_error(f"cannot load the model {name}"):
        return AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)


def model_folder(name: str | Path) -> Path:
    """Return the folder with a model's or an adapter's own files, which for a Hub id is in the cache."""
    location = locate(name)
    config = cached_file(location, ADAPTER_CONFIG if has_file(location, ADAPTER_CONFIG) else "config.json")
    return Path(str(config)).parent


def weights_location(name: str | Path) -> str:
    adapter = adapter_config(name)
    return base_of(name, adapter) if adapter else locate(name)
