"""`run.json`: what a run was made from, so that a resume can be checked and the result traced."""

import hashlib
import json
import platform
import subprocess
import uuid
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peft import PeftModel

import sprout_hf
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import weights_hash
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.machine import describe_device
from sprout_hf.runs.reporting import summarise

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")


def describe_run(trainer: Any, base: str | None, model_args: Any, examples: Examples) -> dict[str, Any]:
    args, model, tokenizer = trainer.args, trainer.model, trainer.processing_class
    model_settings = asdict(model_args)
    for path in ("model_name_or_path", "tokenizer_name"):  # their content is compared, not where they lie
        model_settings.pop(path, None)
    if not model_settings.get("use_peft", True):
        model_settings = {"use_peft": False, "dtype": model_settings["dtype"]}
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
    record = {
        "method": args.method,
        "id": uuid.uuid4().hex[:12],
        "base_model": base,
        "adapter": isinstance(model, PeftModel),
        "model_type": model.config.model_type,
        "parameters": model.num_parameters(),
        "trainable_parameters": model.num_parameters(only_trainable=True),
        "license": args.license,
        "data": {"name": examples.name, **{split: t.stats() for split, t in examples.corpus.tallies.items()}},
        "settings": args.result_settings() | model_settings,
        "hashes": {
            **{f"{split} data": digest for split, digest in examples.hashes.items()},
            "tokenizer": hashlib.sha256(f"{rules}{tokenizer.chat_template}".encode()).hexdigest(),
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


def require_same_run(saved: dict[str, Any], current: dict[str, Any], folder: Path) -> None:
    differences = [f"the method was {saved['method']}"] if saved["method"] != current["method"] else []
    hashes = sorted(saved["hashes"].keys() | current["hashes"].keys())
    differences += [
        f"the {name} changed" for name in hashes if saved["hashes"].get(name) != current["hashes"].get(name)
    ]
    # Only the saved keys, so that a setting from a later release does not lock out an earlier run.
    differences += [
        f"{name} was {value} and is now {current['settings'].get(name)}"
        for name, value in saved["settings"].items()
        if value != current["settings"].get(name)
    ]
    if differences:
        raise SproutError(f"cannot resume {folder}: {'; '.join(differences[:5])}")


def final_results(history: list[dict[str, float]], steps_per_epoch: int) -> dict[str, Any]:
    validations = [line for line in history if "eval_loss" in line]
    steps, whole = history[-1]["step"], summarise(history)
    last_epoch = summarise([line for line in history if line["step"] > steps - steps_per_epoch])
    results: dict[str, Any] = {"steps": steps, **whole, "loss": last_epoch["loss"]}
    if validations:
        best = min(validations, key=lambda line: line["eval_loss"])
        results |= {"first_validation": validations[0], "last_validation": validations[-1], "best_step": best["step"]}
    return results


def _git_commit() -> str | None:
    """The commit of the checkout in which the run was started, if there is one."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
