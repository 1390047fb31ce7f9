"""Upgrade the records of format 1 as they are read. No other module knows that there was such a format.

Two releases wrote it: the first (commit 38053ad), and the second (commit e07377f), which added fields.
"""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any

from sprout_hf.assets import NANO

Json = dict[str, Any]  # an object of a file that the package writes

FORMAT_VERSION = 2

# What both releases did without recording it.
_DATA_SETTINGS = {"keep_duplicates": False, "split_by": "row", "reader_version": 1, "base_eos_token_id": None}
_ROUNDS_SETTINGS = {"reader_version": 1, "reward_funcs": None, "reward_weights": None, "columns": None, "guide": False}
_SAMPLING_SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 1.0, "max_new_tokens": None}
_ROWS_READ_FOR_THE_TASK = 2000
_TEMPLATE_TOKENS = 8  # the most that a chat template adds to an answer


def upgrade(path: Path, content: Json) -> Json:
    """Return the `content` of the file `path` in today's format. The file itself is left as it is."""
    if content.get("format_version") != 1:
        return content
    if path.name == "run.json":
        content = _upgrade_run(content, path)
    elif path.name == "checkpoint.json":
        content["run"] = _upgrade_run(content["run"], path)
    elif path.name == "rounds.json":
        content["settings"] = _ROUNDS_SETTINGS | _SAMPLING_SETTINGS | content["settings"]
    elif path.name == "adapter_base.json" and content["sha256"] == hashlib.sha256().hexdigest():
        content["sha256"] = None  # the first release hashed no file of a base in PyTorch's own format
    return content | {"format_version": FORMAT_VERSION}


def _upgrade_run(record: Json, path: Path) -> Json:
    settings = record["settings"]
    if "train_sampling_strategy" not in settings and record["method"] != "grpo":
        record["began"] = datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")
        record["notice"] = (
            "This run began under the first release. It goes on from its weights, optimizer and step, "
            "but may read its data by today's rules and in another order."
        )
        settings |= {"train_sampling_strategy": "random", "master_weights": False}
    else:
        record["hashes"]["numbers of rows"] = hash_of_counts(record["data"])
        if record["hashes"].get("replay data"):  # nothing in the record can show whether its rows are still the same
            record["notice"] = (
                "This run began under an earlier release. It goes on from its weights, optimizer and step, "
                "but its replay data may now give other rows."
            )
    if record["base_model"] == NANO:
        record["base_model"] = f"{NANO}-v1"
    task = record.get("task")
    if task:
        task |= _upgrade_answers(task.pop("answers"), record)
    # These hashed tokens where today's hash rows. The hash of the trained rows and the counts stand in for them.
    record["hashes"] = {name: digest for name, digest in record["hashes"].items() if not name.endswith(" data")}
    record["settings"] = _DATA_SETTINGS | {"drop_long_rows": "truncation_mode" not in settings} | settings
    return record | {"format_version": FORMAT_VERSION}


def _upgrade_answers(answers: Json, record: Json) -> Json:
    """The record has labels or keys from the first rows only, and nothing on spacing, types or reasoning."""
    labels, counts = answers["labels"], record["data"].get("train", {})
    task = {"kind": answers["name"], "labels": labels, "one_turn": answers["name"] != "text", "spacing": "free"}
    if answers["keys"]:
        task["schema"] = {"type": "object", "properties": {key: {} for key in answers["keys"]}}
    if labels and record["method"] == "sft" and counts.get("assistant_tokens"):
        no_reasoning = counts["assistant_tokens"] / counts["kept"] <= max(map(len, labels)) + _TEMPLATE_TOKENS
        task["constrained"] = no_reasoning and counts["kept"] <= _ROWS_READ_FOR_THE_TASK
    return task


def hash_of_counts(data: Json) -> str:
    """Hash how many records and rows each split of a record's `data` has."""
    counts = [(data[split]["source"], data[split]["kept"]) for split in ("train", "validation") if split in data]
    return hashlib.sha256(repr(counts).encode()).hexdigest()
