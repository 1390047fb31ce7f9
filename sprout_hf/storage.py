"""Files that the package writes: all or nothing, and with a format version."""

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.migration import FORMAT_VERSION, Json, upgrade

STAGING_PREFIX = ".tmp-"
_STAGING_LOCK = ".sprout-lock"  # ends the name of the lock that a writer holds beside its staging path
_DAY = 24 * 60 * 60

WRITTEN_FILE = ".sprout-files.json"  # the hash of each file that the package wrote beside it
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # left by merely looking at a folder


def staging_path(target: Path) -> Path:
    """Name a hidden sibling of `target`. It is on the same file system, so renaming it to `target` is atomic."""
    return target.absolute().with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}-{target.absolute().name}")


def new_folder_name(label: str) -> str:
    return f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def flush_to_disk(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def is_staging(path: Path) -> bool:
    return bool(re.match(rf"{re.escape(STAGING_PREFIX)}([0-9a-f]{{8}}-.|save$)", path.name))


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _lock_file_of(staging: Path) -> Path:
    return staging.with_name(staging.name + _STAGING_LOCK)


def _remove_abandoned(target: Path) -> None:
    """Remove what killed writers of `target` have left. A live one holds its lock, which ends with its process."""
    pattern = rf"{re.escape(STAGING_PREFIX)}[0-9a-f]{{8}}-{re.escape(target.name)}"
    names = {path.name.removesuffix(_STAGING_LOCK) for path in target.parent.glob(f"{STAGING_PREFIX}*")}
    for staging in (target.with_name(name) for name in names if re.fullmatch(pattern, name)):
        with suppress(OSError, NotImplementedError):  # a lock that is held raises `Timeout`, which is an `OSError`
            # Version 0.2.0 took no lock, so only its age can tell that such a write is over.
            if _lock_file_of(staging).exists() or time.time() - staging.lstat().st_mtime > _DAY:
                with FileLock(_lock_file_of(staging), timeout=0):
                    remove_path(staging)
                _lock_file_of(staging).unlink(missing_ok=True)


@contextmanager
def locked_staging_path(target: Path) -> Iterator[Path]:
    """Yield a staging path that other writers of `target` leave alone, and remove whatever is there at the end."""
    _remove_abandoned(target.absolute())
    staging = staging_path(target)
    lock = FileLock(_lock_file_of(staging), timeout=10, thread_local=False)
    with suppress(OSError, NotImplementedError):  # a file system that has no locks can still be written to
        lock.acquire()
    try:
        yield staging
    finally:
        with suppress(OSError):
            remove_path(staging)
        lock.release()
        with suppress(OSError):
            _lock_file_of(staging).unlink()


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `target` when the block ends, and vanishes if it fails."""
    with as_sprout_error(f"cannot write {target}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked_staging_path(target) as staging:
            yield staging
            flush_to_disk([staging])
            staging.replace(target)


def write_text(target: Path, text: str) -> None:
    with staged_file(target) as staging:
        staging.write_text(text, encoding="utf-8", newline="\n")  # on Windows, CRLF would change a template


def write_json(target: Path, content: Json) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False, default=str)
    write_text(target, text + "\n")


def json_line(row: Json | list[Json], ensure_ascii: bool = True) -> str:
    return json.dumps(row, ensure_ascii=ensure_ascii, default=str) + "\n"


def write_jsonl(target: Path, rows: Iterable[Json]) -> None:
    write_text(target, "".join(map(json_line, rows)))


def append_jsonl(target: Path, row: Json | list[Json], ensure_ascii: bool = True, sync: bool = False) -> None:
    """Add a line to a log. This is not all or nothing, so a kill may cut the last line short.

    With `sync`, return only once the line is on the disk.
    """
    with as_sprout_error(f"cannot write {target}"), target.open("a", encoding="utf-8", newline="\n") as file:
        file.write(json_line(row, ensure_ascii))
        if sync:
            file.flush()
            os.fsync(file.fileno())


def read_json(path: Path) -> Json:
    """Read what `write_json` wrote. An earlier format is upgraded, and a later one refused."""
    with as_sprout_error(f"cannot read {path}"):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict):
            raise SproutError(f"{path} was not written by sprout-hf")
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise SproutError(f"{path} has format version {content['format_version']}; upgrade sprout-hf to read it")
        return upgrade(path, content)


def sha256_of(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def public_name(name: str | Path) -> str:
    """Return a name that is safe to publish: a Hub id as it is, and a local path without the folders above it."""
    return Path(name).resolve().name if Path(name).exists() or Path(name).is_absolute() else str(name)


def files_in(folder: Path) -> list[str]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in paths if path.name not in _LITTER]


def hashes_of(folder: Path) -> dict[str, str]:
    return {name: sha256_of(folder / name) for name in files_in(folder)}
