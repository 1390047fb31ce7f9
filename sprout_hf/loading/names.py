"""Resolve a model's name to a folder, a Hub id or the embedded model."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers.utils import cached_file

from sprout_hf.assets import NANO_NAMES, nano_path
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json, read_json

TASK_FILE, RUN_FILE, TRAINED_FILE = "task.json", "run.json", "trained-rows.npy"
HELD_OUT_FILE = "held-out-rows.npy"
FINGERPRINT_FILES = (TRAINED_FILE, HELD_OUT_FILE)  # they are exported with a model, but never uploaded

# A name that ends like this is a file. A Hub id may have a dot too, as in `Qwen/Qwen2.5-0.5B`.
_FILE_SUFFIX = re.compile(r"\.((nd)?jsonl?|[ct]sv|txt|md|markdown|parquet|arrow|feather|xls[xmb]?|ods|gz|pt|model)$")


def locate(name: str | Path) -> str:
    """Return the absolute folder or the Hub id that `name` stands for."""
    path = Path(name).expanduser()
    if str(name) in NANO_NAMES:
        return nano_path(NANO_NAMES[str(name)])
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise SproutError(f"{name} is a file, not a model's folder; `sprout convert` takes the original's files")
    if not looks_like_hub_id(str(name)):
        raise SproutError(f"{name}: no such model folder")
    return str(name)


def has_file(location: str, file: str, revision: str | None = None) -> bool:
    with as_sprout_error(f"{location} is no local folder, and the Hub did not give it"):
        return bool(cached_file(location, file, revision=revision, _raise_exceptions_for_missing_entries=False))


def require_reachable(location: str, revision: str | None = None) -> None:
    """Raise if `location` needs the Hub and it cannot be reached, which `has_file` reports as a missing file."""
    if not Path(location).is_dir():
        try:
            hf_hub_download(location, "config.json", revision=revision)
        except LocalEntryNotFoundError as error:
            raise SproutError(f"{location} is not in the cache, and the Hub cannot be reached") from error
        except EntryNotFoundError:
            return


def looks_like_hub_id(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).parent.exists() and not _FILE_SUFFIX.search(name)


def load_record(model: str | Path, name: str) -> Json:
    """Return the package's JSON file `name` of a model, or {} if it has none."""
    location = locate(model)
    if not has_file(location, name):
        return {}
    with as_sprout_error(f"cannot read the {name} of {model}"):
        content = read_json(Path(str(cached_file(location, name))))
        return content if "format_version" in content else {}  # another program may have a file of the same name
