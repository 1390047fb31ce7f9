"""Hold a run's folder: one writer, and nothing left behind if the run never starts."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from sprout_hf.errors import SproutError, blame
from sprout_hf.interop.cards import RUN_FILE
from sprout_hf.outputs import one_writer
from sprout_hf.runs.checkpoints import MANIFEST, list_checkpoints
from sprout_hf.storage import is_staging

logger = logging.getLogger(__name__)

SET_ASIDE = "set-aside"
_LOCK_FILE = ".lock"


def _require_ours(folder: Path, resume: bool) -> None:
    lock = folder / _LOCK_FILE
    entries = [path for path in folder.glob("*") if not is_staging(path) and (path != lock or lock.stat().st_size)]
    if (folder / RUN_FILE).exists() or any((own / MANIFEST).exists() for own in list_checkpoints(folder)):
        if not resume:
            raise SproutError(f"{folder} holds a run; pass --resume to continue it, or choose another folder")
    elif entries:
        raise SproutError(f"{folder} is not empty and holds no run; choose another --output_dir")


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    _require_ours(folder, resume=True)  # before a lock is put in it
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with blame(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with one_writer(folder / _LOCK_FILE, folder):
            _require_ours(folder, resume)
            for path in filter(is_staging, list(folder.iterdir())):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            yield
    finally:
        with suppress(OSError):  # succeeds only on folders that stayed empty
            for path in created:
                path.rmdir()


def set_aside(path: Path) -> Path:
    """Move what stands in a run's way, and may be worth something to the user."""
    names = (path.parent / SET_ASIDE / (f"{path.name}.{number}" if number else path.name) for number in count())
    place = next(name for name in names if not name.exists())
    place.parent.mkdir(exist_ok=True)
    logger.warning("Note: moved %s to %s.", path, place)
    return path.rename(place)
