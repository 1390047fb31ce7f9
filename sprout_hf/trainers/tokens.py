"""Tokenize a recipe's rows with `RowTokenizer`, into the columns that TRL's collators read, and cache the result."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from datasets import Dataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sprout_hf.loading.inspection import context_length, row_limit
from sprout_hf.tokenization.account import Account, Drop
from sprout_hf.tokenization.chat import with_fixed_date
from sprout_hf.tokenization.datasets import PlacedRow, Split, TokenizeJob, load_splits
from sprout_hf.tokenization.rows import Note, Purpose, Row, UnusableRecord, strings_in
from sprout_hf.tokenization.sequences import RowTokenizer, Tokens
from sprout_hf.tokenization.trl_rows import rows_for
from sprout_hf.trainers.columns import LANGUAGE_MODELING, WEIGHTS, TokenColumns
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.utils.arrow import temporary_path, write_dataset, write_tables

_NO_LIMIT = 2**62
_DATASET = "the dataset"  # what messages call a dataset that was passed to a trainer


def _token_rows(
    row_tokenizer: RowTokenizer, columns: TokenColumns, purpose: Purpose, row: Row, notes: list[Note]
) -> tuple[list[Row], int | None]:
    """Tokenize one row for `columns`. This runs in the workers of `Dataset.map`."""
    if purpose == "text":
        return [{"input_ids": row_tokenizer.text(row["text"])}], None
    if purpose == "prompts":  # GRPO tokenizes its prompts as it samples, so they are only checked here
        row_tokenizer.request(row, notes)
        return [], 0
    sequences = row_tokenizer.row(row, notes)
    trained = sum(int(np.count_nonzero(sequence.weights)) for sequence in sequences)
    if purpose == "unpaired":  # the sign of the weights carries KTO's label
        sequences = (Tokens(sequences[-1].ids, sequences[-1].weights * (1 if row["label"] else -1)),)
    groups = [sequences] if purpose == "preference" else [(sequence,) for sequence in sequences]
    return [columns.row(group) | {WEIGHTS: group[0].sequence().weights} for group in groups], trained


class DatasetTokenizer:
    """Tokenizes datasets under one run's settings, and caches their tokens in Arrow files."""

    def __init__(self, args: RecipeConfig, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.args, self.limit = args, row_limit(context_length(config), args.max_length)
        splits_rows = getattr(args, "packing", False) and getattr(args, "packing_strategy", None) != "bfd"
        whole_rows = args.method == "sft" and getattr(args, "completion_only_loss", None) is False
        self._rules: dict = {
            "max_length": _NO_LIMIT if splits_rows else self.limit,
            "every_turn": args.trains_every_answer,
            "weigher": args.token_weigher,
            "truncation": None if args.drop_long_rows else args.truncation_mode,
            "whole_rows": whole_rows and not args.trains_every_answer,
            "embeddings": config.get_text_config().vocab_size,
            "final_token": args.base_eos_token_id,
        }
        self.row_tokenizer = RowTokenizer(tokenizer, date=datetime.fromisoformat(args.began), **self._rules)

    def load(self, rows: Iterable[PlacedRow], account: Account, purpose: Purpose) -> dict[str, Split]:
        """Return the usable rows of each split, and write their tokens to the cache file that `__call__` reads."""
        columns = LANGUAGE_MODELING if purpose == "text" else self.args.collator_columns
        weigher, tokenizer = self.row_tokenizer.weigher, self.row_tokenizer.tokenizer
        features = columns.features(weighted=purpose in ("supervised", "preference") and bool(weigher))
        # A user's own class gets no cache key, since its code could change while the key stays the same.
        packages = {type(component).__module__.partition(".")[0] for component in (weigher, tokenizer)}
        key = (self._key, purpose) if packages <= {"builtins", "sprout_hf", "transformers"} else None
        tokenize = partial(_token_rows, self.row_tokenizer, columns, purpose)
        processes = getattr(self.args, "dataset_num_proc", None)
        loaded = load_splits(rows, account, TokenizeJob(tokenize, features, key, processes))
        if not features:
            return loaded
        for split in loaded.values():
            if purpose == "text":
                texts = (ids for table in split.tokens for ids in table["input_ids"].to_pylist())
                windows = (LANGUAGE_MODELING.row((window,)) for window in self.row_tokenizer.windows(texts, self.limit))
                write_dataset(windows, features, self._cache_file(split.rows, purpose))
            else:
                write_tables(split.tokens, features, self._cache_file(split.rows, purpose))
        return loaded

    def __call__(self, rows: Dataset, weighted: bool = False, plain_text: bool = False) -> Dataset:
        """Return the tokens of `rows`, which are in one of TRL's formats. Rows that cannot be used are counted.

        Only training rows are `weighted`, so that the validation loss can be compared between runs.
        """
        purpose = "text" if plain_text else self.args.purpose
        if not self._cache_file(rows, purpose).exists():
            account = Account()
            loaded = self.load(self._usable_rows(rows, account, purpose), account, purpose)
            if not loaded:
                raise account.no_rows_error(_DATASET, "train")
            account.log_remarks("train")
            rows = loaded["train"].rows
        tokens = Dataset.from_file(str(self._cache_file(rows, purpose)))
        return tokens if weighted or WEIGHTS not in tokens.column_names else tokens.remove_columns(WEIGHTS)

    def _usable_rows(self, dataset: Dataset, account: Account, purpose: Purpose) -> Iterator[PlacedRow]:
        text_field = getattr(self.args, "dataset_text_field", "text")
        if text_field not in dataset.column_names:
            text_field = "text"
        if dataset.format["type"] != "custom":  # a custom format has a transform, which must be applied
            dataset = dataset.with_format(None, dataset.format["columns"])
        for number, given in enumerate(dataset, 1):
            try:
                rows = rows_for(purpose, given, text_field)
                self.row_tokenizer.check("\n".join(strings_in(rows)))
            except UnusableRecord as problem:
                account.drop(Drop("train", _DATASET, number, problem.reason, problem.cause))
                continue
            account.counts["train"].kept += len(rows)
            for row in rows:
                yield "train", _DATASET, number, row

    def _cache_file(self, rows: Dataset, purpose: Purpose) -> Path:
        """Return the path for the tokens of `rows`. As in `datasets`, every edit of the rows changes it."""
        return temporary_path(Hasher.hash((rows._fingerprint, self._key, purpose)))

    @cached_property
    def _key(self) -> str:
        tokenizer = self.row_tokenizer.tokenizer
        template = with_fixed_date(str(tokenizer.chat_template), self.row_tokenizer.chat.date)
        special = (type(tokenizer).__name__, tokenizer.special_tokens_map, self.row_tokenizer.bos)
        vocabulary = (vocabulary_of(tokenizer), self.row_tokenizer.answer_tokens)
        inputs = (self.args.method, self.limit, self._rules, template, special, vocabulary)
        return Hasher.hash(repr(inputs))


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
