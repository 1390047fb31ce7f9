"""List, verify and rotate a run's checkpoints.

A checkpoint counts as complete only once it has a manifest of its files' hashes, so a run that was killed while saving
never resumes from half a checkpoint.
"""

import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from transformers import TrainerState

from sprout_hf.errors import SproutError
from sprout_hf.hub.uploads import MANIFEST
from sprout_hf.storage import Json, files_in, flush_to_disk, read_json, sha256_of, staging_path, write_json

logger = logging.getLogger(__name__)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, oldest first."""
    return sorted((path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)), key=step_of)


def write_manifest(checkpoint: Path, record: Json) -> None:
    """Write the manifest: `record`, and the hash of every file."""
    files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.name != MANIFEST]
    flush_to_disk(files)
    hashes = {path.relative_to(checkpoint).as_posix(): sha256_of(path) for path in files}
    write_json(checkpoint / MANIFEST, record | {"files": hashes})


def find_damage(checkpoint: Path) -> str | None:
    """Return how the checkpoint differs from its manifest, or None if it is intact."""
    try:
        files = read_json(checkpoint / MANIFEST)["files"]
    except (SproutError, KeyError) as error:
        if "format version" in str(error):
            raise  # a manifest from a later release is not damaged
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if sha256_of(checkpoint / name) != expected:
            return f"{name} has changed"
    return None


def newest_complete(folder: Path) -> Path | None:
    for checkpoint in reversed(list_checkpoints(folder)):
        damage = find_damage(checkpoint)
        if damage is None:
            return checkpoint
        logger.warning("%s is damaged (%s), so it is passed over.", checkpoint, damage)
    return None


def checkpoint_rank(validation: dict[str, float]) -> float:
    """Return a score for which lower is better. GRPO's loss says nothing of quality, so its reward is used."""
    return -validation["eval_reward"] if "eval_reward" in validation else validation["eval_loss"]


def best_of(checkpoints: Iterable[Path], state: TrainerState) -> Path | None:
    """Return the best checkpoint: by `metric_for_best_model` if that is set, and otherwise by validation."""
    if state.best_model_checkpoint:
        return next((path for path in checkpoints if path.name == Path(state.best_model_checkpoint).name), None)
    losses = {line["step"]: checkpoint_rank(line) for line in state.log_history if "eval_loss" in line}
    validated = [checkpoint for checkpoint in checkpoints if step_of(checkpoint) in losses]
    return min(validated, key=lambda checkpoint: losses[step_of(checkpoint)], default=None)


def record_in(checkpoint: Path) -> Json | None:
    """Return the run's record from the checkpoint's manifest, or None if it cannot be read."""
    try:
        return read_json(checkpoint / MANIFEST)["run"]
    except (SproutError, KeyError):
        return None


def _safe_to_delete(checkpoint: Path, run_id: str) -> bool:
    """Return whether this run wrote the checkpoint, and nobody has added a file to it."""
    if checkpoint.is_symlink() or (record_in(checkpoint) or {}).get("id") != run_id:
        return False
    return set(files_in(checkpoint)) <= {MANIFEST, *read_json(checkpoint / MANIFEST)["files"]}


def rotate(folder: Path, state: TrainerState, keep: int, run_id: str) -> None:
    """Delete the run's checkpoints, except for the newest `keep` and the best one."""
    checkpoints = list_checkpoints(folder)
    best = best_of(checkpoints, state)
    for checkpoint in checkpoints[:-keep]:
        if checkpoint != best and _safe_to_delete(checkpoint, run_id):
            # Renamed first, so that a half-deleted checkpoint is never seen.
            shutil.rmtree(checkpoint.rename(staging_path(checkpoint)), ignore_errors=True)
