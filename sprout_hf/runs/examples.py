"""A recipe's data: ordinary datasets of TRL's rows, with an account of what was dropped."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from sprout_hf.data import version_1
from sprout_hf.data.cases import CASE
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.files import Source, dataset_source, memory_source
from sprout_hf.data.mapped import MappedRows
from sprout_hf.data.records import Row
from sprout_hf.data.sources import SPLITS, Sources
from sprout_hf.data.splits import Corpus, Example
from sprout_hf.data.spool import Spool, features_of
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import CausalLM
from sprout_hf.runs.settings import DatasetOptions
from sprout_hf.runs.small_data import fit_to_data
from sprout_hf.runs.stock_data import load_mixture, load_unchecked
from sprout_hf.storage import public_name
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.methods import GRPORecipeConfig
from sprout_hf.trainers.tokens import Sequences, Tokenizing, text_column, workers

logger = logging.getLogger(__name__)

_SAMPLE = "the embedded sample (model-written)"
_SAMPLE_VALIDATION_FRACTION = 0.15
_SAMPLE_COMPLETION = 128  # tokens; fewer than sprout-nano takes, so that it has something to learn
_LISTED_DROPS = 1_000_000
_TRLS_MAX_LENGTH = 1024


@dataclass
class Examples:
    """A dataset may be edited, or replaced by another, before it goes to the trainer."""

    name: str
    read_as: str = "TRL reads it"
    train: Dataset | IterableDataset | None = None
    validation: Dataset | IterableDataset | None = None
    replay: Dataset | None = None
    tallies: dict[str, Tally] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    drops: list[Drop] = field(default_factory=list)
    share_read: float = 1.0
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # `--columns`
    task: Task = field(default_factory=Task)

    def note(self, drop: Drop) -> None:
        if len(self.drops) < _LISTED_DROPS:
            self.drops.append(drop)


def load_examples(
    data_args: DatasetOptions,
    args: RecipeConfig,
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    *,
    rows: Collection[Row] | None = None,
    limit: int | None = None,
) -> Examples:
    """Read, check and split `data_args.dataset_name`, or `rows` in its place, up to `limit` records a split."""
    examples, tokenizing = Examples(_data_name(data_args, rows)), Tokenizing(args, tokenizer, model.config)
    if data_args.dataset_streaming or data_args.streaming:
        args.dataset_preparation = "trl"
        if args.max_steps < 0 or args.token_weigher:
            raise SproutError("a streamed dataset needs --max_steps, and takes no token weights")
    if data_args.ignore_bias_buffers:
        ignored = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored

    if args.dataset_preparation == "trl":
        args.max_length = args.max_length or min(tokenizing.limit, _TRLS_MAX_LENGTH)
        found = load_unchecked(data_args, data_seed(args)) if rows is None else {"train": Dataset.from_list(list(rows))}
        for split, dataset in found.items():
            setattr(examples, split, Dataset.from_list(list(islice(dataset, limit))) if limit else dataset)
        if limit and isinstance(found["train"], Dataset):
            examples.share_read = min(1.0, limit / len(found["train"]))
    else:
        _read_splits(examples, open_corpus(data_args, args, tokenizing.encoder, rows), tokenizing, limit)
        if examples.name == _SAMPLE:
            examples.notes.clear()  # it is read as it is meant
            if isinstance(args, GRPORecipeConfig) and args.is_unset("max_completion_length"):
                args.max_completion_length = _SAMPLE_COMPLETION
                examples.notes.append(f"the sample's task is to finish within {_SAMPLE_COMPLETION} tokens")
        if examples.share_read == 1 and (note := fit_to_data(args, examples.tallies["train"], model)):
            examples.notes.append(note)
    if data_args.replay_dataset:
        # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
        options = _as_the_run_began(type(data_args)(exclude=data_args.exclude), args)
        replay = Corpus([data_args.replay_dataset], "text", options)
        examples.replay, examples.hashes["replay"] = _read(replay, "train", tokenizing, limit, plain_text=True)
        if examples.replay is None:
            raise replay.nothing_usable("train")
        for line in replay.tallies["train"].describe_drops():
            logger.warning("Dropped from replay: %s", line)
        examples.notes += replay.notes.lines()
    return examples


def open_corpus(
    data_args: DatasetOptions, args: RecipeConfig, encoder: Encoder | None, rows: Collection[Row] | None = None
) -> Corpus:
    options = replace(data_args, columns=data_args.columns or text_column(args))
    data: str | Source | Sources
    if rows is not None:
        data = memory_source(rows)
    elif options.datasets:
        mixture = {
            split: [dataset_source(own, f"datasets[{split}]")]
            for split, own in load_mixture(options, data_seed(args)).items()
        }
        data = Sources(mixture["train"], mixture.get("validation", []))
    elif options.dataset_name is not None:
        data = options.dataset_name
    else:
        data = str(options.task.samples[args.purpose])
        if options.validation_fraction is None:
            options.validation_fraction = _SAMPLE_VALIDATION_FRACTION
    options, for_reward = _as_the_run_began(options, args), args.purpose == "prompts"
    return Corpus([data], args.purpose, options, encoder, data_seed(args), workers=workers(args), for_reward=for_reward)


def _as_the_run_began(options: DatasetOptions, args: RecipeConfig) -> DatasetOptions:
    if args.origin.version_1:
        options.as_version_1 = True
        if options.validation_fraction is None:
            options.validation_fraction = version_1.VALIDATION_FRACTION
    return options


def _data_name(data_args: DatasetOptions, rows: Collection[Row] | None) -> str:
    if rows is not None:
        return "rows in memory"
    if data_args.datasets:
        return " + ".join(public_name(str(own.get("path"))) for own in data_args.datasets)
    return public_name(data_args.dataset_name) if data_args.dataset_name else _SAMPLE


def _read_splits(examples: Examples, corpus: Corpus, tokenizing: Tokenizing, limit: int | None) -> None:
    corpus.on_drop, examples.tallies = examples.note, corpus.tallies
    examples.columns, examples.task = corpus.columns.mapping, corpus.task
    examples.read_as = ", ".join(dict.fromkeys(shape.name for shape in corpus.shapes.values()))
    for split in SPLITS:
        dataset, examples.hashes[split] = _read(corpus, split, tokenizing, limit)
        setattr(examples, split, dataset)
        if dataset is None and (split == "train" or corpus.sources[split]):
            raise corpus.nothing_usable(split)
    if limit and corpus.tallies["train"].source >= limit:
        examples.share_read = corpus.share_read
    examples.notes += corpus.notes.lines()


def _read(
    corpus: Corpus, split: str, tokenizing: Tokenizing, limit: int | None, plain_text: bool = False
) -> tuple[Dataset | None, str]:
    """A split's rows, and the hash of their tokens."""
    spool, digest, training = Spool(), hashlib.sha256(), split == "train"

    def kept() -> Iterator[Example]:
        for example in corpus.examples(split, limit):
            spool.add(example.row)
            digest.update(example.row.get(CASE, "").encode())
            yield example

    def hashed() -> Iterator[Sequences]:
        for sequences in tokenizing.sequences(kept(), training, plain_text):
            for sequence in sequences:
                digest.update(sequence.ids.tobytes() + sequence.weights.tobytes())
            yield sequences

    with closing(spool):
        if (tokens := tokenizing.store(hashed(), training, plain_text)) is None:
            return None, digest.hexdigest()
        with MappedRows(features := features_of([spool])) as rows:
            for row in spool.stored(features):
                rows.add(row)
    tokenizing.remember(rows.dataset, tokens, training, plain_text)
    return rows.dataset, digest.hexdigest()
