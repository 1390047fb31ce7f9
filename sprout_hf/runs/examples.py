"""A recipe's data: ordinary datasets of TRL's rows, with an account of what was dropped."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from sprout_hf.data import version_1
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.files import Source, dataset_source, memory_source
from sprout_hf.data.records import Row
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.settings import ReadOptions
from sprout_hf.data.sources import SPLITS, Sources
from sprout_hf.data.splits import Corpus
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.data.task import Task
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import CausalLM
from sprout_hf.runs.settings import DatasetOptions
from sprout_hf.runs.small_data import fit_to_data
from sprout_hf.runs.stock_data import load_mixture, load_unchecked
from sprout_hf.runs.token_cache import tokenize_once
from sprout_hf.storage import Json, public_name
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.methods import GRPORecipeConfig
from sprout_hf.trainers.tokens import Tokenizing, text_column, workers

logger = logging.getLogger(__name__)

_SAMPLE = "the embedded sample (model-written)"
_SAMPLE_VALIDATION_FRACTION = 0.15
_SAMPLE_COMPLETION = 128  # tokens; fewer than sprout-nano takes, so that it has something to learn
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
    conflicts: list[Json] = field(default_factory=list)
    options: ReadOptions = field(default_factory=ReadOptions)


def load_examples(
    data_args: DatasetOptions,
    args: RecipeConfig,
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    *,
    rows: Collection[Row] | None = None,
    limit: int | None = None,
) -> Examples:
    """Read, check and split `data_args.dataset_name`, or `rows` in its place, or a sample of about `limit` records."""
    examples, tokenizing = Examples(_data_name(data_args, rows)), Tokenizing(args, tokenizer, model.config)
    if data_args.dataset_streaming or data_args.streaming:
        args.dataset_preparation = "trl"
        if args.max_steps < 0 or args.token_weigher:
            raise SproutError("a streamed dataset needs --max_steps, and takes no token weights")
    if data_args.ignore_bias_buffers:
        ignored = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored

    corpus, examples.options = None, _as_the_run_began(replace(data_args), args)
    if args.dataset_preparation == "trl":
        args.max_length = args.max_length or min(tokenizing.limit, _TRLS_MAX_LENGTH)
        found = load_unchecked(data_args, data_seed(args)) if rows is None else {"train": Dataset.from_list(list(rows))}
        for split, dataset in found.items():
            if limit and isinstance(dataset, Dataset):
                dataset = dataset.select(seeded_sample(range(len(dataset)), limit))
            elif limit:  # a stream has no end to sample up to
                dataset = Dataset.from_list(list(islice(dataset, limit)))
            setattr(examples, split, dataset)
        if limit and isinstance(found["train"], Dataset):
            examples.share_read = min(1.0, limit / len(found["train"]))
    else:
        corpus = open_corpus(data_args, args, tokenizing.encoder, rows)
        _read_splits(examples, corpus, tokenizing, limit)
        if examples.name == _SAMPLE:
            examples.notes.clear()  # it is read as it is meant
            if isinstance(args, GRPORecipeConfig) and args.is_unset("max_completion_length"):
                args.max_completion_length = _SAMPLE_COMPLETION
                examples.notes.append(f"the sample's task is to finish within {_SAMPLE_COMPLETION} tokens")
        if examples.share_read == 1 and (note := fit_to_data(args, examples.tallies["train"], model)):
            examples.notes.append(note)
    if data_args.replay_dataset:
        # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
        options = type(data_args)(exclude=None if corpus else data_args.exclude, keep_duplicates=False)
        options.split_by = data_args.split_by
        options = _as_the_run_began(options, args)
        texts = Corpus([data_args.replay_dataset], "text", options)
        texts.excluded |= corpus.excluded if corpus else set()
        replay = tokenize_once(texts, ["train"], tokenizing, limit, True)
        examples.replay, examples.hashes["replay"] = replay.rows["train"], replay.hashes["train"]
        for line in replay.tallies["train"].describe_drops():
            logger.warning("Dropped from replay: %s", line)
        examples.notes += replay.notes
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
        if options.validation_fraction is None and not options.validation:
            options.validation_fraction = _SAMPLE_VALIDATION_FRACTION
    options, for_reward = _as_the_run_began(options, args), args.purpose == "prompts"
    return Corpus([data], args.purpose, options, encoder, data_seed(args), workers=workers(args), for_reward=for_reward)


def _as_the_run_began(options: DatasetOptions, args: RecipeConfig) -> DatasetOptions:
    if args.origin.version_1:
        options.as_version_1 = True
        if options.validation_fraction is None:
            options.validation_fraction = version_1.VALIDATION_FRACTION
    return options.resume(args.origin.settings)


def _data_name(data_args: DatasetOptions, rows: Collection[Row] | None) -> str:
    if rows is not None:
        return "rows in memory"
    if data_args.datasets:
        return " + ".join(public_name(str(own.get("path"))) for own in data_args.datasets)
    return public_name(data_args.dataset_name) if data_args.dataset_name else _SAMPLE


def _read_splits(examples: Examples, corpus: Corpus, tokenizing: Tokenizing, limit: int | None) -> None:
    read = tokenize_once(corpus, SPLITS, tokenizing, limit)
    examples.train, examples.validation = read.rows["train"], read.rows.get("validation")
    examples.tallies, examples.hashes, examples.drops, examples.notes = (
        read.tallies,
        read.hashes,
        read.drops,
        read.notes,
    )
    examples.columns, examples.task = corpus.columns.mapping, corpus.task
    examples.read_as = ", ".join(dict.fromkeys(shape.name for shape in corpus.shapes.values()))
    examples.conflicts, examples.share_read = read.conflicts, corpus.share_read
