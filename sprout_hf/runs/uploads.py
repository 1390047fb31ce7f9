"""A run's copy on the Hub. What can be refused is refused first; after that, no failure reaches the run."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from sprout_hf.errors import SproutError, blame, first_line
from sprout_hf.interop.hub import REPLACED_FILES, make_portable, push
from sprout_hf.interop.remote import Remote
from sprout_hf.runs.checkpoints import MANIFEST, find_damage, seal
from sprout_hf.storage import read_json, staging_path
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

HUB_CHECKPOINT = "last-checkpoint"
_SHORTEST_PAUSE = 600  # seconds between uploads of checkpoints
_BYTES_A_SECOND = 1e9 / 3600


class Uploader:
    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.repo = args, str(args.hub_model_id)
        self._options: dict = {"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision}
        self._thread, self._next_upload = threading.Thread(), 0.0

    def open(self, folder: Path, fetch: bool) -> None:
        """With `fetch`, bring the Hub's checkpoint into `folder`, if there is one."""
        remote = Remote(self.repo, **self._options)
        self.repo = remote.repo
        if fetch:  # to a token that has expired, a private repository looks like none
            with blame(f"cannot ask {self.repo}"):
                remote.api.whoami()
        try:
            with blame(f"--license {self.args.license} is none that the Hub knows", only=ValueError):
                ModelCard(f"---\n{ModelCardData(license=self.args.license).to_yaml()}\n---\n").validate()
            remote.require_replaceable(REPLACED_FILES)
            remote.require_replaceable([f"{HUB_CHECKPOINT}/*"], f"{HUB_CHECKPOINT}/{MANIFEST}")
        except SproutError:
            raise
        except Exception as error:
            if not fetch:
                logger.warning(
                    "Note: cannot ask %s; uploads will be tried all the same. %s", self.repo, first_line(error)
                )
        if fetch:
            self._fetch_checkpoint(folder)

    def send_checkpoint(self, checkpoint: Path, wait: bool) -> None:
        """In the background. Unless told to `wait`, one that comes during another upload is left to the next."""
        strategy, base = self.args.hub_strategy, self.args.hub_base_model
        if wait or self.args.hub_always_push or strategy == "all_checkpoints":
            self.finish()
        elif self._thread.is_alive() or (strategy == "checkpoint" and time.monotonic() < self._next_upload):
            return
        if strategy == "end":
            return
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
        pause = max(_SHORTEST_PAUSE, size / _BYTES_A_SECOND)
        if strategy == "checkpoint" and not (self._next_upload or wait or self.args.hub_always_push):
            logger.info(
                "Every upload stays in the history of %s, so a checkpoint (%.0f MB) goes at most every %.0f min; "
                "--hub_always_push sends each.",
                *(self.repo, size / 1e6, pause / 60),
            )
        self._next_upload = time.monotonic() + pause
        copy = staging_path(checkpoint)  # the original may be rotated away meanwhile

        def send() -> None:
            if strategy == "every_save":
                push(copy, self.repo, base_model=base, **self._options)
                return
            make_portable(copy, base)
            seal(copy, read_json(copy / MANIFEST))
            place = checkpoint.name if strategy == "all_checkpoints" else HUB_CHECKPOINT
            Remote(self.repo, **self._options).upload_sealed(copy, place, MANIFEST)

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

    def _fetch_checkpoint(self, folder: Path) -> None:
        # Only "there is none" lets the run start afresh: after any other failure, it would overwrite a good one.
        with (
            tempfile.TemporaryDirectory(dir=folder, prefix=staging_path(Path("hub")).name) as download,
            blame(f"cannot ask {self.repo}"),
        ):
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
                checkpoint.rename(folder / f"checkpoint-{manifest['step']}")
                logger.info("Fetched step %d from %s.", manifest["step"], self.repo)

    def _attempt(self, what: str, action: Callable[[], object]) -> bool:
        try:
            action()
        except Exception as error:
            logger.warning("Could not upload %s; it is safe on disk. %s", what, first_line(error))
            return False
        return True
