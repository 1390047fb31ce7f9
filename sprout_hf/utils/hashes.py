"""Files of 64-bit hashes, by which a prompt is recognised without its text being kept."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from sprout_hf.errors import as_sprout_error
from sprout_hf.storage import staged_file


def load_hashes(path: Path) -> frozenset[int]:
    with as_sprout_error(f"cannot read {path}"):
        return frozenset(np.load(path).tolist() if path.is_file() else ())


def save_hashes(path: Path, hashes: Collection[int]) -> None:
    if hashes:
        with staged_file(path) as staging, staging.open("wb") as file:
            np.save(file, np.array(sorted(hashes), np.uint64))
