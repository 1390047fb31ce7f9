"""The recipes' tokenization: rows through the package's `RowTokenizer`, into the columns that TRL's collators read."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sprout_hf.data.arrow import RowTokenizing, Split, load_splits, temporary_path, write_dataset, write_tables
from sprout_hf.data.chat import dated
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.formats import Purpose
from sprout_hf.data.records import Note, Row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import dataset_source
from sprout_hf.data.tokenization import IGNORE, RowTokenizer, Tokens
from sprout_hf.loading.models import context_of, row_limit
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

WEIGHTS = "token_weights"  # one for each label of a row, or in a pair, of the chosen side

Sequences = tuple[Tokens, ...]  # a row's one, or a pair's two


@dataclass(frozen=True)
class Layout:
    """The token columns that one of TRL's collators reads."""

    columns: tuple[str, ...]
    values: Callable[..., tuple[np.ndarray, ...]]  # from a row's sequences

    def row(self, sequences: Sequences) -> Row:
        return dict(zip(self.columns, self.values(*sequences), strict=True))

    def features(self, weighted: bool) -> Features:
        columns = {name: Value("bool") if name == "label" else List(Value("int32")) for name in self.columns}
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
    """An undesirable answer has negative weights. Only the last one is scored."""
    scored = sequence.weights != 0
    start = np.flatnonzero(scored[1:] & ~scored[:-1])[-1] + 1
    return sequence.ids[:start], sequence.ids[start:], sequence.weights[start] > 0


_SFT = Layout(("input_ids", "labels"), lambda sequence: (sequence.ids, _labels(sequence)))
_ORPO_COLUMNS = [
    f"{side}_{name}" for side in ("prompt", "chosen", "rejected") for name in ("input_ids", "attention_mask")
]
LAYOUTS = {
    "pretrain": _SFT,
    "sft": _SFT,
    "dpo": Layout(("prompt_ids", "chosen_ids", "rejected_ids"), _dpo_values),
    "orpo": Layout((*_ORPO_COLUMNS, "chosen_labels", "rejected_labels"), _orpo_values),
    "kto": Layout(("prompt_ids", "completion_ids", "label"), _kto_values),
    "grpo": Layout((), lambda sequence: ()),
}


def _token_rows(
    row_tokenizer: RowTokenizer, layout: Layout, purpose: Purpose, row: Row, notes: list[Note]
) -> tuple[list[Row], int | None]:
    """Tokenize one row for `layout`. This runs in the workers of `Dataset.map`."""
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
    return [layout.row(group) | {WEIGHTS: group[0].sequence().weights} for group in groups], trained


class Tokenizing:
    """How one run turns rows into tokens."""

    def __init__(self, args: RecipeConfig, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.args, self.limit = args, row_limit(context_of(config), args.max_length)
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
        """Read the rows that can be tokenized. Their tokens go into the cache file in which `__call__` will look."""
        purpose, layout = corpus.purpose, _SFT if corpus.purpose == "text" else LAYOUTS[self.args.method]
        features = layout.features(
            weighted=purpose in ("supervised", "preference") and bool(self.row_tokenizer.weigher)
        )
        # The code of a user's own class could change without a trace in the key.
        packages = {
            type(part).__module__.partition(".")[0]
            for part in (self.row_tokenizer.weigher, self.row_tokenizer.tokenizer)
        }
        key = (self._key, purpose) if packages <= {"builtins", "sprout_hf", "transformers"} else None
        tokenize = partial(_token_rows, self.row_tokenizer, layout, purpose)
        processes = getattr(self.args, "dataset_num_proc", None)
        loaded = load_splits(corpus, splits, limit, RowTokenizing(tokenize, features, key, processes))
        for split in splits:
            if split not in loaded and (split == "train" or corpus.sources[split]):
                raise corpus.nothing_usable(split)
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
            corpus = Corpus(
                [dataset_source(rows, "the dataset")],
                purpose,
                options.resume(self.args.recorded),
                self.row_tokenizer.check,
            )
            rows = self.load(corpus, ["train"])["train"].rows
            for line in corpus.counts["train"].describe_drops():
                logger.warning("Dropped: %s", line)
            for line in corpus.notes.lines():
                logger.warning("Note: %s", line)
        tokens = Dataset.from_file(str(self._cache_file(rows, purpose)))
        return tokens if weighted or WEIGHTS not in tokens.column_names else tokens.remove_columns(WEIGHTS)

    def _cache_file(self, rows: Dataset, purpose: Purpose) -> Path:
        """As in `datasets`, it goes by the fingerprint of the rows, which every edit changes."""
        return temporary_path(Hasher.hash((rows._fingerprint, self._key, purpose)))

    @cached_property
    def _key(self) -> str:
        tokenizer = self.row_tokenizer.tokenizer
        template = dated(str(tokenizer.chat_template), self.row_tokenizer.chat.date)
        special = (type(tokenizer).__name__, tokenizer.special_tokens_map, self.row_tokenizer.bos)
        return Hasher.hash(
            repr((self.args.method, self.limit, self._rules, template, special, vocabulary_of(tokenizer)))
        )


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())


def text_column(args: RecipeConfig, rows: Dataset | None = None) -> str | None:
    """TRL's `dataset_text_field`, as the reader's `columns`."""
    name = getattr(args, "dataset_text_field", "text")
    return f"text={name}" if name != "text" and (rows is None or name in rows.column_names) else None
