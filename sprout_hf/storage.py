"""Files that the package writes: all or nothing, with a format version, and never over what is the user's."""

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.migration import FORMAT_VERSION, Json, upgrade

STAGING_PREFIX = ".tmp-"
_STAGING_LOCK = ".sprout-lock"  # ends the name of the lock that a writer holds beside its staging path
_DAY = 24 * 60 * 60

WRITTEN_FILE = ".sprout-files.json"  # the hash of each file that the package wrote beside it
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # left by merely looking at a folder

Inputs = Iterable[str | Path | None]  # a name that is no path, such as a Hub id, does no harm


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


def _remove(path: Path) -> None:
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
                    _remove(staging)
                _lock_file_of(staging).unlink(missing_ok=True)


@contextmanager
def _locked_staging_path(target: Path) -> Iterator[Path]:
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
            _remove(staging)
        lock.release()
        with suppress(OSError):
            _lock_file_of(staging).unlink()


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `target` when the block ends, and vanishes if it fails."""
    with as_sprout_error(f"cannot write {target}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked_staging_path(target) as staging:
            yield staging
            flush_to_disk([staging])
            staging.replace(target)


def write_text(target: Path, text: str) -> None:
    with staged_file(target) as staging:
        staging.write_text(text, encoding="utf-8", newline="\n")  # on Windows, CRLF would change a template


def write_json(target: Path, content: Json) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False, default=str)
    write_text(target, text + "\n")


def write_jsonl(target: Path, rows: Iterable[Json]) -> None:
    write_text(target, "".join(f"{json.dumps(row)}\n" for row in rows))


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


def require_no_input(target: Path, inputs: Inputs) -> None:
    """Refuse a `target` that is or holds an input. Files are compared by identity, so no link or spelling hides one."""
    for given in (Path(name).expanduser() for name in inputs if name and target.exists()):
        linked = [path for path in given.rglob("*") if path.is_symlink()] if given.is_dir() else []
        for path in filter(Path.exists, (given, *linked)):
            if any(target.samefile(place) for place in (path, *path.resolve().parents, *path.absolute().parents)):
                raise SproutError(f"{target} {'holds' if target.is_dir() else 'is'} the input {given}; write elsewhere")


def require_writable(target: Path) -> None:
    parent = next(path for path in target.absolute().parents if path.exists())
    with as_sprout_error(f"cannot write to {target}"):
        (probe := staging_path(parent / "probe")).mkdir()
        probe.rmdir()


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SproutError(f"{folder} already exists and is not empty; choose another output folder")


def require_replaceable_file(file: Path, is_ours: Callable[[Path], bool], inputs: Inputs) -> None:
    require_no_input(file, inputs)
    require_writable(file)
    if file.exists():
        with suppress(SproutError, OSError):
            if is_ours(file):
                return
        raise SproutError(f"{file} already exists, and is nothing that sprout-hf may replace; choose another name")


@contextmanager
def one_writer(lock_file: Path, target: Path) -> Iterator[None]:
    """Hold the lock on `target`, or fail at once if another process has it."""
    lock = FileLock(lock_file, timeout=0, thread_local=False)
    with as_sprout_error(f"cannot write to {target}"):
        try:
            lock.acquire()
        except Timeout as error:
            raise SproutError(f"another run is writing to {target}; wait for it, or choose another place") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            lock_file.unlink()
        lock.release()


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target`, which must be free, when the block ends, and vanishes if it fails."""
    with _staged(target, lambda: require_free(target)) as staging:
        yield staging


@contextmanager
def replaceable_folder(target: Path, overwrite: bool, inputs: Inputs) -> Iterator[Path]:
    """Like `staged_folder`, but with `overwrite` it may replace a folder that this function made."""

    def check() -> None:
        if target.is_dir() and any(target.iterdir()):
            if (foreign := _first_foreign(target)) is not None:
                raise SproutError(
                    f"{target} is not empty, and sprout-hf did not write {foreign} as it is; choose another folder"
                )
            if not overwrite:
                raise SproutError(f"{target} already exists; pass --overwrite to replace it")
        else:
            require_free(target)

    require_no_input(target, inputs)
    with _staged(target, check) as staging:
        yield staging
        write_json(staging / WRITTEN_FILE, {"files": hashes_of(staging)})


@contextmanager
def _staged(target: Path, check: Callable[[], None]) -> Iterator[Path]:
    check()
    place = target.resolve()
    created = [path for path in place.parents if not path.exists()]
    try:
        with as_sprout_error(f"cannot write to {target}"):
            place.parent.mkdir(parents=True, exist_ok=True)
        with _locked_staging_path(place) as staging:
            with as_sprout_error(f"cannot write to {target}"):
                staging.mkdir()
            yield staging
            flush_to_disk(staging.rglob("*"))
            check()  # again, since the work may have taken hours
            with _locked_staging_path(place) as old:
                if place.exists():
                    place.rename(old)
                try:
                    staging.rename(place)
                finally:
                    if old.exists() and not place.exists():  # the swap failed, so the old folder is the only one
                        old.rename(place)
    except Exception as error:
        if isinstance(error, SproutError) or not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        raise SproutError(f"cannot write {target}: {first_line(error)}") from error  # Rust code raises no OSError
    finally:
        with suppress(OSError):  # succeeds only on folders that stayed empty
            for path in created:
                path.rmdir()


def _first_foreign(folder: Path) -> str | None:
    """Return the name of a file that the package did not write, or that was changed since."""
    names = [name for name in files_in(folder) if name != WRITTEN_FILE]
    if links := [name for name in names if (folder / name).is_symlink()]:
        return links[0]
    written = read_json(folder / WRITTEN_FILE).get("files", {}) if (folder / WRITTEN_FILE).is_file() else {}
    return next((name for name in names if written.get(name) != sha256_of(folder / name)), None)
