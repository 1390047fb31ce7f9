"""Decide where a run starts, and check a resumed run against its record."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs import checkpoints
from sprout_hf.runs.folder import CONFIG_FILES, set_aside
from sprout_hf.storage import Json, read_json, write_json
from sprout_hf.tokenization.account import SPLITS
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"

_CLOCK_SLACK = 2  # seconds; some file systems keep times no more exactly


def require_same_run(saved: Json, current: Json, args: RecipeConfig, folder: Path) -> None:
    """Refuse to resume if the method, a hash or a setting differs from the saved record."""
    differences = []
    if saved["method"] != current["method"]:
        differences.append(f"the method was {saved['method']}")
    for name, digest in saved["hashes"].items():
        if digest != current["hashes"].get(name):
            differences.append(f"the {name} changed")
    # A setting that the record lacks came with a later release, or did not apply. It was at its default.
    given = {name for name in current["settings"] if not args.is_unset(name)} - {"per_device_train_batch_size"}
    defaults = {field.name: field.default for field in fields(args) if field.name in given}
    for name, value in (defaults | saved["settings"]).items():
        now = current["settings"].get(name, value)
        if value != now:
            differences.append(f"{name} was {'not set' if value is None else value} and is now {now}")
    if differences:
        raise SproutError(
            f"cannot resume {folder}: {'; '.join(differences[:5])}. Undo that, or train in a new --output_dir"
        )


def are_older(files: Collection[Path], folder: Path) -> bool:
    """Return whether none of the `files` has been modified since `folder` was last written to."""

    def last_modified(path: Path) -> float:
        return max((file.stat().st_mtime for file in (path, *path.rglob("[!.]*")) if file.is_file()), default=0)

    return max(map(last_modified, files), default=0) <= last_modified(folder) + _CLOCK_SLACK


def _accept_new_reader(saved: Json, current: Json, has_old_files: bool) -> Json:
    """Return the saved record with today's hashes, if this release reads the same files differently.

    A record has no hash of the files. They count as the same if they are older than the run, and have as many records.
    """
    reader = current["settings"]["reader_version"]
    if saved["settings"]["reader_version"] == reader:
        return saved
    saved = saved | {"settings": saved["settings"] | {"reader_version": reader}}
    row_hashes = {name: current["hashes"].get(name) for name in saved["hashes"].keys() - {"tokenizer", "base weights"}}
    has_same_files = has_old_files and _count_records(saved) == _count_records(current)
    has_same_rows = all(saved["hashes"][name] == digest for name, digest in row_hashes.items())
    if has_same_rows or not has_same_files:
        return saved
    notice = (
        "This run began under an earlier release, and its data now gives other rows. "
        "It goes on from its weights, optimizer and step."
    )
    return {"notice": notice} | saved | {"hashes": saved["hashes"] | row_hashes, "rows_changed": True}


def _count_records(record: Json) -> int:
    return sum(record["data"].get(split, {}).get("source", 0) for split in SPLITS)


class Start:
    """Decides where a run starts: afresh, from a checkpoint in its folder, or from one elsewhere."""

    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.folder = args, args.folder
        asked = str(args.resume_from_checkpoint or "")
        self._requested = None if asked.lower() in ("", "true", "false") else Path(asked).expanduser()
        self._is_in_folder = self._requested is not None and self._requested.resolve().parent == self.folder.resolve()
        self.resumes = args.resume or asked.lower() == "true" or self._is_in_folder

    def saved_record(self) -> tuple[Json, Path] | None:
        """Return the folder's record and its path. If `run.json` is lost, use the copy in the newest checkpoint."""
        path = self.folder / RUN_FILE
        if path.exists():
            return read_json(path), path
        for checkpoint in reversed(checkpoints.list_checkpoints(self.folder)):
            record = checkpoints.record_in(checkpoint)
            if record:
                return record, checkpoint / checkpoints.MANIFEST
        return None

    def continued_record(self) -> Json | None:
        """Return the record of the run that this one continues, from its folder or from a checkpoint elsewhere."""
        saved = self.saved_record()
        if saved:
            return saved[0]
        return checkpoints.record_in(self._requested) if self._requested else None

    def check(self, record: Json, renewed: Iterable[str], files: Collection[Path]) -> tuple[Json, Path | None]:
        """Check that the run can start, and return the record and checkpoint to continue with. Write nothing.

        A resumed run keeps its saved record, but takes the entries named in `renewed` from the new `record`.
        `files` are those that its rows were read from.
        """
        existing = self.saved_record()
        if existing is None:
            return record, self._checkpoint_elsewhere(record, files)
        saved, path = existing
        with as_sprout_error(f"{path} is not a run's record"):
            saved = _accept_new_reader(saved, record, are_older(files, self.folder))
            require_same_run(saved, record, self.args, self.folder)
        for candidate in checkpoints.list_checkpoints(self.folder):
            if (checkpoints.record_in(candidate) or saved)["id"] != saved["id"]:
                raise SproutError(f"cannot resume {self.folder}: {candidate.name} belongs to another run; move it away")
        finished = saved["results"] and _has_model(self.folder)
        checkpoint = None if finished else checkpoints.newest_complete(self.folder)
        newest_name = checkpoint.name if checkpoint else None
        if self._is_in_folder and self._requested and self._requested.name != newest_name:
            raise SproutError(
                f"{self._requested} is not where this run stands; to go on from it, choose a new --output_dir"
            )
        if finished:
            return saved, None
        if saved["results"] and not checkpoint:
            raise SproutError(
                f"{self.folder} finished, but its weights and checkpoints are gone; train in a new folder"
            )
        if checkpoint and (getattr(self.args, "sync_ref_model", False) or not _has_optimizer(checkpoint)):
            raise SproutError(
                f"cannot resume {self.folder}: its checkpoints lack the optimizer or the synced reference; "
                "start again in a new --output_dir"
            )
        notice = saved.pop("notice", None)
        if notice:
            logger.warning("Note: %s", notice)
        # Add the hashes and settings that an earlier release did not record.
        saved |= {key: record[key] for key in ("hashes", "settings", "data", *renewed)}
        return saved | {"results": None}, checkpoint or self._checkpoint_elsewhere(record, files)

    def prepare(self, record: Json, checkpoint: Path | None) -> None:
        """Write the record, and set aside any checkpoints that are newer than the one to resume from."""
        if self.saved_record():
            step = checkpoints.step_of(checkpoint) if checkpoint and checkpoint.parent == self.folder else 0
            for damaged in checkpoints.list_checkpoints(self.folder):
                if checkpoints.step_of(damaged) > step:
                    set_aside(damaged)
            logger.info("Resuming from %s.", checkpoint or "the start, since there is no complete checkpoint")
        write_json(self.folder / RUN_FILE, record)

    def _checkpoint_elsewhere(self, record: Json, files: Collection[Path]) -> Path | None:
        """Check and return `resume_from_checkpoint`. It may be in another folder, or TRL's, without a manifest."""
        checkpoint = self._requested
        if checkpoint is None:
            return None
        if not (checkpoint / STATE_FILE).is_file():
            raise SproutError(f"{checkpoint} is no checkpoint; give a folder named checkpoint-N")
        if (checkpoint / checkpoints.MANIFEST).exists():
            damage = checkpoints.find_damage(checkpoint)
            if damage:
                raise SproutError(f"{checkpoint} is damaged: {damage}; give an earlier checkpoint")
            saved = read_json(checkpoint / checkpoints.MANIFEST)["run"]
            saved = _accept_new_reader(saved, record, are_older(files, checkpoint))
            require_same_run(saved, record, self.args, checkpoint)
        return checkpoint


def _has_model(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) and any((folder / name).exists() for name in CONFIG_FILES)


def _has_optimizer(checkpoint: Path) -> bool:
    # DeepSpeed keeps the optimizer's state in a folder named `global_step*`.
    return any(path.name.startswith(("optimizer", "global_step")) for path in checkpoint.iterdir())
