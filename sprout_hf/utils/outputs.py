"""The rules on where a command may write: it never replaces an input, or a file that this package did not write."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.storage import (
    WRITTEN_FILE,
    files_in,
    flush_to_disk,
    hashes_of,
    locked_staging_path,
    read_json,
    sha256_of,
    staging_path,
    write_json,
)
from sprout_hf.utils.in_memory import InMemory, NameOrData

Inputs = Iterable[NameOrData | Path | None]  # a name that is no path, such as a Hub id, does no harm


def require_no_input(target: Path, inputs: Inputs) -> None:
    """Refuse a `target` that is or holds an input. Files are compared by identity, so no link or spelling hides one."""
    if not target.exists():
        return
    for given in (Path(name).expanduser() for name in inputs if name and not isinstance(name, InMemory)):
        linked = [path for path in given.rglob("*") if path.is_symlink()] if given.is_dir() else []
        for path in filter(Path.exists, (given, *linked)):
            if any(target.samefile(place) for place in (path, *path.resolve().parents, *path.absolute().parents)):
                raise SproutError(f"{target} {'holds' if target.is_dir() else 'is'} the input {given}; write elsewhere")


def require_writable(target: Path) -> None:
    parent = next(path for path in target.absolute().parents if path.exists())
    with as_sprout_error(f"cannot write to {target}"):
        probe = staging_path(parent / "probe")
        probe.mkdir()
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
            foreign = _first_foreign(target)
            if foreign is not None:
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
        with locked_staging_path(place) as staging:
            with as_sprout_error(f"cannot write to {target}"):
                staging.mkdir()
            yield staging
            flush_to_disk(staging.rglob("*"))
            check()  # again, since the work may have taken hours
            with locked_staging_path(place) as old:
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
    links = [name for name in names if (folder / name).is_symlink()]
    if links:
        return links[0]
    written = read_json(folder / WRITTEN_FILE).get("files", {}) if (folder / WRITTEN_FILE).is_file() else {}
    return next((name for name in names if written.get(name) != sha256_of(folder / name)), None)
