"""Upload a model, adapter or dataset: only the files that belong to it, and no local path."""

import json
import shutil
import tempfile
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects

from sprout_hf.assets import NANO_NAMES, lasting_name, nano_path, nano_version, stored_nano_version
from sprout_hf.data.sources import STATS_FILE, looks_like_hub_id
from sprout_hf.errors import SproutError, blame
from sprout_hf.interop.cards import RUN_FILE, model_card
from sprout_hf.interop.export import export
from sprout_hf.interop.remote import Remote
from sprout_hf.loading.names import locate
from sprout_hf.loading.nano_versions import ADAPTER_CONFIG, BASE_RECORD, version_in
from sprout_hf.storage import read_json, write_text

_MODEL_FILES = f"""README.md config.json generation_config.json model.safetensors model-*.safetensors
    model.safetensors.index.json adapter_model.safetensors {ADAPTER_CONFIG} {BASE_RECORD} tokenizer.json
    tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json merges.txt
    chat_template.jinja configuration_sprout.py modeling_sprout.py tokenization_sprout.py model.gguf Modelfile
    {RUN_FILE} metrics.jsonl""".split()
REPLACED_FILES = [
    name for name in _MODEL_FILES if name not in ("README.md", "model.gguf", "Modelfile")
]  # by other weights
_DATA_FILES = ["README.md", STATS_FILE, "data/*.parquet"]  # not the dropped rows, which name local files


def push(
    path: Path,
    repo: str,
    *,
    base_model: str | None = None,
    merge: bool = False,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> str:
    """Return the address of the commit. An adapter with a local base needs `base_model` or `merge`."""
    path = Path(locate(path)) if str(path) in NANO_NAMES else path
    if not path.is_dir():
        raise SproutError(f"{path}: no such folder")
    is_data = (path / STATS_FILE).is_file()
    if not is_data and not any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG, "model.gguf")):
        raise SproutError(f"{path} holds no finished model, adapter or prepared dataset")
    remote = Remote(repo, "dataset" if is_data else "model", private, token, revision, overwrite)
    with blame(f"cannot upload to {repo}"):
        remote.files()  # so that a refusal comes before the work
    with tempfile.TemporaryDirectory(prefix="sprout-") as scratch:
        staging = Path(scratch, "upload")
        if merge:
            export(str(path), staging)
        else:
            names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
            for name in filter_repo_objects(names, allow_patterns=_DATA_FILES if is_data else _MODEL_FILES):
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path / name, staging / name)
        make_portable(staging, base_model)
        if (path / RUN_FILE).is_file() and (record := read_json(path / RUN_FILE))["results"]:
            card = staging / "README.md"
            # A card that the user has edited is theirs.
            if merge or not card.exists() or card.read_text("utf-8") == model_card(record):
                record["adapter"] &= not merge
                write_text(card, model_card(record, remote.repo, base_model))
        with blame(f"cannot upload to {repo}"):
            return _upload(staging, remote)


def require_public_base(base: str, choice: str) -> None:
    if not stored_nano_version(base) and (Path(base).exists() or not looks_like_hub_id(base)):
        raise SproutError(f"the adapter's base exists only here ({base}); push the base and {choice}")


def make_portable(folder: Path, base_model: str | None) -> None:
    """Make an adapter in `folder` name a base that others can load."""
    if (file := folder / ADAPTER_CONFIG).is_file():
        config = json.loads(file.read_text("utf-8"))
        base = base_model or config["base_model_name_or_path"]
        if (version := version_in(file)) and (not base_model or nano_version(base_model)):
            base = nano_path(version)
        config["base_model_name_or_path"] = lasting_name(base)
        require_public_base(base, "pass --base_model HUB_ID, or pass --merge to upload one merged model")
        write_text(file, json.dumps(config, indent=2))


def _upload(folder: Path, remote: Remote) -> str:
    """Only what the new files stand in for is deleted."""
    if remote.repo_type == "dataset":
        return remote.upload(folder, outdated=_DATA_FILES[1:])
    if (folder / ADAPTER_CONFIG).exists():
        if "config.json" in remote.files() and not remote.overwrite:
            raise SproutError(f"{remote.repo} holds a whole model; push the adapter elsewhere, or pass --overwrite")
        return remote.upload(folder, REPLACED_FILES, hiding=["config.json"])
    if (folder / "config.json").exists():
        return remote.upload(
            folder, REPLACED_FILES, [ADAPTER_CONFIG, "model.safetensors", "model.safetensors.index.json"]
        )
    return remote.upload(folder, outdated=[])
