"""Upload a run's checkpoints and its final model to the Hub, for `--push_to_hub`."""

import logging
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.hub.cards import RunCard
from sprout_hf.hub.push import push
from sprout_hf.hub.uploads import MANIFEST, REPLACED_FILES, HubRepo, announce_upload, make_portable
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs.checkpoints import find_damage, write_manifest
from sprout_hf.storage import Json, read_json, staging_path, write_json
from sprout_hf.trainers.configs import ROLLOUTS_FILE, RecipeConfig

logger = logging.getLogger(__name__)

HUB_CHECKPOINT = "last-checkpoint"
_SHORTEST_PAUSE = 600  # seconds between uploads of checkpoints
_UPLOAD_BYTES_PER_SECOND = 1e9 / 3600  # large checkpoints get longer pauses, to upload about 1 GB an hour


class Uploader:
    """Uploads checkpoints in a thread while the run trains, and the final model once it is saved."""

    def __init__(self, args: RecipeConfig, card_class: type[RunCard]) -> None:
        self.args, self.repo = args, str(args.hub_model_id)
        self._card_class = card_class
        self._options: dict = {"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision}
        self._thread, self._next_upload = threading.Thread(), 0.0
        self._failures: dict[str, str] = {}  # by path in the repository, until a later upload there succeeds
        self._run_id = ""

    def open(self, folder: Path, fetch: bool) -> None:
        """Check the token, license and repository. With `fetch`, download any checkpoint from it to `folder`."""
        remote = HubRepo(self.repo, **self._options)
        self.repo = remote.repo
        with as_sprout_error(f"cannot ask the Hub for {self.repo}"):
            # To a token that has expired, a private repository looks like none.
            if remote.api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise SproutError("this Hub token can only read, and --push_to_hub needs one that can write")
            with as_sprout_error(f"--license {self.args.license} is none that the Hub knows", only=ValueError):
                ModelCard(f"---\n{ModelCardData(license=self.args.license).to_yaml()}\n---\n").validate()
            remote.require_replaceable(REPLACED_FILES)
            remote.require_replaceable([f"{HUB_CHECKPOINT}/*"], f"{HUB_CHECKPOINT}/{MANIFEST}")
        if fetch:
            self._fetch_checkpoint(folder)

    def require_no_other_run(self, run_id: str | None) -> None:
        """Fail if the repository holds another run or model. `run_id` is None for a run that has not begun."""
        with as_sprout_error(f"cannot ask the Hub for {self.repo}"):
            remote = HubRepo(self.repo, **self._options)
            files, owners = remote.files(), set(remote.checkpoints().values())
            if RUN_FILE in files:
                owners.add(remote.read_json(RUN_FILE).get("id"))
        has_weights = any(name.endswith((".safetensors", ".gguf")) for name in files)
        if owners - {run_id} or (has_weights and run_id not in owners):
            raise SproutError(
                f"{self.repo} holds another run or model; choose another --hub_model_id, "
                "or train without --push_to_hub and replace it with `sprout push`"
            )

    def begin(self, record: Json) -> None:
        """Require write access. This comes last, so that a run refused for its data creates no repository."""
        self._run_id = record["id"]
        with as_sprout_error(f"this Hub token cannot write to {self.repo}"):
            remote = HubRepo(self.repo, **self._options)
            remote.require_write_access()
        logger.info("%-9s %s", "hub", remote)
        announce_upload(remote, self._card_class(record).disclosure())

    def send_checkpoint(self, checkpoint: Path, wait: bool) -> None:
        """Upload a checkpoint in the background, as `hub_strategy` says.

        Unless `wait` is set or every checkpoint is wanted, skip one that comes during or too soon after another upload.
        """
        strategy, base = self.args.hub_strategy, self.args.hub_base_model
        if wait or self.args.hub_always_push or strategy == "all_checkpoints":
            self.finish()
        elif self._thread.is_alive() or (strategy == "checkpoint" and time.monotonic() < self._next_upload):
            return
        if strategy == "end":
            return
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
        pause = max(_SHORTEST_PAUSE, size / _UPLOAD_BYTES_PER_SECOND)
        if strategy == "checkpoint" and not (self._next_upload or wait or self.args.hub_always_push):
            logger.info(
                "Every upload stays in the history of %s, so a checkpoint (%.0f MB) goes at most every %.0f min; "
                "--hub_always_push sends each.",
                *(self.repo, size / 1e6, pause / 60),
            )
        self._next_upload = time.monotonic() + pause
        copy = staging_path(checkpoint)  # the original may be rotated away meanwhile
        place = {"every_save": "", "all_checkpoints": checkpoint.name}.get(strategy, HUB_CHECKPOINT)

        def send() -> None:
            self.require_no_other_run(self._run_id)  # another run may have pushed there in the meantime
            if not place:
                write_json(copy / RUN_FILE, read_json(copy / MANIFEST)["run"])
                self._push(copy)
                return
            make_portable(copy, base)
            write_manifest(copy, read_json(copy / MANIFEST))
            HubRepo(self.repo, **self._options).upload_with_manifest(copy, place, MANIFEST)

        def attempt() -> None:
            self._attempt(checkpoint.name, place, send)
            shutil.rmtree(copy, ignore_errors=True)

        # GRPO's rollouts hold training prompts. Without them, a resume samples that step's completions again.
        private = shutil.ignore_patterns(ROLLOUTS_FILE.format(rank="*"))
        if self._attempt(checkpoint.name, place, lambda: shutil.copytree(checkpoint, copy, ignore=private)):
            self._thread = threading.Thread(target=attempt, name="sprout-upload")
            self._thread.start()

    def send_model(self, folder: Path) -> None:
        self.finish()
        args = self.args
        try:
            self.require_no_other_run(self._run_id)
            logger.info("%s", self._push(folder))
        except SproutError as error:
            words = ["sprout", "push", str(folder), self.repo, "--private" if args.hub_private_repo else "--public"]
            for flag, value in (("--base_model", args.hub_base_model), ("--revision", args.hub_revision)):
                if value:
                    words += [flag, value]
            token = ", with HF_TOKEN set to your --hub_token" if args.hub_token else ""
            raise SproutError(
                f"{error}. The model is safe on disk. To try again{token}: {shlex.join(words)}"
            ) from error
        for place in ("", HUB_CHECKPOINT):  # the final model supersedes these uploads
            self._failures.pop(place, None)
        self.require_checkpoints_sent()

    def require_checkpoints_sent(self) -> None:
        self.finish()
        for failure in self._failures.values():
            raise SproutError(f"{self.repo} lacks {failure}")

    def finish(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _push(self, folder: Path) -> str:
        base = self.args.hub_base_model
        return push(folder, self.repo, base_model=base, card_class=self._card_class, announces=False, **self._options)

    def _fetch_checkpoint(self, folder: Path) -> None:
        # Only a missing checkpoint lets the run start afresh. After any other failure it could overwrite a good one.
        with (
            tempfile.TemporaryDirectory(dir=folder, prefix=staging_path(Path("hub")).name) as download,
            as_sprout_error(f"cannot ask {self.repo}"),
        ):
            try:
                options: dict = {"allow_patterns": f"{HUB_CHECKPOINT}/*", "token": self.args.hub_token}
                snapshot_download(self.repo, local_dir=download, revision=self.args.hub_revision, **options)
            except (RepositoryNotFoundError, RevisionNotFoundError):
                return
            checkpoint = Path(download, HUB_CHECKPOINT)
            if checkpoint.exists():
                damage = find_damage(checkpoint)
                if damage:
                    raise SproutError(f"the checkpoint in {self.repo} is damaged: {damage}")
                manifest = read_json(checkpoint / MANIFEST)
                checkpoint.rename(folder / f"checkpoint-{manifest['step']}")
                logger.info("Fetched step %d from %s.", manifest["step"], self.repo)

    def _attempt(self, checkpoint: str, place: str, action: Callable[[], object]) -> bool:
        """Run `action` and return whether it worked. A failure is logged and recorded, and training goes on."""
        try:
            action()
        except Exception as error:
            logger.warning("Could not upload %s; it is safe on disk. %s", checkpoint, first_line(error))
            self._failures[place] = f"{checkpoint}, whose upload failed: {first_line(error)}"
            return False
        self._failures.pop(place, None)
        return True
