"""Upload a model, adapter or dataset: only the files that belong to it, and no local path."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects

from sprout_hf.assets import NANO_NAMES, lasting_name, nano_path, nano_version, stored_nano_version
from sprout_hf.data.sources import STATS_FILE, looks_like_hub_id
from sprout_hf.errors import SproutError, blame
from sprout_hf.interop.cards import RESULTS_HEADER, RUN_FILE, is_unedited, model_card, quoted_text
from sprout_hf.interop.export import SOURCE_FILE, WEIGHT_FILES, export, source_weights
from sprout_hf.interop.remote import CARD, Remote
from sprout_hf.loading.names import locate
from sprout_hf.loading.nano_versions import ADAPTER_CONFIG, BASE_RECORD, version_in
from sprout_hf.storage import read_json, write_text

logger = logging.getLogger(__name__)

_MODEL_FILES = f"""README.md config.json generation_config.json model.safetensors model-*.safetensors
    model.safetensors.index.json adapter_model.safetensors {ADAPTER_CONFIG} {BASE_RECORD} tokenizer.json
    tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json merges.txt
    chat_template.jinja configuration_sprout.py modeling_sprout.py tokenization_sprout.py model.gguf Modelfile
    {RUN_FILE} metrics.jsonl {SOURCE_FILE}""".split()
# What belongs to one set of Transformers weights, and goes when another is uploaded.
REPLACED_FILES = [name for name in _MODEL_FILES if name not in (CARD, "model.gguf", "Modelfile")]
_DATA_FILES = ["README.md", STATS_FILE, "data/*.parquet"]  # not the dropped rows, which name local files


def push(
    path: Path,
    repo: str,
    *,
    base_model: str | None = None,
    merge: bool = False,
    private: bool = True,
    token: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    announces: bool = True,
) -> str:
    """Upload in one commit, and return a line that says where to.

    An adapter with a local base needs `base_model` or `merge`. With `announces`, it first lists what becomes public.
    """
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
        record = read_json(path / RUN_FILE) if (path / RUN_FILE).is_file() else {}
        if record.get("results"):
            card = staging / "README.md"
            # A card that the user has edited is theirs.
            if merge or not card.exists() or is_unedited(card.read_text("utf-8"), record):
                record["adapter"] &= not merge
                write_text(card, model_card(record, remote.repo, base_model))
        if not private and announces:
            own_card = (path / CARD).exists() and not record
            text = "every row of the dataset" if is_data else quoted_text(record) + ", and its README.md" * own_card
            logger.warning("Anyone will be able to read %s, with %s.", remote.repo, text)
        with blame(f"cannot upload to {repo}"):
            address = remote.upload(staging, _DATA_FILES[1:]) if is_data else _upload(staging, remote, record.get("id"))
    return f"Uploaded to {remote}: {address}"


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


def _upload(folder: Path, remote: Remote, run_id: str | None) -> str:
    """Leave the repository with one model: another form of the same one stays, and all of any other goes."""
    hashes = remote.hashes()
    held = [hashes[name] for name in sorted(filter_repo_objects(hashes, allow_patterns=WEIGHT_FILES))]
    held = remote.read_json(SOURCE_FILE)["weights_sha256"] if SOURCE_FILE in hashes else held
    is_same = held == source_weights(folder)
    is_adapter, is_whole = (folder / ADAPTER_CONFIG).exists(), (folder / "config.json").exists()
    if not remote.overwrite:
        if is_adapter and "config.json" in remote.files():
            raise SproutError(f"{remote.repo} holds a whole model; push the adapter elsewhere, or pass --overwrite")
        if held and not is_same and not (is_adapter or is_whole) and hashes.keys() & {"config.json", ADAPTER_CONFIG}:
            raise SproutError(
                f"{remote.repo} holds another model than this GGUF's; push it elsewhere, or pass --overwrite"
            )
        if held and not is_same and RESULTS_HEADER in remote.edited_card():
            raise SproutError(
                f"{remote.repo} has an edited card with another model's results; push elsewhere, or pass --overwrite"
            )
    hiding = ["config.json"] * is_adapter + [
        ADAPTER_CONFIG,
        "model.safetensors",
        "model.safetensors.index.json",
    ] * is_whole
    outdated = _MODEL_FILES if not is_same else [*REPLACED_FILES, CARD] if hiding else []
    others = [place for place, owner in remote.checkpoints().items() if not is_same and owner != run_id]
    return remote.upload(folder, outdated, hiding, others)
