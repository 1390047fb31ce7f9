"""Joins a run with what `adapt_to_task` has chosen: new tokens, swapped values, joined rows and soft labels."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from peft import PeftModel

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.schemas import listed_in
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.runs.held_out import as_chats, chat_rows
from sprout_hf.tasks.runs.trained_rows import load_held_out_rows
from sprout_hf.tasks.training.embeddings import TokenLearningRate, replace_by_merged_model
from sprout_hf.tasks.training.joins import RowJoins
from sprout_hf.tasks.training.options import TaskTrainingOptions
from sprout_hf.tasks.training.soft_labels import DistillationLoss
from sprout_hf.tasks.training.swaps import ValueSwaps
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.columns import LANGUAGE_MODELING


class TaskTrainingCallback(RunCallback):
    def prepare_trainer(self, run: RunContext) -> None:
        trainer, args = run.trainer, run.args
        if run.examples.new_tokens:
            trainer.add_callback(TokenLearningRate(trainer.model, run.examples.new_tokens, args.learning_rate))
        if not isinstance(args, TaskTrainingOptions) or not (args.swap_values or args.join_rows or args.soft_labels):
            return
        # These are the rows as the trainer got them, so a row that a recipe has filtered out teaches nothing.
        rows = list(chat_rows(run.examples.train))
        row_tokenizer = trainer.dataset_tokenizer(args, trainer.processing_class).row_tokenizer
        if args.swap_values:
            enums = set(listed_in([run.examples.given_task, *(row.get("tools") for row in rows)], "enum"))
            swaps = ValueSwaps(rows, _forbidden_prompts(run), row_tokenizer.tokenizer.get_vocab(), enums)
            swappable = {index: swaps.rows[index] for index in swaps.swappable}
            trainer.augment = _AugmentedTokens(swappable, swaps.swapped, row_tokenizer, data_seed(args))
        if args.join_rows:
            joins = RowJoins(rows, _task_of(run), _forbidden_prompts(run), row_tokenizer)
            trainer.augment = _AugmentedTokens(dict(enumerate(rows)), joins.joined, row_tokenizer, data_seed(args))
        if args.soft_labels:
            trainer.training_loss = DistillationLoss(trainer, rows, row_tokenizer, args.embedding_model)

    def describe(self, run: RunContext) -> Json:
        return {"adapter": False, "stop_tokens": None} if _is_merged_at_the_end(run) else {}

    def on_final_save(self, run: RunContext, record: Json, folder: Path) -> None:
        if _is_merged_at_the_end(run):
            replace_by_merged_model(folder)


def _is_merged_at_the_end(run: RunContext) -> bool:
    return bool(run.examples.new_tokens) and isinstance(run.trainer.model, PeftModel)


def _task_of(run: RunContext) -> Task:
    """Return the rows' tags, columns and `max_prompt_tokens`. The last two may be the starting model's."""
    given, inherited = Task.from_json(run.examples.given_task), load_task(run.base) if run.base else Task()
    limit = given.max_prompt_tokens or inherited.max_prompt_tokens
    return replace(given, columns=given.columns or inherited.columns, max_prompt_tokens=limit)


def _forbidden_prompts(run: RunContext) -> set[int]:
    """Return the hashes of the prompts that are excluded, or held out of this run or of the one that it continues."""
    examples = run.examples
    held_out = [*chat_rows(examples.validation), *as_chats(examples.refused_validation)]
    held_out += as_chats(load_held_out_rows(run.base)) if run.base else ()
    return examples.excluded_prompts.union(map(prompt_hash, held_out))


class _AugmentedTokens:
    """Takes a tokenized row and an epoch, and returns the tokens of that row as the epoch changes it.

    A change depends only on the seed, the epoch and the row, so it is the same after a resume and on every rank.

    Args:
        rows: The rows that may change, by their index.
        change: Takes such an index, and returns a changed row.
    """

    def __init__(
        self,
        rows: Mapping[int, Row],
        change: Callable[[int, np.random.Generator], Row],
        row_tokenizer: RowTokenizer,
        seed: int,
    ) -> None:
        self.change, self.row_tokenizer, self.seed = change, row_tokenizer, seed
        self.indices: dict[tuple[int, ...], int] = {}  # the trainer may have shuffled its rows, or dropped some
        for index, row in rows.items():
            with suppress(UnusableRecord):
                self.indices[tuple(self._tokenize(row)["input_ids"])] = index

    def __call__(self, tokens: Row, epoch: int) -> Row:
        index = self.indices.get(tuple(tokens["input_ids"]))
        if index is None:
            return tokens
        try:
            return self._tokenize(self.change(index, np.random.default_rng([self.seed, epoch, index])))
        except UnusableRecord:  # the change has taken it over the limit
            return tokens

    def _tokenize(self, row: Row) -> Row:
        return {name: ids.tolist() for name, ids in LANGUAGE_MODELING.row(self.row_tokenizer.row(row)).items()}
