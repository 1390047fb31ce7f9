"""A corpus, read and tokenized: each split's rows and tokens, and the account of what was dropped."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from datasets import Dataset

from sprout_hf.data.cases import CASE
from sprout_hf.data.mapped import MappedRows
from sprout_hf.data.splits import Corpus, Example
from sprout_hf.data.spool import Spool, features_of
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.storage import Json
from sprout_hf.trainers.tokens import Sequences, Tokenizing

_LISTED_DROPS = 1_000_000


@dataclass
class Tokenized:
    """`rows` and `tokens` lack an empty split."""

    tallies: dict[str, Tally]
    drops: list[Drop] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)
    conflicts: list[Json] = field(default_factory=list)
    rows: dict[str, Dataset] = field(default_factory=dict)
    tokens: dict[str, Dataset] = field(default_factory=dict)


def tokenize(
    corpus: Corpus, splits: Sequence[str], tokenizing: Tokenizing, limit: int | None, plain_text: bool
) -> Tokenized:
    result = Tokenized(corpus.tallies)
    corpus.on_drop = lambda drop: result.drops.append(drop) if len(result.drops) < _LISTED_DROPS else None
    for split in splits:
        _add_split(result, corpus.examples(split, limit), split, tokenizing, plain_text)
        if split not in result.rows and (split == "train" or corpus.sources[split]):
            raise corpus.nothing_usable(split)
    result.conflicts = corpus.list_conflicts()
    result.notes = corpus.notes.lines()
    return result


def _add_split(
    result: Tokenized, examples: Iterator[Example], split: str, tokenizing: Tokenizing, plain_text: bool
) -> None:
    spool, digest, training = Spool(), hashlib.sha256(), split == "train"

    def kept() -> Iterator[Example]:
        for example in examples:
            spool.add(example.row)
            digest.update(example.row.get(CASE, "").encode())
            yield example

    def hashed() -> Iterator[Sequences]:
        for sequences in tokenizing.sequences(kept(), training, plain_text):
            for sequence in sequences:
                digest.update(sequence.ids.tobytes() + sequence.weights.tobytes())
            yield sequences

    with closing(spool):
        if (tokens := tokenizing.store(hashed(), training, plain_text)) is not None:
            with MappedRows(features := features_of([spool])) as rows:
                for row in spool.stored(features):
                    rows.add(row)
            result.rows[split], result.tokens[split] = rows.dataset, tokens
    result.hashes[split] = digest.hexdigest()
