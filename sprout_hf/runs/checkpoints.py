"""A run's checkpoints: one counts once it is sealed, and is checked before it is used."""

import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from transformers import TrainerState

from sprout_hf.errors import SproutError
from sprout_hf.interop.remote import MANIFEST
from sprout_hf.outputs import files_in
from sprout_hf.storage import Json, flush_to_disk, read_json, sha256_of, staging_path, write_json

logger = logging.getLogger(__name__)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)), key=step_of)


def seal(checkpoint: Path, record: Json) -> None:
    """Write the manifest: `record`, and the hash of every file."""
    files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.name != MANIFEST]
    flush_to_disk(files)
    hashes = {path.relative_to(checkpoint).as_posix(): sha256_of(path) for path in files}
    write_json(checkpoint / MANIFEST, record | {"files": hashes})


def find_damage(checkpoint: Path) -> str | None:
    try:
        files = read_json(checkpoint / MANIFEST)["files"]
    except (SproutError, KeyError) as error:
        if "format version" in str(error):
            raise  # written by a later release, which is no damage
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if sha256_of(checkpoint / name) != expected:
            return f"{name} has changed"
    return None


def newest_complete(folder: Path) -> Path | None:
    for checkpoint in reversed(list_checkpoints(folder)):
        if (damage := find_damage(checkpoint)) is None:
            return checkpoint
        logger.warning("%s is damaged (%s), so it is passed over.", checkpoint, damage)
    return None


def badness(validation: dict[str, float]) -> float:
    """GRPO's loss says nothing of how good the model is."""
    return -validation["eval_reward"] if "eval_reward" in validation else validation["eval_loss"]


def best_of(checkpoints: Iterable[Path], state: TrainerState) -> Path | None:
    if state.best_model_checkpoint:
        return next((own for own in checkpoints if own.name == Path(state.best_model_checkpoint).name), None)
    losses = {line["step"]: badness(line) for line in state.log_history if "eval_loss" in line}
    validated = [checkpoint for checkpoint in checkpoints if step_of(checkpoint) in losses]
    return min(validated, key=lambda checkpoint: losses[step_of(checkpoint)], default=None)


def record_in(checkpoint: Path) -> Json | None:
    """Of the run that sealed it."""
    try:
        return read_json(checkpoint / MANIFEST)["run"]
    except (SproutError, KeyError):
        return None


def _holds_only_ours(checkpoint: Path, run: str) -> bool:
    if checkpoint.is_symlink() or (record_in(checkpoint) or {}).get("id") != run:
        return False
    return set(files_in(checkpoint)) <= {MANIFEST, *read_json(checkpoint / MANIFEST)["files"]}


def rotate(folder: Path, state: TrainerState, keep: int, run: str) -> None:
    """The best one stays too: by `metric_for_best_model` where that is set, and else by validation."""
    checkpoints = list_checkpoints(folder)
    best = best_of(checkpoints, state)
    for checkpoint in checkpoints[:-keep]:
        if checkpoint != best and _holds_only_ours(checkpoint, run):
            # Renamed first, so that a half-deleted checkpoint is never seen.
            shutil.rmtree(checkpoint.rename(staging_path(checkpoint)), ignore_errors=True)
