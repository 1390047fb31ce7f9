"""Which of a dataset's splits, or a folder's files, are for training and which for validation."""

import re
from collections.abc import Collection, Mapping

from sprout_hf.errors import SproutError

_TRLS_NAMES = {"train": "train", "validation": "test"}
_WORDS = {"train": "train(?:ing)?", "validation": "val|valid|validation|dev|eval", "test": "test"}
_PATTERNS = {use: re.compile(rf"(?<![a-z])(?:{words})(?![a-z])", re.I) for use, words in _WORDS.items()}


def use_of(name: str) -> str | None:
    """`train`, `validation` or `test`, if the name says so."""
    return next((use for use, pattern in _PATTERNS.items() if pattern.search(name)), None)


def _variant(name: str) -> str:
    """`sft` for `data/train_sft-00000`. Parts that differ only in their numbers have the same one."""
    last = name.rpartition("/")[2]
    found = next(filter(None, (pattern.match(last) for pattern in _PATTERNS.values())), None)
    words = re.findall(r"[^\W\d_]+", last[found.end() :].lower()) if found else []
    return "_".join(word for word in words if word not in ("part", "shard", "chunk", "of"))


def choose_splits(
    data: str, found: Collection[str], named: Mapping[str, str], others_train: bool
) -> dict[str, list[str]]:
    """The names in `found` for each split. The user's `named` may join several with `+`, as in `datasets`."""
    chosen = {}
    for split, given in named.items():
        parts = {name: [own for own in found if name in (own, *own.split("/"))] for name in given.split("+")}
        if all(parts.values()):
            chosen[split] = list(dict.fromkeys(own for matches in parts.values() for own in matches))
        elif given != _TRLS_NAMES[split]:  # TRL's defaults stand in many configs, so those may be absent
            missing = next(name for name, matches in parts.items() if not matches)
            raise SproutError(f"{data} has no split {missing!r}" + (f", only: {', '.join(found)}" if found else ""))

    free = [name for name in found if not any(name in own for own in chosen.values())]
    uses = {use: [name for name in free if (use_of(name) or others_train * "train") == use] for use in _WORDS}
    for split, names in (("train", uses["train"]), ("validation", uses["validation"] or uses["test"])):
        if split in chosen:
            continue
        if split == "validation":  # `test_sft` goes with `train_sft`
            names = [name for name in names if _variant(name) in map(_variant, chosen["train"])] or names
        if len(set(map(_variant, names))) > 1:
            raise SproutError(
                f"{data} has several such splits ({', '.join(names)}); "
                f"choose with --dataset_{_TRLS_NAMES[split]}_split NAME, or join them with NAME+NAME"
            )
        chosen[split] = names
    return chosen


def are_defaults(named: Mapping[str, str]) -> bool:
    return all(name in (split, _TRLS_NAMES[split]) for split, name in named.items())
