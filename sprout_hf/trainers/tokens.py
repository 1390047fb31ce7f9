"""The recipes' tokenization: rows through the package's `Encoder`, into the columns that TRL's collators read."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset, Features, List, Value
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sprout_hf.data.encoding import IGNORE, Encoder, Tokens
from sprout_hf.data.files import dataset_source
from sprout_hf.data.mapped import MappedRows
from sprout_hf.data.records import Row
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.splits import Corpus, Example
from sprout_hf.data.version_1 import Version1Encoder
from sprout_hf.loading.models import context_of, row_limit
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

WEIGHTS = "token_weights"  # one for each label of a row, or in a pair, of the chosen side

Sequences = tuple[Tokens, ...]  # a row's one, or a pair's two


@dataclass(frozen=True)
class Layout:
    columns: tuple[str, ...]
    values: Callable[..., tuple[np.ndarray, ...]]  # from a row's sequences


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
_LAYOUTS = {
    "pretrain": _SFT,
    "sft": _SFT,
    "dpo": Layout(("prompt_ids", "chosen_ids", "rejected_ids"), _dpo_values),
    "orpo": Layout((*_ORPO_COLUMNS, "chosen_labels", "rejected_labels"), _orpo_values),
    "kto": Layout(("prompt_ids", "completion_ids", "label"), _kto_values),
    "grpo": Layout(("prompt_ids",), lambda sequence: (sequence.ids,)),
}


class Tokenizing:
    """How one run turns rows into tokens."""

    # `load_examples` needs a row's tokens to know whether it fits. They are kept for as long as its dataset lives.
    _known: WeakKeyDictionary[Dataset, tuple[object, Dataset]] = WeakKeyDictionary()

    def __init__(self, args: RecipeConfig, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.args, self.limit = args, row_limit(context_of(config), args.max_length)
        splits_rows = getattr(args, "packing", False) and getattr(args, "packing_strategy", None) != "bfd"
        every_turn = args.trains_every_answer
        self.encoder = (Version1Encoder if args.origin.version_1 else Encoder)(
            tokenizer,
            2**62 if splits_rows else self.limit,
            every_turn,
            args.token_weigher,
            truncation=None if args.drops_long_rows else args.truncation_mode,
            whole_rows=args.method == "sft" and getattr(args, "completion_only_loss", None) is False and not every_turn,
            date=args.origin.date,
            embeddings=config.get_text_config().vocab_size,
            final_token=args.base_eos_token_id,
        )

    def sequences(self, examples: Iterable[Example], training: bool, plain_text: bool = False) -> Iterator[Sequences]:
        if plain_text or self.args.purpose == "text":
            return ((window,) for window in self.encoder.windows((e.row["text"] for e in examples), self.limit))
        if self.args.purpose == "unpaired":
            return ((Tokens(e.tokens[-1].ids, e.tokens[-1].weights * (1 if e.row["label"] else -1)),) for e in examples)
        # Validation is not weighted, so that its loss can be compared between runs.
        rows = (tuple(t if training else Tokens(t.ids, np.sign(t.weights)) for t in e.tokens) for e in examples)
        return rows if self.args.purpose == "preference" else ((sequence,) for row in rows for sequence in row)

    def store(self, rows: Iterable[Sequences], training: bool, plain_text: bool = False) -> Dataset | None:
        layout = _SFT if plain_text else _LAYOUTS[self.args.method]
        features = Features(
            {name: Value("bool") if name == "label" else List(Value("int32")) for name in layout.columns}
        )
        if weighted := training and not plain_text and self.encoder.weigher is not None:
            features[WEIGHTS] = List(Value("float32"))
        with MappedRows(features) as stored:
            for sequences in rows:
                row: Row = dict(zip(layout.columns, layout.values(*sequences), strict=True))
                stored.add(row | {WEIGHTS: sequences[0].document().weights} if weighted else row)
        return stored.dataset

    def remember(self, rows: Dataset, tokens: Dataset, training: bool, plain_text: bool = False) -> None:
        self._known[rows] = self._key(rows, training, plain_text), tokens

    def __call__(self, rows: Dataset, training: bool, plain_text: bool = False) -> Dataset:
        """The tokens of `rows`, in any shape that the reader knows. Those that cannot be used are counted."""
        key, tokens = self._known.get(rows, (None, None))
        if tokens is not None and key == self._key(rows, training, plain_text):
            return tokens
        options = ReadOptions(validation_fraction=0, keep_duplicates=True, columns=text_column(self.args, rows))
        options.resume(self.args.origin.settings).as_version_1 = self.args.origin.version_1
        purpose = "text" if plain_text else self.args.purpose
        corpus = Corpus(
            [dataset_source(rows, "the dataset")], purpose, options, self.encoder, workers=workers(self.args)
        )
        tokens = self.store(self.sequences(corpus.examples("train"), training, plain_text), training, plain_text)
        if tokens is None:
            raise corpus.nothing_usable("train")
        for line in corpus.tallies["train"].describe_drops():
            logger.warning("Dropped: %s", line)
        for line in corpus.notes.lines():
            logger.warning("Note: %s", line)
        return tokens

    @property
    def rules(self) -> tuple[object, ...]:
        own = self.encoder
        return (
            own.max_length,
            own.every_turn,
            own.weigher,
            own.truncation,
            own.whole_rows,
            own.embeddings,
            own.final_token,
        )

    def _key(self, rows: Dataset, training: bool, plain_text: bool) -> object:
        tokenizer = self.encoder.tokenizer
        vocabulary = (id(tokenizer), len(tokenizer), tokenizer.chat_template, tokenizer.eos_token)
        return self.args.method, training, plain_text, rows.format, self.args.origin, self.rules, vocabulary


def text_column(args: RecipeConfig, rows: Dataset | None = None) -> str | None:
    """TRL's `dataset_text_field`, as the reader's `columns`."""
    name = getattr(args, "dataset_text_field", "text")
    return f"text={name}" if name != "text" and (rows is None or name in rows.column_names) else None


def workers(args: RecipeConfig) -> int | None:
    return getattr(args, "dataset_num_proc", None)
