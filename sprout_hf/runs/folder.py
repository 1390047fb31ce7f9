"""Hold a run's folder: one writer, and nothing left behind if the run never starts."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sprout_hf.errors import SproutError, blame
from sprout_hf.interop.cards import RUN_FILE
from sprout_hf.storage import STAGING_PREFIX

_LOCK_FILE = ".lock"


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK_FILE, timeout=0, thread_local=False)
    with blame(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise SproutError(f"another run is writing to {folder}") from error
    try:
        if (folder / RUN_FILE).exists():
            if not resume:
                raise SproutError(f"{folder} holds a run; pass --resume to continue it, or choose another folder")
        elif any(path.name != _LOCK_FILE and not path.name.startswith(STAGING_PREFIX) for path in folder.iterdir()):
            raise SproutError(f"{folder} is not empty and holds no run; choose another --output_dir")
        for path in folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # succeeds only on folders that stayed empty
            for path in created:
                path.rmdir()
