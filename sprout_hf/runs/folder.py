"""Lock a run's output folder, and keep what is in the run's way."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.hub.uploads import MANIFEST
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs.checkpoints import list_checkpoints
from sprout_hf.storage import is_staging
from sprout_hf.utils.outputs import one_writer

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "adapter_config.json")
SET_ASIDE = "set-aside"
_LOCK_FILE = ".lock"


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
