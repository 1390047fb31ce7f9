"""A recipe's data as tokens: memory-mapped `Dataset`s, with an account of what was dropped."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.data.encoding import Encoder, Tokens
from sprout_hf.data.records import Row
from sprout_hf.data.shapes import Purpose
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.splits import Corpus
from sprout_hf.data.tally import Drop
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import context_of, row_limit
from sprout_hf.storage import public_name
from sprout_hf.stories.reading import StoryOptions
from sprout_hf.stories.weights import Emphasis
from sprout_hf.trainers.configs import TOKEN_WEIGHTS, DataArguments

logger = logging.getLogger(__name__)

PURPOSES: dict[str, Purpose] = {"pretrain": "text", "sft": "supervised", "dpo": "preference", "orpo": "preference"}
_SAMPLE_VALIDATION_FRACTION = 0.15
_LISTED_DROPS = 1_000_000
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.list_(pa.int32())), "weights": pa.list_(pa.list_(pa.float32()))})


@dataclass
class Examples:
    """Each row has one sequence, or for a pair, the chosen and the rejected one."""

    name: str
    corpus: Corpus
    train: Any = None
    validation: Any = None
    replay: Any = None
    hashes: dict[str, str] = field(default_factory=dict)
    drops: list[Drop] = field(default_factory=list)
    first_rows: list[Row] = field(default_factory=list)


def open_corpus(data_args: DataArguments, args: Any, encoder: Encoder | None, rows: Any = None) -> Corpus:
    purpose, options = PURPOSES[args.method], data_args
    data = rows if rows is not None else data_args.dataset_name
    if data is None:
        data = str(SAMPLE_PAIRS if purpose == "preference" else SAMPLE_STORIES)
        if data_args.validation_fraction == StoryOptions.validation_fraction:
            options = replace(data_args, validation_fraction=_SAMPLE_VALIDATION_FRACTION)
    return Corpus.of(data, purpose, options=options, encoder=encoder, seed=data_seed(args))


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def load_examples(
    data_args: DataArguments, args: Any, model: Any, tokenizer: Any, *, rows: Any = None, limit: int | None = None
) -> Examples:
    """Read, check and tokenize `data_args.dataset_name`, or `rows` in its place, up to `limit` records a split."""
    max_length = row_limit(context_of(model.config), args.max_length)
    every_turn = getattr(args, "assistant_only_loss", False)
    emphasis = Emphasis(*(getattr(args, name, 1.0) for name in TOKEN_WEIGHTS))
    encoder = Encoder(tokenizer, max_length, every_turn, emphasis if emphasis != Emphasis() else None)
    corpus = open_corpus(data_args, args, encoder, rows)
    examples = Examples(_data_name(data_args, rows), corpus)
    corpus.on_drop = lambda drop: len(examples.drops) < _LISTED_DROPS and examples.drops.append(drop)  # type: ignore[func-returns-value]

    for split in SPLITS:
        dataset, examples.hashes[split] = _store(_sequences(examples, split, encoder, limit))
        setattr(examples, split, dataset)
        if dataset is None and (split == "train" or corpus.sources[split]):
            raise corpus.nothing_usable(split)
    if data_args.replay_dataset:
        # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
        replay = Corpus([data_args.replay_dataset], "text", StoryOptions(exclude=data_args.exclude))
        texts = (example.row["text"] for example in replay.examples("train", limit))
        examples.replay, examples.hashes["replay"] = _store((window,) for window in encoder.windows(texts))
        if examples.replay is None:
            raise replay.nothing_usable("train")
        for line in replay.tallies["train"].describe_drops():
            logger.warning("Dropped from replay: %s", line)
    return examples


def _data_name(data_args: DataArguments, rows: Any) -> str:
    if rows is not None:
        return "rows in memory"
    return public_name(data_args.dataset_name) if data_args.dataset_name else "the embedded sample (model-written)"


def _sequences(examples: Examples, split: str, encoder: Encoder, limit: int | None) -> Iterator[tuple[Tokens, ...]]:
    stream = examples.corpus.examples(split, limit)
    if examples.corpus.purpose == "text":
        yield from ((window,) for window in encoder.windows(example.row["text"] for example in stream))
        return
    for example in stream:
        if split == "train" and len(examples.first_rows) < 100:
            examples.first_rows.append(example.row)
        # Validation is not weighted, so that its loss can be compared between runs.
        yield tuple(t if split == "train" else Tokens(t.ids, np.sign(t.weights)) for t in example.tokens)


def _store(rows: Iterable[tuple[Tokens, ...]]) -> tuple[Dataset | None, str]:
    """Rows in a mapped file that is deleted at once, so that no cache can go stale or be left behind."""
    rows, digest, count = iter(rows), hashlib.sha256(), 0
    with tempfile.TemporaryDirectory(prefix="sprout-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "rows.arrow"))
        try:
            with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
                while batch := list(islice(rows, 1000)):
                    ids, weights = ([[getattr(t, name) for t in row] for row in batch] for name in ("ids", "weights"))
                    writer.write_table(pa.table([ids, weights], schema=_SCHEMA))
                    for sequence in (sequence for row in batch for sequence in row):
                        digest.update(sequence.ids.tobytes() + sequence.weights.tobytes())
                    count += len(batch)
        except OSError as error:
            raise SproutError(f"cannot keep the tokens in {Path(folder).parent} ({error}); set TMPDIR") from error
        return Dataset.from_file(path) if count else None, digest.hexdigest()


def read_tokens(dataset: Dataset, indices: Sequence[int]) -> list[tuple[Tokens, ...]]:
    rows = []
    for index in indices:
        table = dataset.data.fast_slice(int(index), 1)
        sequences = zip(table["input_ids"][0].values, table["weights"][0].values, strict=True)
        rows.append(tuple(Tokens(ids.values.to_numpy(), weights.values.to_numpy()) for ids, weights in sequences))
    return rows
