"""Write a run's record, `run.json`, and check a resumed run against it.

The record holds the run's settings, and hashes of its data, tokenizer and base weights.
"""

import hashlib
import json
import logging
import platform
import subprocess
import uuid
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pyarrow.compute as pc
from datasets import Dataset
from peft import PeftModel

import sprout_hf
from sprout_hf.data.chat import ChatFormat
from sprout_hf.data.records import SOURCE_COLUMN, UnusableRecord
from sprout_hf.data.settings import RECORDED_OPTIONS
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.task import Task, learn_task
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.adapters import base_stop_tokens
from sprout_hf.loading.models import stop_tokens, weights_hash, without_peft
from sprout_hf.loading.tasks import RUN_FILE, load_task
from sprout_hf.migration import hash_of_counts
from sprout_hf.runs import checkpoints
from sprout_hf.runs.callbacks import describe_device, summarise_steps
from sprout_hf.runs.checkpoints import CONFIG_FILES, checkpoint_rank, set_aside
from sprout_hf.runs.data import Examples
from sprout_hf.runs.held_out import chat_rows
from sprout_hf.runs.models import ModelSettings
from sprout_hf.storage import Json, public_name, read_json, write_json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.tokens import vocabulary_of

logger = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"

_PREVIOUS_READER = 2  # its rules, unlike those of the first, are not kept
_TOKEN_COLUMNS = ("_ids", "labels", "_weights")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")


def describe_task(trainer: SproutTrainer, examples: Examples, base: str | None) -> Json | None:
    """Return the task that the run trains, or None if its rows are not conversations."""
    rows, trains_on_answers = partial(chat_rows, examples.train), trainer.args.method in ("sft", "orpo")
    task = learn_task(rows, examples.given_task, load_task(base) if base else Task(), trains_on_answers, examples.notes)
    if task is None:
        return None
    if task.kind == "tool_calls" and task.constrained and not ChatFormat(trainer.processing_class).call_format({}):
        examples.notes.append("calls are not held to a grammar, since this chat template does not write them as JSON")
    if task.kind != "text" and not task.has_preamble and "enable_thinking" not in task.chat_template_kwargs:
        # Qwen3's template trains an empty <think> block before each answer, and can write it into the prompt instead.
        quiet = {"enable_thinking": False}
        with suppress(UnusableRecord):
            if ChatFormat(trainer.processing_class).prefills_answer_prefix(quiet):
                task = replace(task, chat_template_kwargs=task.chat_template_kwargs | quiet)
    return asdict(task)


def describe_run(trainer: SproutTrainer, base: str | None, model_args: ModelSettings, examples: Examples) -> Json:
    """Return the record of a run that is about to start from the model `base`."""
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
    data_settings = {name: getattr(examples.options, name) for name in RECORDED_OPTIONS}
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
        "task": describe_task(trainer, examples, base),
        "settings": args.result_settings() | model_settings | data_settings,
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


def require_same_run(saved: Json, current: Json, args: RecipeConfig, folder: Path) -> None:
    """Refuse to resume if the method, a hash or a setting differs from the saved record."""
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
        raise SproutError(
            f"cannot resume {folder}: {'; '.join(differences[:5])}. Undo that, or train in a new --output_dir"
        )


def _with_todays_rows(saved: Json, current: Json) -> Json:
    """Return the saved record with today's hashes of the rows, if an earlier reader made others of as many records."""
    names = [name for name in saved["hashes"] if name not in ("tokenizer", "base weights")]
    hashes = {name: current["hashes"].get(name) for name in names}
    records = [sum(own["data"].get(split, {}).get("source", 0) for split in SPLITS) for own in (saved, current)]
    has_earlier_rows = saved["settings"]["reader_version"] == _PREVIOUS_READER and not saved.get("rows_changed")
    if not has_earlier_rows or records[0] != records[1] or hashes.items() <= saved["hashes"].items():
        return saved
    notice = (
        "This run began under an earlier release, and its data now gives other rows. "
        "It goes on from its weights, optimizer and step."
    )
    return saved | {"hashes": saved["hashes"] | hashes, "notice": notice, "rows_changed": True}


def _hash_tokens(dataset: object) -> str | None:
    """Hash the token columns of a dataset. Return None if it is streamed or absent."""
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
    """Hash the columns that hold no tokens, such as KTO's labels, or GRPO's prompts and its rewards' inputs."""
    if not isinstance(dataset, Dataset):
        return None
    digest = hashlib.sha256()
    columns = [
        name for name in dataset.column_names if not name.endswith((*_TOKEN_COLUMNS, "_mask", "_logps", SOURCE_COLUMN))
    ]
    for table in dataset.select_columns(sorted(columns)).with_format("arrow").iter(1000) if columns else ():
        digest.update(ascii(table.to_pylist()).encode())
    return digest.hexdigest()


def final_results(history: list[dict[str, float]], steps_per_epoch: int) -> Json:
    """Return the record's `results`: the whole run's metrics, but the loss and reward of its last epoch."""
    validations = [line for line in history if "eval_loss" in line]
    steps, whole = history[-1]["step"], summarise_steps(history)
    last_epoch = summarise_steps([line for line in history if line["step"] > steps - steps_per_epoch])
    results: Json = {"steps": steps, **whole, **{k: last_epoch[k] for k in ("loss", "reward") if k in last_epoch}}
    if validations:
        best = min(validations, key=checkpoint_rank)
        results |= {"first_validation": validations[0], "last_validation": validations[-1], "best_step": best["step"]}
    return results


def _git_commit() -> str | None:
    """Return the commit of the checkout in which the run was started, if there is one."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


class Start:
    """Decides where a run starts: afresh, from a checkpoint in its folder, or from one elsewhere."""

    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.folder = args, args.folder
        asked = str(args.resume_from_checkpoint or "")
        self._requested = None if asked.lower() in ("", "true", "false") else Path(asked).expanduser()
        self._is_in_folder = self._requested is not None and self._requested.resolve().parent == self.folder.resolve()
        self.resumes = args.resume or asked.lower() == "true" or self._is_in_folder

    def saved_record(self) -> tuple[Json, Path] | None:
        """Return the folder's record and its path. If `run.json` is lost, use the copy in the newest checkpoint."""
        if (path := self.folder / RUN_FILE).exists():
            return read_json(path), path
        for checkpoint in reversed(checkpoints.list_checkpoints(self.folder)):
            if record := checkpoints.record_in(checkpoint):
                return record, checkpoint / checkpoints.MANIFEST
        return None

    def continued_record(self) -> Json | None:
        """Return the record of the run that this one continues, from its folder or from a checkpoint elsewhere."""
        if saved := self.saved_record():
            return saved[0]
        return checkpoints.record_in(self._requested) if self._requested else None

    def check(self, record: Json) -> tuple[Json, Path | None]:
        """Check that the run can start, and return the record and checkpoint to continue with. Write nothing."""
        if (existing := self.saved_record()) is None:
            return record, self._checkpoint_elsewhere(record)
        saved, path = existing
        with as_sprout_error(f"{path} is not a run's record"):
            saved = _with_todays_rows(saved, record)
            require_same_run(saved, record, self.args, self.folder)
        for candidate in checkpoints.list_checkpoints(self.folder):
            if (checkpoints.record_in(candidate) or saved)["id"] != saved["id"]:
                raise SproutError(f"cannot resume {self.folder}: {candidate.name} belongs to another run; move it away")
        finished = saved["results"] and _has_model(self.folder)
        checkpoint = None if finished else checkpoints.newest_complete(self.folder)
        if self._is_in_folder and self._requested and self._requested.name != (checkpoint and checkpoint.name):
            raise SproutError(
                f"{self._requested} is not where this run stands; to go on from it, choose a new --output_dir"
            )
        if finished:
            return saved, None
        if saved["results"] and not checkpoint:
            raise SproutError(
                f"{self.folder} finished, but its weights and checkpoints are gone; train in a new folder"
            )
        if checkpoint and (getattr(self.args, "sync_ref_model", False) or not _has_optimizer(checkpoint)):
            raise SproutError(
                f"cannot resume {self.folder}: its checkpoints lack the optimizer or the synced reference; "
                "start again in a new --output_dir"
            )
        if notice := saved.pop("notice", None):
            logger.warning("Note: %s", notice)
        # Add the hashes and settings that an earlier release did not record.
        saved |= {key: record[key] for key in ("hashes", "settings", "data", "task")}
        return saved | {"results": None}, checkpoint or self._checkpoint_elsewhere(record)

    def prepare(self, record: Json, checkpoint: Path | None) -> None:
        """Write the record, and set aside any checkpoints that are newer than the one to resume from."""
        if self.saved_record():
            step = checkpoints.step_of(checkpoint) if checkpoint and checkpoint.parent == self.folder else 0
            for damaged in checkpoints.list_checkpoints(self.folder):
                if checkpoints.step_of(damaged) > step:
                    set_aside(damaged)
            logger.info("Resuming from %s.", checkpoint or "the start, since there is no complete checkpoint")
        write_json(self.folder / RUN_FILE, record)

    def _checkpoint_elsewhere(self, record: Json) -> Path | None:
        """Check and return `resume_from_checkpoint`. It may be in another folder, or TRL's, without a manifest."""
        if (checkpoint := self._requested) is None:
            return None
        if not (checkpoint / STATE_FILE).is_file():
            raise SproutError(f"{checkpoint} is no checkpoint; give a folder named checkpoint-N")
        if (checkpoint / checkpoints.MANIFEST).exists():
            if damage := checkpoints.find_damage(checkpoint):
                raise SproutError(f"{checkpoint} is damaged: {damage}; give an earlier checkpoint")
            saved = _with_todays_rows(read_json(checkpoint / checkpoints.MANIFEST)["run"], record)
            require_same_run(saved, record, self.args, checkpoint)
        return checkpoint


def _has_model(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) and any((folder / name).exists() for name in CONFIG_FILES)


def _has_optimizer(checkpoint: Path) -> bool:
    # DeepSpeed keeps the optimizer's state in a folder named `global_step*`.
    return any(path.name.startswith(("optimizer", "global_step")) for path in checkpoint.iterdir())
