"""Tokenize a recipe's rows with `RowTokenizer`, into the columns that TRL's collators read, and cache the result."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sprout_hf.data.arrow import Split, TokenizeJob, load_splits, temporary_path, write_dataset, write_tables
from sprout_hf.data.chat import with_fixed_date
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.formats import Purpose
from sprout_hf.data.records import Note, Row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import dataset_source
from sprout_hf.data.tokenization import IGNORE, RowTokenizer, Tokens
from sprout_hf.loading.models import context_length, row_limit
from sprout_hf.trainers.configs import RecipeConfig

WEIGHTS = "token_weights"  # the column with a weight for each label of a row, or of a pair's chosen side

Sequences = tuple[Tokens, ...]  # one sequence for a row, or two for a preference pair


@dataclass(frozen=True)
class TokenColumns:
    """The token columns that one of TRL's collators reads."""

    names: tuple[str, ...]
    values: Callable[..., tuple[np.ndarray, ...]]  # computes the columns from a row's sequences

    def row(self, sequences: Sequences) -> Row:
        return dict(zip(self.names, self.values(*sequences), strict=True))

    def features(self, weighted: bool) -> Features:
        columns = {name: Value("bool") if name == "label" else List(Value("int32")) for name in self.names}
        return Features(columns | ({WEIGHTS: List(Value("float32"))} if weighted else {}))


def _labels(sequence: Tokens) -> np.ndarray:
    return np.where(sequence.weights != 0, sequence.ids, IGNORE).astype(np.int32)


def _answer_start(sequence: Tokens) -> int:
    return int(np.flatnonzero(sequence.weights)[0])


def _dpo_values(chosen: Tokens, rejected: Tokens) -> tuple[np.ndarray, ...]:
    start = _answer_start(chosen)
    return chosen.ids[:start], chosen.ids[start:], rejected.ids[start:]


def _orpo_values(chosen: Tokens, rejected: Tokens) -> tuple[np.ndarray, ...]:
    prompt = chosen.ids[: _answer_start(chosen)]
    masked = (array for ids in (prompt, chosen.ids, rejected.ids) for array in (ids, np.ones_like(ids)))
    return *masked, _labels(chosen), _labels(rejected)


def _kto_values(sequence: Tokens) -> tuple[np.ndarray, ...]:
    """Return the prompt, the last answer and its label. An undesirable answer has negative weights."""
    scored = sequence.weights != 0
    start = np.flatnonzero(scored[1:] & ~scored[:-1])[-1] + 1
    return sequence.ids[:start], sequence.ids[start:], sequence.weights[start] > 0


_SFT = TokenColumns(("input_ids", "labels"), lambda sequence: (sequence.ids, _labels(sequence)))
_ORPO_COLUMNS = [
    f"{side}_{name}" for side in ("prompt", "chosen", "rejected") for name in ("input_ids", "attention_mask")
]
TOKEN_COLUMNS = {
    "pretrain": _SFT,
    "sft": _SFT,
    "dpo": TokenColumns(("prompt_ids", "chosen_ids", "rejected_ids"), _dpo_values),
    "orpo": TokenColumns((*_ORPO_COLUMNS, "chosen_labels", "rejected_labels"), _orpo_values),
    "kto": TokenColumns(("prompt_ids", "completion_ids", "label"), _kto_values),
    "grpo": TokenColumns((), lambda sequence: ()),
}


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
    if purpose == "unpaired":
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
            "max_length": 2**62 if splits_rows else self.limit,
            "every_turn": args.trains_every_answer,
            "weigher": args.token_weigher,
            "truncation": None if args.drop_long_rows else args.truncation_mode,
            "whole_rows": whole_rows and not args.trains_every_answer,
            "embeddings": config.get_text_config().vocab_size,
            "final_token": args.base_eos_token_id,
        }
        self.row_tokenizer = RowTokenizer(tokenizer, date=datetime.fromisoformat(args.began), **self._rules)

    def load(self, corpus: Corpus, splits: Sequence[str], limit: int | None = None) -> dict[str, Split]:
        """Return the usable rows of each split, and write their tokens to the cache file that `__call__` reads."""
        purpose, columns = corpus.purpose, _SFT if corpus.purpose == "text" else TOKEN_COLUMNS[self.args.method]
        weigher, tokenizer = self.row_tokenizer.weigher, self.row_tokenizer.tokenizer
        features = columns.features(weighted=purpose in ("supervised", "preference") and bool(weigher))
        # A user's own class gets no cache key, since its code could change while the key stays the same.
        packages = {type(component).__module__.partition(".")[0] for component in (weigher, tokenizer)}
        key = (self._key, purpose) if packages <= {"builtins", "sprout_hf", "transformers"} else None
        tokenize = partial(_token_rows, self.row_tokenizer, columns, purpose)
        processes = getattr(self.args, "dataset_num_proc", None)
        loaded = load_splits(corpus, splits, limit, TokenizeJob(tokenize, features, key, processes))
        for split in splits:
            is_required = split == "train" or (corpus.sources[split] and not corpus.counts[split].reasons["trained"])
            if is_required and split not in loaded:
                raise corpus.no_rows_error(split)
        for rows, tokens, _ in loaded.values() if features else ():
            if purpose == "text":
                texts = (ids for table in tokens for ids in table["input_ids"].to_pylist())
                windows = (_SFT.row((window,)) for window in self.row_tokenizer.windows(texts, self.limit))
                write_dataset(windows, features, self._cache_file(rows, purpose))
            else:
                write_tables(tokens, features, self._cache_file(rows, purpose))
        return loaded

    def __call__(self, rows: Dataset, weighted: bool = False, plain_text: bool = False) -> Dataset:
        """Return the tokens of `rows`, in any format that the reader knows. Rows that cannot be used are counted.

        Only training rows are `weighted`, so that the validation loss can be compared between runs.
        """
        purpose = "text" if plain_text else self.args.purpose
        if not self._cache_file(rows, purpose).exists():
            options = DataOptions(validation_fraction=0, keep_duplicates=True, derive_instructions=False)
            options.columns = text_column(self.args, rows)
            source = dataset_source(rows, "the dataset")
            corpus = Corpus([source], purpose, options.resume(self.args.recorded), self.row_tokenizer.check)
            rows = self.load(corpus, ["train"])["train"].rows
            corpus.log_remarks("train")
        tokens = Dataset.from_file(str(self._cache_file(rows, purpose)))
        return tokens if weighted or WEIGHTS not in tokens.column_names else tokens.remove_columns(WEIGHTS)

    def _cache_file(self, rows: Dataset, purpose: Purpose) -> Path:
        """Return the path for the tokens of `rows`. As in `datasets`, every edit of the rows changes it."""
        return temporary_path(Hasher.hash((rows._fingerprint, self._key, purpose)))

    @cached_property
    def _key(self) -> str:
        tokenizer = self.row_tokenizer.tokenizer
        template = with_fixed_date(str(tokenizer.chat_template), self.row_tokenizer.chat.date)
        special = (type(tokenizer).__name__, tokenizer.special_tokens_map, self.row_tokenizer.bos)
        inputs = (self.args.method, self.limit, self._rules, template, special, vocabulary_of(tokenizer))
        return Hasher.hash(repr(inputs))


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())


def text_column(args: RecipeConfig, rows: Dataset | None = None) -> str | None:
    """Translate TRL's `dataset_text_field` into a value for `DataOptions.columns`."""
    name = getattr(args, "dataset_text_field", "text")
    return f"text={name}" if name != "text" and (rows is None or name in rows.column_names) else None
