"""Where a run starts: afresh, from its own newest checkpoint, or from one that the user names."""

import logging
from pathlib import Path

from sprout_hf.errors import SproutError, blame
from sprout_hf.interop.cards import RUN_FILE
from sprout_hf.runs import checkpoints
from sprout_hf.runs.folder import set_aside
from sprout_hf.runs.record import require_same_run
from sprout_hf.storage import Json, read_json, write_json
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"
_CONFIGS = ("config.json", "adapter_config.json")


class Start:
    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.folder = args, args.folder
        asked = str(args.resume_from_checkpoint or "")
        self._asked_for = None if asked.lower() in ("", "true", "false") else Path(asked).expanduser()
        self._asks_for_own = self._asked_for is not None and self._asked_for.resolve().parent == self.folder.resolve()
        self.resumes = args.resume or asked.lower() == "true" or self._asks_for_own

    def saved_record(self) -> tuple[Json, Path] | None:
        """The folder's record and where it is. If `run.json` is lost, each checkpoint has a copy."""
        if (path := self.folder / RUN_FILE).exists():
            return read_json(path), path
        sealed = ((checkpoints.record_in(own), own) for own in reversed(checkpoints.list_checkpoints(self.folder)))
        return next(((record, own / checkpoints.MANIFEST) for record, own in sealed if record), None)

    def continued_record(self) -> Json | None:
        """The record of the run that this one continues, in its own folder or from a checkpoint elsewhere."""
        if saved := self.saved_record():
            return saved[0]
        return checkpoints.record_in(self._asked_for) if self._asked_for else None

    def check(self, record: Json) -> tuple[Json, Path | None]:
        """The record to go on under, and the checkpoint to go on from. It writes nothing."""
        if (found := self.saved_record()) is None:
            return record, self._checkpoint_elsewhere(record)
        saved, path = found
        with blame(f"{path} is not a run's record"):
            require_same_run(saved, record, self.args, self.folder)
        for own in checkpoints.list_checkpoints(self.folder):
            if (checkpoints.record_in(own) or saved)["id"] != saved["id"]:
                raise SproutError(f"cannot resume {self.folder}: {own.name} belongs to another run; move it away")
        finished = saved["results"] and _has_model(self.folder)
        checkpoint = None if finished else checkpoints.newest_complete(self.folder)
        if self._asks_for_own and self._asked_for and self._asked_for.name != (checkpoint and checkpoint.name):
            raise SproutError(
                f"{self._asked_for} is not where this run stands; to go on from it, choose a new --output_dir"
            )
        if finished:
            return saved, None
        if saved["results"] and not checkpoint:
            raise SproutError(
                f"{self.folder} finished, but its weights and checkpoints are gone; train in a new folder"
            )
        if checkpoint and (getattr(self.args, "sync_ref_model", False) or not _has_optimizer(checkpoint)):
            raise SproutError(
                f"cannot resume {self.folder}: its checkpoints lack the optimizer or the synced reference"
            )
        if notice := saved.pop("notice", None):
            logger.warning("Note: %s", notice)
        # From now on it has every hash and setting, also those that an earlier release did not record.
        saved |= {key: record[key] for key in ("hashes", "settings", "data")}
        return saved | {"results": None}, checkpoint or self._checkpoint_elsewhere(record)

    def prepare(self, record: Json, checkpoint: Path | None) -> None:
        """Write the record, and clear the way for the steps to come."""
        if self.saved_record():
            step = checkpoints.step_of(checkpoint) if checkpoint and checkpoint.parent == self.folder else 0
            for damaged in checkpoints.list_checkpoints(self.folder):
                if checkpoints.step_of(damaged) > step:
                    set_aside(damaged)
            logger.info("Resuming from %s.", checkpoint or "the start, since there is no complete checkpoint")
        write_json(self.folder / RUN_FILE, record)

    def _checkpoint_elsewhere(self, record: Json) -> Path | None:
        """`resume_from_checkpoint` may name one of another folder, or one that TRL wrote, which has no seal."""
        if (checkpoint := self._asked_for) is None:
            return None
        if not (checkpoint / STATE_FILE).is_file():
            raise SproutError(f"{checkpoint} is no checkpoint")
        if (checkpoint / checkpoints.MANIFEST).exists():
            if damage := checkpoints.find_damage(checkpoint):
                raise SproutError(f"{checkpoint} is damaged: {damage}")
            saved = read_json(checkpoint / checkpoints.MANIFEST)["run"]
            require_same_run(saved, record, self.args, checkpoint)
        return checkpoint


def _has_model(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) and any((folder / name).exists() for name in _CONFIGS)


def _has_optimizer(checkpoint: Path) -> bool:
    return any(path.name.startswith(("optimizer", "global_step")) for path in checkpoint.iterdir())  # or DeepSpeed's
