"""Describe a run for its record, `run.json`.

The record holds the run's settings, and hashes of its data, tokenizer and base weights.
"""

import hashlib
import json
import platform
import subprocess
import uuid
from dataclasses import asdict
from importlib.metadata import version

import pyarrow.compute as pc
from datasets import Dataset
from peft import PeftModel

import sprout_hf
from sprout_hf.loading.adapters import base_stop_tokens
from sprout_hf.loading.inspection import stop_tokens, without_peft
from sprout_hf.loading.models import weights_hash
from sprout_hf.migration import hash_of_counts
from sprout_hf.runs.callback import RunContext
from sprout_hf.runs.console import describe_device
from sprout_hf.runs.models import ModelSettings
from sprout_hf.storage import Json, public_name
from sprout_hf.tokenization.rows import SOURCE_COLUMN
from sprout_hf.trainers.tokens import vocabulary_of

_TOKEN_COLUMNS = ("_ids", "labels", "_weights")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")


def describe_run(run: RunContext, model_args: ModelSettings, entries: Json) -> Json:
    """Return the record of a run that is about to start, with the `entries` that its callbacks add."""
    trainer, examples, base = run.trainer, run.examples, run.base
    args, model, tokenizer = trainer.args, trainer.model, trainer.processing_class
    model_settings = asdict(model_args)
    for path in ("model_name_or_path", "tokenizer_name"):  # a resume compares their content, not their path
        model_settings.pop(path, None)
    model_settings.pop("resize_token_embeddings", None)  # it shows in the weights' hash
    if not model_settings.get("use_peft", True):
        model_settings = {"use_peft": False, "dtype": model_settings["dtype"]}
    data = {"name": examples.name, **{split: counts.stats() for split, counts in examples.counts.items()}}
    stops = set(stop_tokens(model, tokenizer))
    new_stops = isinstance(model, PeftModel) and not stops <= set(base_stop_tokens(without_peft(model)))
    record = {
        "method": args.method,
        "id": uuid.uuid4().hex[:12],
        "began": args.began,
        "base_model": base and public_name(base),
        "adapter": isinstance(model, PeftModel),
        # These are recorded only for an adapter with stop tokens that its base model lacks.
        "stop_tokens": model.generation_config.eos_token_id if new_stops else None,
        "base_has_repetition_penalty": (model.generation_config.repetition_penalty or 1) != 1,
        "model_type": model.config.model_type,
        "parameters": model.num_parameters(),
        "trainable_parameters": model.num_parameters(only_trainable=True),
        "license": args.license,
        "data": data,
        **entries,
        "settings": args.result_settings() | model_settings | examples.settings,
        "hashes": {
            **{f"{split} data": examples.hashes.get(split) for split in ("train", "validation", "replay")},
            "numbers of rows": hash_of_counts(data),
            # These hash the trainer's datasets, and so include any edits to `examples`.
            "trained rows": _hash_tokens(trainer.train_dataset),
            "trained prompts or labels": _hash_other_columns(trainer.train_dataset),
            "replayed rows": _hash_tokens(trainer.replay_dataset),
            "tokenizer": hashlib.sha256(f"{vocabulary_of(tokenizer)}{tokenizer.chat_template}".encode()).hexdigest(),
            "base weights": weights_hash(model) if base else None,
        },
        "device": describe_device(args),
        "versions": {
            "python": platform.python_version(),
            "sprout-hf": sprout_hf.__version__,
            **{name: version(name) for name in _LIBRARIES},
        },
        "git_commit": _git_commit(),
        "results": None,
    }
    return json.loads(json.dumps(record))  # as it will be read back


def _hash_tokens(dataset: object) -> str | None:
    """Hash the token columns of a dataset. Return None if it is streamed or absent."""
    if not isinstance(dataset, Dataset):
        return None
    digest = hashlib.sha256()
    columns = sorted(name for name in dataset.column_names if name.endswith(_TOKEN_COLUMNS))
    if columns:
        for table in dataset.select_columns(columns).with_format("arrow").iter(1000):
            for column in table.columns:
                digest.update(pc.list_value_length(column).to_numpy().tobytes())
                digest.update(pc.list_flatten(column).to_numpy().tobytes())
    return digest.hexdigest()


def _hash_other_columns(dataset: object) -> str | None:
    """Hash the columns that hold no tokens, such as KTO's labels, or GRPO's prompts and its rewards' inputs."""
    if not isinstance(dataset, Dataset):
        return None
    digest = hashlib.sha256()
    columns = [
        name for name in dataset.column_names if not name.endswith((*_TOKEN_COLUMNS, "_mask", "_logps", SOURCE_COLUMN))
    ]
    if columns:
        for table in dataset.select_columns(sorted(columns)).with_format("arrow").iter(1000):
            digest.update(ascii(table.to_pylist()).encode())
    return digest.hexdigest()


def _git_commit() -> str | None:
    """Return the commit of the checkout in which the run was started, if there is one."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
