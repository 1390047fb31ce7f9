"""Writing that is all or nothing, hashes, and the version of the formats that the package writes."""

import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sprout_hf.errors import SproutError, blame
from sprout_hf.migration import FORMAT_VERSION, Json, upgrade

STAGING_PREFIX = ".tmp-"


def staging_path(target: Path) -> Path:
    """A hidden sibling of `target`: on the same file system, so that renaming it is atomic."""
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


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    staging = staging_path(target)
    try:
        with blame(f"cannot write {target}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield staging
            flush_to_disk([staging])
            staging.replace(target)
    finally:
        if staging.exists():
            staging.unlink()


def write_text(target: Path, text: str) -> None:
    with staged_file(target) as staging:
        staging.write_text(text, encoding="utf-8")


def write_json(target: Path, content: Json) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False, default=str)
    write_text(target, text + "\n")


def write_jsonl(target: Path, rows: Iterable[Json]) -> None:
    write_text(target, "".join(f"{json.dumps(row)}\n" for row in rows))


def read_json(path: Path) -> Json:
    """Read what `write_json` wrote. An earlier format is upgraded, and a later one refused."""
    with blame(f"cannot read {path}"):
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
    """A Hub id as it is, and a local path without the folders above it."""
    return Path(name).resolve().name if Path(name).exists() or Path(name).is_absolute() else str(name)
