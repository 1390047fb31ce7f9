"""Tell from their names which files, or which splits of a dataset, are for training and which for validation."""

import re
from collections.abc import Collection, Mapping

from sprout_hf.errors import SproutError

TRL_SPLIT_NAMES = {"train": "train", "validation": "test"}
_SPLIT_WORDS = {"train": "train(?:ing)?", "validation": "val|valid|validation|dev|eval", "test": "test"}
_SPLIT_PATTERNS = {use: re.compile(rf"(?<![a-z])(?:{words})(?![a-z])", re.I) for use, words in _SPLIT_WORDS.items()}


def _split_named_in(name: str) -> str | None:
    """Return `train`, `validation` or `test` if the name contains a word for that split."""
    return next((use for use, pattern in _SPLIT_PATTERNS.items() if pattern.search(name)), None)


def _variant(name: str) -> str:
    """Return the words after the split, such as `sft` for `data/train_sft-00000`. Shards share a variant."""
    last = name.rpartition("/")[2]
    match = next(filter(None, (pattern.match(last) for pattern in _SPLIT_PATTERNS.values())), None)
    words = re.findall(r"[^\W\d_]+", last[match.end() :].lower()) if match else []
    return "_".join(word for word in words if word not in ("part", "shard", "chunk", "of"))


def choose_splits(
    data: str, available: Collection[str], named: Mapping[str, str], others_train: bool
) -> dict[str, list[str]]:
    """Return the `available` names that make up each split.

    `named` holds the user's choices, which may join names with `+`, as in `datasets`. With `others_train`, a name that
    mentions no split is training data.
    """
    chosen = {}
    for split, given in named.items():
        matches = {part: [name for name in available if part in (name, *name.split("/"))] for part in given.split("+")}
        if all(matches.values()):
            chosen[split] = list(dict.fromkeys(name for names in matches.values() for name in names))
        elif given != TRL_SPLIT_NAMES[split]:  # many configs spell out TRL's defaults, so those may be absent
            missing = next(part for part, names in matches.items() if not names)
            only = f", only: {', '.join(available)}" if available else ""
            raise SproutError(f"{data} has no split {missing!r}{only}")

    free = [name for name in available if not any(name in names for names in chosen.values())]
    default = "train" if others_train else None
    uses = {use: [name for name in free if (_split_named_in(name) or default) == use] for use in _SPLIT_WORDS}
    for split, names in (("train", uses["train"]), ("validation", uses["validation"] or uses["test"])):
        if split in chosen:
            continue
        if split == "validation":  # `test_sft` goes with `train_sft`
            names = [name for name in names if _variant(name) in map(_variant, chosen["train"])] or names
        if len(set(map(_variant, names))) > 1:
            raise SproutError(
                f"{data} has several such splits ({', '.join(names)}); "
                f"choose with --dataset_{TRL_SPLIT_NAMES[split]}_split NAME, or join them with NAME+NAME"
            )
        chosen[split] = names
    return chosen
