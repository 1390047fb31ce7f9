"""Verify, rotate and upload a run's checkpoints, and lock the folder that holds them.

A checkpoint counts as complete only once it has a manifest of its files' hashes, so a run that was killed while saving
never resumes from half a checkpoint.
"""

import logging
import re
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from transformers import TrainerState

from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.interop.cards import describe_disclosure
from sprout_hf.interop.hub import MANIFEST, REPLACED_FILES, HubRepo, announce_upload, make_portable, push
from sprout_hf.loading.tasks import RUN_FILE
from sprout_hf.storage import (
    Json,
    files_in,
    flush_to_disk,
    is_staging,
    one_writer,
    read_json,
    sha256_of,
    staging_path,
    write_json,
)
from sprout_hf.trainers.configs import ROLLOUTS_FILE, RecipeConfig

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "adapter_config.json")
SET_ASIDE = "set-aside"
_LOCK_FILE = ".lock"

HUB_CHECKPOINT = "last-checkpoint"
_SHORTEST_PAUSE = 600  # seconds between uploads of checkpoints
_UPLOAD_BYTES_PER_SECOND = 1e9 / 3600  # large checkpoints get longer pauses, to upload about 1 GB an hour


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
        if (damage := find_damage(checkpoint)) is None:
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


def _require_usable_folder(folder: Path, resume: bool) -> None:
    lock = folder / _LOCK_FILE
    entries = [path for path in folder.glob("*") if not is_staging(path) and (path != lock or lock.stat().st_size)]
    if (folder / RUN_FILE).exists() or any((path / MANIFEST).exists() for path in list_checkpoints(folder)):
        if not resume:
            raise SproutError(f"{folder} holds a run; pass --resume to continue it, or choose another folder")
    elif entries:
        raise SproutError(f"{folder} is not empty and holds no run; choose another --output_dir")


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    """Create and lock the output folder, and delete the staging files that a killed run left in it."""
    _require_usable_folder(folder, resume=True)  # so that no lock file is put in an unrelated folder
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with as_sprout_error(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with one_writer(folder / _LOCK_FILE, folder):
            _require_usable_folder(folder, resume)
            for path in filter(is_staging, list(folder.iterdir())):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            yield
    finally:
        with suppress(OSError):  # succeeds only on folders that stayed empty
            for path in created:
                path.rmdir()


def set_aside(path: Path) -> Path:
    """Move a file or folder that is in the run's way into `set-aside/`, since the user may still want it."""
    names = (path.parent / SET_ASIDE / (f"{path.name}.{number}" if number else path.name) for number in count())
    place = next(name for name in names if not name.exists())
    place.parent.mkdir(exist_ok=True)
    logger.warning("Note: moved %s to %s.", path, place)
    return path.rename(place)


class Uploader:
    """Uploads a run's checkpoints and final model to the Hub, for `--push_to_hub`."""

    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.repo = args, str(args.hub_model_id)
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
            owners |= {remote.read_json(RUN_FILE).get("id")} if RUN_FILE in files else set()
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
        announce_upload(remote, describe_disclosure(record, Task.from_json(record["task"] or {})))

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
                push(copy, self.repo, base_model=base, announces=False, **self._options)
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
            logger.info("%s", push(folder, self.repo, base_model=args.hub_base_model, announces=False, **self._options))
        except SproutError as error:
            words = ["sprout", "push", str(folder), self.repo, "--private" if args.hub_private_repo else "--public"]
            for flag, value in (("--base_model", args.hub_base_model), ("--revision", args.hub_revision)):
                words += [flag, value] if value else []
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
                if damage := find_damage(checkpoint):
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
