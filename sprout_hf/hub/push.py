"""Push a model, an adapter or a prepared dataset to the Hub (`sprout push`)."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects

from sprout_hf.assets import NANO_NAMES
from sprout_hf.data.locations import STATS_FILE
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.hub.cards import RESULTS_HEADER, RunCard
from sprout_hf.hub.uploads import (
    CARD,
    MODEL_FILES,
    REPLACED_FILES,
    SOURCE_FILE,
    WEIGHT_FILES,
    HubRepo,
    announce_upload,
    make_portable,
    source_weights,
)
from sprout_hf.loading.names import FINGERPRINT_FILES, RUN_FILE, locate
from sprout_hf.loading.registration import ADAPTER_CONFIG
from sprout_hf.storage import read_json, write_text

_DATA_FILES = ["README.md", STATS_FILE, "data/*.parquet"]  # not the dropped rows, which name local files


def push(
    path: Path,
    repo: str,
    *,
    base_model: str | None = None,
    merge: Callable[[str, Path], object] | None = None,
    card_class: type[RunCard] = RunCard,
    private: bool = True,
    token: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    announces: bool = True,
) -> str:
    """Upload a folder in one commit, and return a message that says where it went.

    An adapter with a local base needs `base_model`, or else `merge`, a function that writes the merged model to the
    folder that it is given. With `announces`, first say which text goes out.
    """
    path = Path(locate(path)) if str(path) in NANO_NAMES else path
    if not path.is_dir():
        raise SproutError(f"{path}: no such folder")
    is_data = (path / STATS_FILE).is_file()
    if not is_data and not any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG, "model.gguf")):
        raise SproutError(
            f"{path} holds no finished model, adapter or prepared dataset; "
            "give a run's --output_dir once it has finished"
        )
    remote = HubRepo(repo, "dataset" if is_data else "model", private, token, revision, overwrite)
    with as_sprout_error(f"cannot upload to {repo}"):
        remote.files()  # fail early if the repository cannot be used
    with tempfile.TemporaryDirectory(prefix="sprout-") as scratch:
        staging = Path(scratch, "upload")
        if merge:
            merge(str(path), staging)
            for fingerprints in FINGERPRINT_FILES:
                (staging / fingerprints).unlink(missing_ok=True)
        else:
            copy_matching(path, staging, _DATA_FILES if is_data else MODEL_FILES)
        make_portable(staging, base_model)
        record = read_json(path / RUN_FILE) if (path / RUN_FILE).is_file() else {}
        if record.get("results"):
            card = staging / CARD
            # A card that the user has edited is kept.
            if merge or not card.exists() or card_class(record).is_unedited(card.read_text("utf-8")):
                if merge:
                    record["adapter"] = False
                write_text(card, card_class(record, remote.repo, base_model).text())
        if announces and is_data:
            announce_upload(remote, "every row of the dataset")
        elif announces:
            contents = card_class(record).disclosure(path)
            if (path / CARD).exists() and not record:
                contents += ", and its README.md"
            announce_upload(remote, contents)
        with as_sprout_error(f"cannot upload to {repo}"):
            address = remote.upload(staging, _DATA_FILES[1:]) if is_data else _upload(staging, remote, record.get("id"))
    return f"Uploaded to {remote}: {address}"


def copy_matching(folder: Path, staging: Path, patterns: list[str]) -> None:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    for name in filter_repo_objects(names, allow_patterns=patterns):
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, staging / name)


def _upload(folder: Path, remote: HubRepo, run_id: str | None) -> str:
    """Upload a model. Other formats of the same model stay, and the package's files of any other model are removed."""
    hashes = remote.hashes()
    if SOURCE_FILE in hashes:
        held = remote.read_json(SOURCE_FILE)["weights_sha256"]
    else:
        held = [hashes[name] for name in sorted(filter_repo_objects(hashes, allow_patterns=WEIGHT_FILES))]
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
    hiding = ["config.json"] if is_adapter else []
    if is_whole:
        hiding += [ADAPTER_CONFIG, "model.safetensors", "model.safetensors.index.json"]
    outdated = MODEL_FILES
    if is_same:
        outdated = [*REPLACED_FILES, CARD] if hiding else []
    others = [place for place, owner in remote.checkpoints().items() if not is_same and owner != run_id]
    return remote.upload(folder, outdated, hiding, others)
