"""What a finished run leaves for its evaluation: its task, its held-out rows, and a fingerprint of each trained one."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from datasets import Dataset

from sprout_hf.assets import EXAMPLE_REQUEST
from sprout_hf.data.answers import AnswerKind, answer_of
from sprout_hf.data.cases import CASE, Case
from sprout_hf.data.holdout import text_hash
from sprout_hf.data.records import Row
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.shapes import TEMPLATE_COLUMNS
from sprout_hf.errors import SproutError, blame
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.runs.examples import Examples
from sprout_hf.storage import Json
from sprout_hf.stories.format import asks_for_a_story
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.grpo import GRPOArguments

VALIDATION_FILE = "validation.jsonl"
TRAINED_FILE = "trained-rows.npy"
_KEPT_ROWS = 2000
_TELLING_ANSWER = 200  # characters
_COLUMNS = ("prompt", "completion", "chosen", "rejected", *TEMPLATE_COLUMNS)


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
    if rows := [own.get(CASE, own) for own in seeded_sample(_exchanges(examples.validation), _KEPT_ROWS)]:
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
                yield own | {CASE: Case.of(row).record} if row.get(CASE) else own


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
    with blame(f"cannot read {(path := Path(locate(model), TRAINED_FILE))}"):
        return np.load(path) if path.is_file() else np.empty(0, np.uint64)
