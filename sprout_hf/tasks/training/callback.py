"""Joins a run with what `adapt_to_task` has chosen: new tokens, swapped values and soft labels."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
from peft import PeftModel

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.loading.names import locate
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.schemas import listed_in
from sprout_hf.tasks.runs.held_out import VALIDATION_FILE, as_chats, chat_rows
from sprout_hf.tasks.training.embeddings import TokenLearningRate, replace_by_merged_model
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
        if not isinstance(args, TaskTrainingOptions) or not (args.swap_values or args.soft_labels):
            return
        # These are the rows as the trainer got them, so a row that a recipe has filtered out teaches nothing.
        rows = list(chat_rows(run.examples.train))
        row_tokenizer = trainer.dataset_tokenizer(args, trainer.processing_class).row_tokenizer
        if args.swap_values:
            enums = set(listed_in([run.examples.given_task, *(row.get("tools") for row in rows)], "enum"))
            swaps = ValueSwaps(rows, _forbidden_prompts(run), row_tokenizer.tokenizer.get_vocab(), enums)
            trainer.augment = _SwappedTokens(swaps, row_tokenizer, data_seed(args))
        if args.soft_labels:
            trainer.training_loss = DistillationLoss(trainer, rows, row_tokenizer, args.embedding_model)

    def describe(self, run: RunContext) -> Json:
        return {"adapter": False, "stop_tokens": None} if _is_merged_at_the_end(run) else {}

    def on_final_save(self, run: RunContext, record: Json, folder: Path) -> None:
        if _is_merged_at_the_end(run):
            replace_by_merged_model(folder)


def _is_merged_at_the_end(run: RunContext) -> bool:
    return bool(run.examples.new_tokens) and isinstance(run.trainer.model, PeftModel)


def _forbidden_prompts(run: RunContext) -> set[int]:
    """Return the hashes of the prompts that are excluded, or held out of this run or of the one that it continues."""
    examples = run.examples
    held_out = [*chat_rows(examples.validation), *as_chats(examples.refused_validation)]
    earlier = Path(locate(run.base or ""), VALIDATION_FILE)
    if earlier.is_file():
        held_out += as_chats(map(json.loads, earlier.read_bytes().splitlines()))
    return examples.excluded_prompts.union(map(prompt_hash, held_out))


class _SwappedTokens:
    """Takes a tokenized row and an epoch, and returns the tokens of that row with the epoch's swaps.

    The swaps depend only on the seed, the epoch and the row, so they are the same after a resume and on every rank.
    """

    def __init__(self, swaps: ValueSwaps, row_tokenizer: RowTokenizer, seed: int) -> None:
        self.swaps, self.row_tokenizer, self.seed = swaps, row_tokenizer, seed
        self.indices: dict[tuple[int, ...], int] = {}  # the trainer may have shuffled its rows, or dropped some
        for index in swaps.swappable:
            with suppress(UnusableRecord):
                self.indices[tuple(self._tokenize(swaps.rows[index])["input_ids"])] = index

    def __call__(self, tokens: Row, epoch: int) -> Row:
        index = self.indices.get(tuple(tokens["input_ids"]))
        if index is None:
            return tokens
        row = self.swaps.swapped(index, np.random.default_rng([self.seed, epoch, index]))
        try:
            return self._tokenize(row)
        except UnusableRecord:  # a longer value has taken it over the limit
            return tokens

    def _tokenize(self, row: Row) -> Row:
        return {name: ids.tolist() for name, ids in LANGUAGE_MODELING.row(self.row_tokenizer.row(row)).items()}
