"""Score a finished run on its held-out rows, and keep the rows and fingerprints that `sprout evaluate` reads."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from datasets import Dataset

from sprout_hf.data.answers import answer_of, reference_of
from sprout_hf.data.formats import TEMPLATE_COLUMNS
from sprout_hf.data.holdout import seeded_sample, text_hash
from sprout_hf.data.records import EXAMPLE_COLUMN, Example, Row
from sprout_hf.data.task import Task
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.models import LocalModel
from sprout_hf.inference.prompts import as_prompt, fitting
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.scoring.answers import kind_of, main_score, score_predictions
from sprout_hf.scoring.baselines import FITTED_ROWS, score_baselines
from sprout_hf.storage import Json

if TYPE_CHECKING:  # `sprout evaluate` reads these files too, and should not wait for TRL's import
    from sprout_hf.runs.data import Examples
    from sprout_hf.trainers.base import SproutTrainer
    from sprout_hf.trainers.configs import RecipeConfig
    from sprout_hf.trainers.grpo import GRPOArguments

VALIDATION_FILE = "validation.jsonl"
TRAINED_FILE = "trained-rows.npy"
SAMPLE_FILE = "training-sample.jsonl"

_KEPT_ROWS = 2000  # of the validation set
_LONG_ANSWER = 200  # characters
_COLUMNS = ("prompt", "completion", "chosen", "rejected", *TEMPLATE_COLUMNS)
_SCORED_ROWS, _SCORED_CHARS = 300, 40_000  # the most rows, and characters in their answers, that a run is scored on


def score_held_out(trainer: SproutTrainer, examples: Examples, task: Task) -> Json | None:
    """Return the model's main score on the held-out rows, with the best baseline's, or None if there are no rows."""
    rows = [row for row in _sample(examples.validation, _SCORED_ROWS) if reference_of(row)]
    if not rows:
        return None
    characters = sum(len(reference_of(row) or "") for row in rows)
    rows = seeded_sample(rows, max(1, len(rows) * _SCORED_CHARS // characters))
    model = LocalModel(trainer.model.eval(), trainer.processing_class, task)
    prompts = fitting([model.with_defaults(as_prompt(row)) for row in rows], model.model, model.tokenizer)
    rows = [prompt.row_with_answer for prompt in prompts]
    answers = [reference_of(row) or "" for row in rows]
    # An answer that never ends is stopped well after the longest reference.
    longest = max(len(model.tokenizer.encode(json.dumps(row["completion"], ensure_ascii=False))) for row in rows)
    with trainer.accelerator.autocast():
        written = model.answer(prompts, Sampling(temperature=0, max_new_tokens=2 * longest), 0, range(len(prompts)))
    kind = kind_of(rows, task)
    name = main_score(kind, answers)
    result, scores = score_predictions([output.prediction for output in written], answers, kind)
    best, *_ = score_baselines(rows, _sample(examples.train, FITTED_ROWS), kind, scores, name)
    baseline = {"name": best["name"], "score": best["scores"][name], "lead": best["lead"]}
    return {
        "main_score": name,
        "score": result["scores"][name],
        "baseline": baseline,
        "model_labelled": examples.is_model_labelled,
    }


def save_evaluation_rows(folder: Path, examples: Examples, base: str | None) -> None:
    """Save the fingerprints of the rows that this run and its base trained on, and a sample of each split."""
    if not len(trained := _fingerprints(chat_rows(examples.train))):
        return
    np.save(folder / TRAINED_FILE, np.union1d(trained, _load_fingerprints(base) if base else trained))
    held_out = [row.get(EXAMPLE_COLUMN, row) for row in seeded_sample(chat_rows(examples.validation), _KEPT_ROWS)]
    training = (row for row in _sample(examples.train, FITTED_ROWS) if reference_of(row))
    sample = [{"prompt": row["prompt"], "completion": row.get("completion") or row["chosen"]} for row in training]
    for name, rows in {VALIDATION_FILE: held_out, SAMPLE_FILE: sample}.items():
        if rows:
            lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
            (folder / name).write_text("".join(lines), "utf-8")


def load_training_sample(model: str) -> list[Row]:
    """Return the training rows that the run in the folder `model` has kept, if any."""
    with as_sprout_error(f"cannot read {(path := Path(locate(model), SAMPLE_FILE))}"):
        return list(map(json.loads, path.read_bytes().splitlines())) if path.is_file() else []


def _sample(dataset: object, count: int) -> list[Row]:
    if not isinstance(dataset, Dataset):
        return []
    return list(chat_rows(dataset.select(seeded_sample(range(len(dataset)), count))))


def was_trained(model: str, rows: Iterable[Row]) -> list[bool]:
    """Return for each row whether the run in the folder `model`, or one that it continued, was trained on it."""
    return np.isin(_fingerprints(rows), _load_fingerprints(model)).tolist()


def evaluation_command(folder: Path, base: str | None, args: RecipeConfig, examples: Examples) -> str | None:
    """Return the `sprout evaluate` command to suggest after the run, if there is one.

    It compares the run with its base, or if it was trained on corrections, with the run whose answers those correct.
    """
    if not base or not (folder / TRAINED_FILE).exists():
        return None
    models: list[object] = [folder]
    with suppress(SproutError):
        models = [base, folder] if load_tokenizer(base).chat_template else models
    prompts = folder / VALIDATION_FILE if (folder / VALIDATION_FILE).exists() else "YOUR_TEST_FILE"
    flags = [
        "--prompts",
        prompts,
        *(_reward_flags(cast("GRPOArguments", args), examples) if args.method == "grpo" else ()),
    ]
    if (
        (earlier := examples.corrected_model)
        and Path(earlier, TRAINED_FILE).exists()
        and Path(earlier) != folder.resolve()
    ):
        models, flags = [os.path.relpath(earlier), folder], [*flags, "--skip_trained"]
    return shlex.join(map(str, ["sprout", "evaluate", *models, *flags, "--out", folder / "report.json"]))


def _reward_flags(args: GRPOArguments, examples: Examples) -> list[object]:
    """Return the flags that evaluate a GRPO run as it was trained. Its saved rows keep their original columns."""
    columns = examples.options.columns
    flags: list[object] = ["--columns", columns] if columns else []
    if not args.reward_model_name_or_path and all(isinstance(name, str) for name in args.named_rewards):
        flags += [word for name in args.named_rewards for word in ("--reward", name)]
        flags += ["--reward_weights", *args.reward_weights] if args.reward_weights else []
    return [*flags, "--max_new_tokens", args.max_completion_length] if args.max_completion_length else flags


def chat_rows(dataset: object) -> Iterator[Row]:
    """Yield the rows that are conversations, with only the columns that an evaluation needs."""
    if isinstance(dataset, Dataset) and "prompt" in dataset.column_names:
        for row in dataset:
            chat = {name: row[name] for name in _COLUMNS if row.get(name)}
            if row.get("label") is False:  # an undesirable completion is not a reference answer
                chat.pop("completion", None)
            if "prompt" in chat and all(_is_chat(chat[name]) for name in chat.keys() - set(TEMPLATE_COLUMNS)):
                yield chat | {EXAMPLE_COLUMN: Example.of(row).record} if row.get(EXAMPLE_COLUMN) else chat


def _is_chat(turns: object) -> bool:
    """Return whether `turns` is a list of text messages. Rows that were edited or left to TRL may hold anything."""
    return isinstance(turns, list) and all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str) for turn in turns
    )


def _fingerprints(rows: Iterable[Row]) -> np.ndarray:
    """Hash each row by its prompt, or by its answer if that is long, since many long answers may share a prompt."""

    def fingerprint(row: Row) -> int:
        text = answer_of(row) or ""
        if len(text) < _LONG_ANSWER:
            text = " ".join(turn["content"] for turn in row["prompt"] if turn["role"] != "system")
        return text_hash(" ".join(text.casefold().split()))

    return np.fromiter(map(fingerprint, rows), np.uint64)


def _load_fingerprints(model: str) -> np.ndarray:
    with as_sprout_error(f"cannot read {(path := Path(locate(model), TRAINED_FILE))}"):
        return np.load(path) if path.is_file() else np.empty(0, np.uint64)
