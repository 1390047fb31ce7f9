"""`run.json`: what a run was made from, whether it can be resumed, and what it leaves for its evaluation."""

import hashlib
import json
import logging
import platform
import shlex
import subprocess
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from peft import PeftModel

import sprout_hf
from sprout_hf.assets import EXAMPLE_REQUEST
from sprout_hf.data.formats import TEMPLATE_COLUMNS
from sprout_hf.data.holdout import seeded_sample, text_hash
from sprout_hf.data.recognition import AnswerKind, answer_of
from sprout_hf.data.records import EXAMPLE, SOURCE, Example, Row
from sprout_hf.data.settings import RECORDED_OPTIONS
from sprout_hf.data.stories import asks_for_a_story
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.interop.cards import RUN_FILE
from sprout_hf.loading.adapters import base_stop_tokens
from sprout_hf.loading.models import load_tokenizer, stop_tokens, weights_hash
from sprout_hf.loading.names import locate
from sprout_hf.migration import hash_of_counts
from sprout_hf.runs import checkpoints
from sprout_hf.runs.callbacks import describe_device, summarise
from sprout_hf.runs.checkpoints import checkpoint_rank, set_aside
from sprout_hf.runs.data import Examples, ModelSettings
from sprout_hf.storage import Json, read_json, write_json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.grpo import GRPOArguments
from sprout_hf.trainers.tokens import vocabulary_of

logger = logging.getLogger(__name__)

VALIDATION_FILE = "validation.jsonl"
TRAINED_FILE = "trained-rows.npy"
_KEPT_ROWS = 2000
_TELLING_ANSWER = 200  # characters
_COLUMNS = ("prompt", "completion", "chosen", "rejected", *TEMPLATE_COLUMNS)

_TOKEN_COLUMNS = ("_ids", "labels", "_weights")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")

STATE_FILE = "trainer_state.json"
_CONFIGS = ("config.json", "adapter_config.json")


def describe_task(examples: Examples) -> Json | None:
    """None where the rows are no conversations."""
    asks_for_stories = Counter[bool]()

    def answers() -> Iterator[str]:
        seen = set()  # a row that repeats does not make its answer a label
        for row in _exchanges(examples.train):
            asks_for_stories[asks_for_a_story(row["prompt"][-1]["content"])] += 1
            if (answer := answer_of(row)) and (key := hash((str(row["prompt"]), answer))) not in seen:
                seen.add(key)
                yield answer

    kind = AnswerKind.of(answers())
    if not asks_for_stories:
        return None
    # Drills ask for something else, and may outnumber the stories that they come from.
    request = EXAMPLE_REQUEST if 20 * asks_for_stories[True] >= asks_for_stories.total() else None
    return {"columns": examples.columns, "answers": asdict(kind), "request": request, "from_all_rows": True}


def keep_rows(folder: Path, examples: Examples, base: str | None) -> None:
    if not len(trained := _fingerprints(_exchanges(examples.train))):
        return
    np.save(folder / TRAINED_FILE, np.union1d(trained, _trained_by(base) if base else trained))
    if rows := [own.get(EXAMPLE, own) for own in seeded_sample(_exchanges(examples.validation), _KEPT_ROWS)]:
        lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
        (folder / VALIDATION_FILE).write_text("".join(lines), "utf-8")


def count_trained(model: str, rows: Iterable[Row]) -> int:
    """How many of `rows` the run in the folder `model`, or one that it continued, was trained on."""
    return int(np.isin(_fingerprints(rows), _trained_by(model)).sum())


def evaluation_command(folder: Path, base: str | None, args: RecipeConfig, examples: Examples) -> str | None:
    if not base or not (folder / TRAINED_FILE).exists():
        return None
    models: list[object] = [folder]
    with suppress(SproutError):
        models = [base, folder] if load_tokenizer(base).chat_template else models
    prompts = folder / VALIDATION_FILE if (folder / VALIDATION_FILE).exists() else "YOUR_TEST_FILE"
    flags = ["--prompts", prompts, *(_reward_flags(args, examples) if isinstance(args, GRPOArguments) else ())]
    return shlex.join(map(str, ["sprout", "evaluate", *models, *flags, "--out", folder / "report.json"]))


def _reward_flags(args: GRPOArguments, examples: Examples) -> list[object]:
    """Its held-out rows are kept as the file had them, for the reward."""
    flags: list[object] = ["--columns", ",".join(map("=".join, examples.columns.items()))] if examples.columns else []
    if not args.reward_model_name_or_path and all(isinstance(name, str) for name in args.named_rewards):
        flags += [word for name in args.named_rewards for word in ("--reward", name)]
        flags += ["--reward_weights", *args.reward_weights] if args.reward_weights else []
    return [*flags, "--max_new_tokens", args.max_completion_length] if args.max_completion_length else flags


def _exchanges(dataset: object) -> Iterator[Row]:
    if isinstance(dataset, Dataset) and "prompt" in dataset.column_names:
        for row in dataset:
            own = {name: row[name] for name in _COLUMNS if row.get(name)}
            if row.get("label") is False:  # no answer to measure against
                own.pop("completion", None)
            if "prompt" in own and all(_is_chat(own[name]) for name in own.keys() - set(TEMPLATE_COLUMNS)):
                yield own | {EXAMPLE: Example.of(row).record} if row.get(EXAMPLE) else own


def _is_chat(turns: object) -> bool:
    """Rows that were edited, or that TRL prepares, may hold anything."""
    return isinstance(turns, list) and all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str) for turn in turns
    )


def _fingerprints(rows: Iterable[Row]) -> np.ndarray:
    """A row is known by its question. Many long answers may share one, so those are known by themselves."""

    def fingerprint(row: Row) -> int:
        text = answer_of(row) or ""
        if len(text) < _TELLING_ANSWER:
            text = " ".join(turn["content"] for turn in row["prompt"] if turn["role"] != "system")
        return text_hash(" ".join(text.casefold().split()))

    return np.fromiter(map(fingerprint, rows), np.uint64)


def _trained_by(model: str) -> np.ndarray:
    with as_sprout_error(f"cannot read {(path := Path(locate(model), TRAINED_FILE))}"):
        return np.load(path) if path.is_file() else np.empty(0, np.uint64)


def describe_run(trainer: SproutTrainer, base: str | None, model_args: ModelSettings, examples: Examples) -> Json:
    args, model, tokenizer = trainer.args, trainer.model, trainer.processing_class
    model_settings = asdict(model_args)
    for path in ("model_name_or_path", "tokenizer_name"):  # their content is compared, not where they lie
        model_settings.pop(path, None)
    model_settings.pop("resize_token_embeddings", None)  # it shows in the weights' hash
    if not model_settings.get("use_peft", True):
        model_settings = {"use_peft": False, "dtype": model_settings["dtype"]}
    data = {"name": examples.name, **{split: counts.stats() for split, counts in examples.counts.items()}}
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
        best = min(validations, key=checkpoint_rank)
        results |= {"first_validation": validations[0], "last_validation": validations[-1], "best_step": best["step"]}
    return results


def _git_commit() -> str | None:
    """The commit of the checkout in which the run was started, if there is one."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


class Start:
    def __init__(self, args: RecipeConfig) -> None:
        self.args, self.folder = args, args.folder
        asked = str(args.resume_from_checkpoint or "")
        self._asked_for = None if asked.lower() in ("", "true", "false") else Path(asked).expanduser()
        self._asks_for_own = self._asked_for is not None and self._asked_for.resolve().parent == self.folder.resolve()
        self.resumes = args.resume or asked.lower() == "true" or self._asks_for_own

    def saved_record(self) -> tuple[Json, Path] | None:
        """The folder's record and where it is. If `run.json` is lost, each checkpoint has a copy."""
        if (path := self.folder / RUN_FILE).exists():
            return read_json(path), path
        sealed = ((checkpoints.record_in(own), own) for own in reversed(checkpoints.list_checkpoints(self.folder)))
        return next(((record, own / checkpoints.MANIFEST) for record, own in sealed if record), None)

    def continued_record(self) -> Json | None:
        """The record of the run that this one continues, in its own folder or from a checkpoint elsewhere."""
        if saved := self.saved_record():
            return saved[0]
        return checkpoints.record_in(self._asked_for) if self._asked_for else None

    def check(self, record: Json) -> tuple[Json, Path | None]:
        """The record to go on under, and the checkpoint to go on from. It writes nothing."""
        if (found := self.saved_record()) is None:
            return record, self._checkpoint_elsewhere(record)
        saved, path = found
        with as_sprout_error(f"{path} is not a run's record"):
            require_same_run(saved, record, self.args, self.folder)
        for own in checkpoints.list_checkpoints(self.folder):
            if (checkpoints.record_in(own) or saved)["id"] != saved["id"]:
                raise SproutError(f"cannot resume {self.folder}: {own.name} belongs to another run; move it away")
        finished = saved["results"] and _has_model(self.folder)
        checkpoint = None if finished else checkpoints.newest_complete(self.folder)
        if self._asks_for_own and self._asked_for and self._asked_for.name != (checkpoint and checkpoint.name):
            raise SproutError(
                f"{self._asked_for} is not where this run stands; to go on from it, choose a new --output_dir"
            )
        if finished:
            return saved, None
        if saved["results"] and not checkpoint:
            raise SproutError(
                f"{self.folder} finished, but its weights and checkpoints are gone; train in a new folder"
            )
        if checkpoint and (getattr(self.args, "sync_ref_model", False) or not _has_optimizer(checkpoint)):
            raise SproutError(
                f"cannot resume {self.folder}: its checkpoints lack the optimizer or the synced reference"
            )
        if notice := saved.pop("notice", None):
            logger.warning("Note: %s", notice)
        # From now on it has every hash and setting, also those that an earlier release did not record.
        saved |= {key: record[key] for key in ("hashes", "settings", "data")}
        return saved | {"results": None}, checkpoint or self._checkpoint_elsewhere(record)

    def prepare(self, record: Json, checkpoint: Path | None) -> None:
        """Write the record, and clear the way for the steps to come."""
        if self.saved_record():
            step = checkpoints.step_of(checkpoint) if checkpoint and checkpoint.parent == self.folder else 0
            for damaged in checkpoints.list_checkpoints(self.folder):
                if checkpoints.step_of(damaged) > step:
                    set_aside(damaged)
            logger.info("Resuming from %s.", checkpoint or "the start, since there is no complete checkpoint")
        write_json(self.folder / RUN_FILE, record)

    def _checkpoint_elsewhere(self, record: Json) -> Path | None:
        """`resume_from_checkpoint` may name one of another folder, or one that TRL wrote, which has no seal."""
        if (checkpoint := self._asked_for) is None:
            return None
        if not (checkpoint / STATE_FILE).is_file():
            raise SproutError(f"{checkpoint} is no checkpoint")
        if (checkpoint / checkpoints.MANIFEST).exists():
            if damage := checkpoints.find_damage(checkpoint):
                raise SproutError(f"{checkpoint} is damaged: {damage}")
            saved = read_json(checkpoint / checkpoints.MANIFEST)["run"]
            require_same_run(saved, record, self.args, checkpoint)
        return checkpoint


def _has_model(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) and any((folder / name).exists() for name in _CONFIGS)


def _has_optimizer(checkpoint: Path) -> bool:
    return any(path.name.startswith(("optimizer", "global_step")) for path in checkpoint.iterdir())  # or DeepSpeed's
