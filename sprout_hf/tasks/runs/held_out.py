"""Score a finished run on its held-out rows, and keep the rows that `sprout evaluate` reads."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

from datasets import Dataset

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.data.records import SourcedRow
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.loading.names import TRAINED_FILE
from sprout_hf.storage import Json, json_line
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.own_columns import OWN_COLUMNS, own_columns
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Answer, as_prompt, warn_of_refusals_and_cuts
from sprout_hf.tasks.runs.trained_rows import (
    EARLIER_VALIDATION_FILE,
    SAMPLE_FILE,
    VALIDATION_FILE,
    TrainedRows,
    fingerprint,
    load_held_out_rows,
    load_training_sample,
)
from sprout_hf.tasks.scoring.answers import kind_of, main_score, score_predictions
from sprout_hf.tasks.scoring.baselines import FITTED_ROWS, score_baselines
from sprout_hf.tasks.scoring.edits import inputs_of
from sprout_hf.tasks.scoring.near_copies import count_near_copies
from sprout_hf.tasks.scoring.verdicts import unbeaten_keys
from sprout_hf.tokenization.examples import Example
from sprout_hf.tokenization.rows import EXAMPLE_COLUMN, TEMPLATE_COLUMNS, Row, each_turn, is_trained
from sprout_hf.utils.sampling import seeded_sample

if TYPE_CHECKING:  # `sprout evaluate` reads these files too, and should not wait for TRL's import
    from sprout_hf.runs.examples import Examples
    from sprout_hf.trainers.base import SproutTrainer
    from sprout_hf.trainers.configs import RecipeConfig
    from sprout_hf.trainers.grpo import GRPOArguments

# Columns that some training rows have.
IS_EARLIER = "is_earlier"  # marks a row of an earlier run
WHOLE_PROMPT = "whole_prompt"  # as JSON, where the prompt was shortened

_KEPT_ROWS = 2000  # of the validation set
_NOTED_ROWS = 100_000
_COLUMNS = ("prompt", "completion", "chosen", "rejected", *TEMPLATE_COLUMNS)
_SCORED_ROWS, _SCORED_CHARS = 300, 40_000  # the most rows, and characters in their answers, that a run is scored on


def score_held_out(trainer: SproutTrainer, examples: Examples, task: Task, base: str | None) -> Json | None:
    """Return the model's main score on the held-out rows, with the best baseline's, or None if there are no rows."""
    conversations = _held_out_rows(examples, trainer.args, _SCORED_ROWS)
    rows = [task.with_defaults(row) for row in rows_to_score(conversations)]
    if not rows:
        return None
    unit = "turn" if any(len(each_turn(row)) > 1 for row in conversations) else "row"
    answers = [reference_of(row) or "" for row in rows]
    with trainer.accelerator.autocast():
        written = answer_rows(LocalModel(trainer.model.eval(), trainer.processing_class, task), rows)
    warn_of_refusals_and_cuts(written)

    continued = base if continues_task(trainer.args, task, base) else None
    kind, training = kind_of(rows, task), _training_sample(examples, task, continued)
    name = main_score(kind, answers)
    predictions = [output.prediction for output in written]
    result, scores = score_predictions(predictions, answers, kind, inputs=inputs_of(rows))
    best, *_ = baselines = score_baselines(rows, training, kind, scores, name)
    return {
        "main_score": name,
        "score": result["scores"][name],
        "unit": unit,
        "wholly_right": result["wholly_right"],
        "baseline": {"name": best["name"], "score": best["scores"][name], "lead": best["lead"]},
        "unbeaten_keys": unbeaten_keys(baselines),
        "near_copies": count_near_copies(rows, training),
        "model_labelled": examples.is_model_labelled,
    }


def rows_to_score(conversations: Iterable[Row]) -> list[Row]:
    """Return a row for each answer of the `conversations`, or a sample of those if all would take long."""
    rows = [turn for row in conversations for turn in each_turn(row) if reference_of(turn)]
    characters = sum(len(reference_of(row) or "") for row in rows) or 1
    return seeded_sample(rows, max(1, min(_SCORED_ROWS, len(rows) * _SCORED_CHARS // characters)))


def answer_rows(model: LocalModel, rows: Sequence[Row]) -> list[Answer]:
    """Answer greedily. An answer that never ends is stopped well after the longest reference."""
    prompts = [model.with_defaults(as_prompt(row)) for row in rows]
    longest = max(len(model.tokenizer.encode(json.dumps(own.answer, ensure_ascii=False))) for own in prompts)
    return model.answer_all(prompts, Sampling(temperature=0, max_new_tokens=2 * longest), 0)


def noting_own_columns(
    items: Iterable[SourcedRow], examples: Examples, mapping: Mapping[str, str]
) -> Iterator[SourcedRow]:
    """Pass the rows on, and keep the other columns of those that are held out, for `sprout evaluate --by`."""
    noted = examples.own_columns = {}
    for item in items:
        if item.split == "validation" and "prompt" in item.row and len(noted) < _NOTED_ROWS:
            noted.setdefault(fingerprint(item.row), []).append(own_columns(item.record, mapping))
        yield item


def save_evaluation_rows(folder: Path, examples: Examples, args: RecipeConfig, task: Task, base: str | None) -> None:
    """Save a sample of each split, for `sprout evaluate`."""
    unused = {key: iter(cells) for key, cells in examples.own_columns.items()}  # rows may share a prompt
    held_out = []
    for row in _held_out_rows(examples, args, _KEPT_ROWS):
        cells = next(unused.get(fingerprint(row), iter(())), None)
        held_out.append(row.get(EXAMPLE_COLUMN, row | {OWN_COLUMNS: cells} if cells else row))
    continued = base if continues_task(args, task, base) else None
    files = {
        VALIDATION_FILE: held_out,
        EARLIER_VALIDATION_FILE: _earlier_held_out_rows(examples, continued) if continued else [],
        SAMPLE_FILE: _training_sample(examples, task, continued),
    }
    for name, rows in files.items():
        if rows:
            lines = (json_line(row, ensure_ascii=False) for row in rows)
            (folder / name).write_text("".join(lines), "utf-8")


def _held_out_rows(examples: Examples, args: RecipeConfig, count: int) -> list[Row]:
    """Draw `count` held-out rows, also from those that were too long to train on or did not fit the schema."""
    kept = examples.validation if isinstance(examples.validation, Dataset) else ()
    rows = seeded_sample(as_chats(chain(kept, examples.refused_validation)), count)
    if args.method != "sft":
        return rows
    # An earlier answer is not scored if such answers are not trained, or if this one is, like the reply to a greeting.
    trained = TrainedRows.of(str(args.folder))
    for row in rows:
        turns = row["prompt"]
        for index, turn in enumerate(turns):
            is_untrained = not args.trains_every_answer and "weight" not in turn
            if is_trained(turn) and (is_untrained or row | {"prompt": turns[:index], "completion": [turn]} in trained):
                turns[index] = turn | {"weight": 0}
    return rows


def continues_task(args: RecipeConfig, task: Task, base: str | None) -> bool:
    """Return whether a run is more of the task of its `base`. SFT has set `earlier_rows` if, and only if, it is."""
    if args.method == "sft":
        return getattr(args, "earlier_rows", None) is not None
    return base is not None and task.has_one_answer and load_task(base).kind == task.kind


def _earlier_held_out_rows(examples: Examples, base: str) -> list[Row]:
    rows = [row for row in load_held_out_rows(base) if any(as_chats([row]))]
    return seeded_sample(_not_overruled(rows, examples), _KEPT_ROWS)


def _training_sample(examples: Examples, task: Task, continued: str | None) -> list[Row]:
    """Return the rows that a baseline is fitted to and a later run mixes in, with those of the `continued` run."""
    earlier = _not_overruled(load_training_sample(continued), examples) if continued else []
    rows = []
    train = examples.train
    if isinstance(train, Dataset):
        count = FITTED_ROWS - min(len(earlier), FITTED_ROWS // 2)
        for row in filter(reference_of, chat_rows(train.select(seeded_sample(range(len(train)), count)))):
            # What the task holds for all rows is not repeated in each.
            own = {
                name: row[name] for name in TEMPLATE_COLUMNS if name in row and row[name] != getattr(task, name, None)
            }
            rows.append({"prompt": row["prompt"], "completion": row.get("completion") or row["chosen"], **own})
    return rows + seeded_sample(earlier, FITTED_ROWS - len(rows))


def _not_overruled(earlier: Sequence[Row], examples: Examples) -> list[Row]:
    """Return the `earlier` rows whose prompts this run neither answers again nor excludes."""
    if not earlier:
        return []
    answered = set(map(fingerprint, chain(chat_rows(examples.train), chat_rows(examples.validation))))
    excluded = examples.excluded_prompts
    return [row for row in earlier if fingerprint(row) not in answered and prompt_hash(row) not in excluded]


def evaluation_command(folder: Path, base: str | None, args: RecipeConfig, examples: Examples) -> str | None:
    """Return the `sprout evaluate` command to suggest after the run, if there is one.

    It compares the run with its base, or if it was trained on corrections, with the run whose answers those correct.
    """
    if not base or not (folder / TRAINED_FILE).exists():
        return None
    models: list[object] = [folder]
    with suppress(SproutError):
        if load_tokenizer(base).chat_template:
            models = [base, folder]
    prompts = folder / VALIDATION_FILE if (folder / VALIDATION_FILE).exists() else "YOUR_TEST_FILE"
    flags: list[object] = ["--prompts", prompts]
    if args.method == "grpo":
        flags += _reward_flags(cast("GRPOArguments", args), examples)
    earlier = examples.corrected_model
    if earlier and Path(earlier, TRAINED_FILE).exists() and Path(earlier) != folder.resolve():
        models = [os.path.relpath(earlier), folder]
        flags.append("--skip_trained")
    return shlex.join(map(str, ["sprout", "evaluate", *models, *flags, "--out", folder / "report.json"]))


def _reward_flags(args: GRPOArguments, examples: Examples) -> list[object]:
    """Return the flags that evaluate a GRPO run as it was trained. Its saved rows keep their original columns."""
    columns = examples.columns
    flags: list[object] = ["--columns", columns] if columns else []
    if not args.reward_model_name_or_path and all(isinstance(name, str) for name in args.named_rewards):
        flags += [word for name in args.named_rewards for word in ("--reward", name)]
        if args.reward_weights:
            flags += ["--reward_weights", *args.reward_weights]
    if args.max_completion_length:
        flags += ["--max_new_tokens", args.max_completion_length]
    return flags


def chat_rows(dataset: object) -> Iterator[Row]:
    """Yield the rows that are conversations, with only the columns that an evaluation needs."""
    return as_chats(dataset if isinstance(dataset, Dataset) and "prompt" in dataset.column_names else ())


def new_rows(dataset: object) -> Iterator[Row]:
    """Like `chat_rows`, but without the rows that are mixed in from earlier runs."""
    if isinstance(dataset, Dataset) and IS_EARLIER in dataset.column_names:
        dataset = dataset.select([index for index, mark in enumerate(dataset[IS_EARLIER]) if not mark])
    return chat_rows(dataset)


def as_chats(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        chat = {name: row[name] for name in _COLUMNS if row.get(name)}
        if row.get(WHOLE_PROMPT):  # a row is known by its whole prompt, which every command shortens again
            chat["prompt"] = json.loads(row[WHOLE_PROMPT])
        if row.get("label") is False:  # an undesirable completion is not a reference answer
            chat.pop("completion", None)
        if "prompt" in chat and all(_is_chat(chat[name]) for name in chat.keys() - set(TEMPLATE_COLUMNS)):
            if row.get(EXAMPLE_COLUMN):
                chat[EXAMPLE_COLUMN] = Example.of(row).record
            yield chat


def _is_chat(turns: object) -> bool:
    """Return whether `turns` is a list of text messages. Rows that were edited or left to TRL may hold anything."""
    return isinstance(turns, list) and all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str) for turn in turns
    )
