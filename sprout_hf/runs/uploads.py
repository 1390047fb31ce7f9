"""A run's copy on the Hub. No failure of an upload reaches the run."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from sprout_hf.errors import SproutError, blame, first_line
from sprout_hf.interop.hub import make_portable, push, upload
from sprout_hf.runs.checkpoints import MANIFEST, find_damage, seal
from sprout_hf.storage import read_json, staging_path, write_json
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

HUB_CHECKPOINT = "last-checkpoint"


class Uploader:
    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.repo = args, str(args.hub_model_id)
        self._options: dict = {"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision}
        self._thread = threading.Thread()

    def send_checkpoint(self, checkpoint: Path, wait: bool) -> None:
        """In the background. Unless told to `wait`, one that comes during another upload is left to the next."""
        strategy, base = self.args.hub_strategy, self.args.hub_base_model
        if wait or self.args.hub_always_push or strategy == "all_checkpoints":
            self.finish()
        if self._thread.is_alive() or strategy == "end":
            return
        copy = staging_path(checkpoint)  # the original may be rotated away meanwhile

        def send() -> None:
            if strategy == "every_save":
                push(copy, self.repo, base_model=base, **self._options)
                return
            make_portable(copy, base)
            seal(copy, read_json(copy / MANIFEST))
            place = checkpoint.name if strategy == "all_checkpoints" else HUB_CHECKPOINT
            upload(copy, self.repo, path_in_repo=place, **self._options)

        def attempt() -> None:
            self._attempt(checkpoint.name, send)
            shutil.rmtree(copy, ignore_errors=True)

        if self._attempt(checkpoint.name, lambda: shutil.copytree(checkpoint, copy)):
            self._thread = threading.Thread(target=attempt, name="sprout-upload")
            self._thread.start()

    def send_model(self, folder: Path) -> None:
        self.finish()
        base = self.args.hub_base_model
        if self._attempt("the model", lambda: push(folder, self.repo, base_model=base, **self._options)):
            logger.info("Uploaded to %s.", self.repo)
        else:
            logger.warning("To try again: sprout push %s %s", folder, self.repo)

    def finish(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def fetch_checkpoint(self, folder: Path) -> None:
        """Bring the Hub's checkpoint, if there is one, into `folder`."""
        # Only "there is none" lets the run start afresh: after any other failure, it would overwrite a good one.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".tmp-") as download, blame(f"cannot ask {self.repo}"):
            try:
                options: dict = {"allow_patterns": f"{HUB_CHECKPOINT}/*", "token": self.args.hub_token}
                snapshot_download(self.repo, local_dir=download, revision=self.args.hub_revision, **options)
            except (RepositoryNotFoundError, RevisionNotFoundError):
                return
            checkpoint = Path(download, HUB_CHECKPOINT)
            if checkpoint.exists():
                if damage := find_damage(checkpoint):
                    raise SproutError(f"the checkpoint in {self.repo} is damaged: {damage}")
                manifest = read_json(checkpoint / MANIFEST)
                write_json(folder / "run.json", manifest["run"])
                checkpoint.rename(folder / f"checkpoint-{manifest['step']}")
                logger.info("Fetched step %d from %s.", manifest["step"], self.repo)

    def _attempt(self, what: str, action: Callable[[], object]) -> bool:
        try:
            action()
        except Exception as error:
            logger.warning("Could not upload %s; it is safe on disk. %s", what, first_line(error))
            return False
        return True
