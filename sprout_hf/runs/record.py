"""`run.json`: what a run was made from, so that a resume can be checked and the result traced."""

import hashlib
import json
import platform
import subprocess
import uuid
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path

import pyarrow.compute as pc
from datasets import Dataset
from peft import PeftModel

import sprout_hf
from sprout_hf.data.cases import SOURCE
from sprout_hf.data.settings import RECORDED_OPTIONS
from sprout_hf.errors import SproutError
from sprout_hf.loading.adapters import base_stop_tokens
from sprout_hf.loading.models import stop_tokens, weights_hash
from sprout_hf.migration import hash_of_counts
from sprout_hf.runs.aftermath import describe_task
from sprout_hf.runs.checkpoints import badness
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.machine import describe_device
from sprout_hf.runs.reporting import summarise
from sprout_hf.runs.settings import ModelSettings
from sprout_hf.storage import Json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.tokens import vocabulary_of

_TOKEN_COLUMNS = ("_ids", "labels", "_weights")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")


def describe_run(trainer: SproutTrainer, base: str | None, model_args: ModelSettings, examples: Examples) -> Json:
    args, model, tokenizer = trainer.args, trainer.model, trainer.processing_class
    model_settings = asdict(model_args)
    for path in ("model_name_or_path", "tokenizer_name"):  # their content is compared, not where they lie
        model_settings.pop(path, None)
    model_settings.pop("resize_token_embeddings", None)  # it shows in the weights' hash
    if not model_settings.get("use_peft", True):
        model_settings = {"use_peft": False, "dtype": model_settings["dtype"]}
    data = {"name": examples.name, **{split: tally.stats() for split, tally in examples.tallies.items()}}
    own_stops = isinstance(model, PeftModel) and not set(stop_tokens(model, tokenizer)) <= set(base_stop_tokens(model))
    reading = {name: getattr(examples.options, name) for name in RECORDED_OPTIONS}
    record = {
        "method": args.method,
        "id": uuid.uuid4().hex[:12],
        "began": args.began,
        "base_model": base,
        "adapter": isinstance(model, PeftModel),
        # For an adapter whose base would not stop at them all.
        "stop_tokens": model.generation_config.eos_token_id if own_stops else None,
        "model_type": model.config.model_type,
        "parameters": model.num_parameters(),
        "trainable_parameters": model.num_parameters(only_trainable=True),
        "license": args.license,
        "data": data,
        "task": describe_task(examples),
        "settings": args.result_settings() | model_settings | reading,
        "hashes": {
            **{f"{split} data": examples.hashes.get(split) for split in ("train", "validation", "replay")},
            "numbers of rows": hash_of_counts(data),
            # As the trainer has them, after any edits.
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


def require_same_run(saved: Json, current: Json, args: RecipeConfig, folder: Path) -> None:
    differences = [f"the method was {saved['method']}"] if saved["method"] != current["method"] else []
    differences += [
        f"the {name} changed" for name, digest in saved["hashes"].items() if digest != current["hashes"].get(name)
    ]
    # A setting that the record lacks came with a later release, or did not apply. It was at its default.
    given = {name for name in current["settings"] if not args.is_unset(name)} - {"per_device_train_batch_size"}
    defaults = {field.name: field.default for field in fields(args) if field.name in given}
    for name, value in (defaults | saved["settings"]).items():
        if value != (now := current["settings"].get(name, value)):
            differences.append(f"{name} was {'not set' if value is None else value} and is now {now}")
    if differences:
        raise SproutError(f"cannot resume {folder}: {'; '.join(differences[:5])}")


def _hash_tokens(dataset: object) -> str | None:
    """None for a stream."""
    if not isinstance(dataset, Dataset):
        return None
    digest = hashlib.sha256()
    columns = sorted(name for name in dataset.column_names if name.endswith(_TOKEN_COLUMNS))
    for table in dataset.select_columns(columns).with_format("arrow").iter(1000) if columns else ():
        for column in table.columns:
            digest.update(
                pc.list_value_length(column).to_numpy().tobytes() + pc.list_flatten(column).to_numpy().tobytes()
            )
    return digest.hexdigest()


def _hash_other_columns(dataset: object) -> str | None:
    """KTO's labels are among them, and GRPO's prompts with all that its rewards read."""
    if not isinstance(dataset, Dataset):
        return None
    digest = hashlib.sha256()
    columns = [name for name in dataset.column_names if not name.endswith((*_TOKEN_COLUMNS, "_mask", "_logps", SOURCE))]
    for table in dataset.select_columns(sorted(columns)).with_format("arrow").iter(1000) if columns else ():
        digest.update(ascii(table.to_pylist()).encode())
    return digest.hexdigest()


def final_results(history: list[dict[str, float]], steps_per_epoch: int) -> Json:
    validations = [line for line in history if "eval_loss" in line]
    steps, whole = history[-1]["step"], summarise(history)
    last_epoch = summarise([line for line in history if line["step"] > steps - steps_per_epoch])
    results: Json = {"steps": steps, **whole, **{k: last_epoch[k] for k in ("loss", "reward") if k in last_epoch}}
    if validations:
        best = min(validations, key=badness)
        results |= {"first_validation": validations[0], "last_validation": validations[-1], "best_step": best["step"]}
    return results


def _git_commit() -> str | None:
    """The commit of the checkout in which the run was started, if there is one."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
