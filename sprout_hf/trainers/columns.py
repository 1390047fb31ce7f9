"""The token columns that TRL's collators read. Each method's config names those of its own collator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from datasets import Features, List, Value

from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import IGNORE, Tokens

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


def labels_of(sequence: Tokens) -> np.ndarray:
    return np.where(sequence.weights != 0, sequence.ids, IGNORE).astype(np.int32)


def answer_start(sequence: Tokens) -> int:
    return int(np.flatnonzero(sequence.weights)[0])


LANGUAGE_MODELING = TokenColumns(("input_ids", "labels"), lambda sequence: (sequence.ids, labels_of(sequence)))
NO_COLUMNS = TokenColumns((), lambda sequence: ())
