"""A recipe's data: ordinary datasets of TRL's rows, with an account of what was dropped."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_PROMPTS, SAMPLE_STORIES
from sprout_hf.data.encoding import TextCheck
from sprout_hf.data.files import Source, dataset_source, memory_source
from sprout_hf.data.records import Row
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import SPLITS, Sources
from sprout_hf.data.splits import Corpus
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import CausalLM
from sprout_hf.runs.settings import DataArguments
from sprout_hf.runs.small_data import fit_to_data
from sprout_hf.runs.stock_data import load_mixture, load_unchecked
from sprout_hf.storage import Json, public_name
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.grpo import GRPOArguments
from sprout_hf.trainers.tokens import Tokenizing, text_column

logger = logging.getLogger(__name__)

_SAMPLE = "the embedded sample (model-written)"
_SAMPLE_FILES = {"preference": SAMPLE_PAIRS, "unpaired": SAMPLE_PAIRS, "prompts": SAMPLE_PROMPTS}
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
    conflicts: list[Json] = field(default_factory=list)
    options: DataOptions = field(default_factory=DataOptions)


def load_examples(
    data_args: DataArguments,
    args: RecipeConfig,
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    *,
    rows: Collection[Row] | None = None,
    limit: int | None = None,
) -> Examples:
    """Read, check and split a recipe's data.

    Args:
        data_args: What to read, and how.
        args: The recipe's config. Settings that the user left alone may be fitted to the data.
        model, tokenizer: From `load_policy`. A row that does not fit them is dropped and counted.
        rows: Rows in memory, in place of `data_args.dataset_name`.
        limit: Read only a seeded sample of about this many records.

    Example:
        >>> examples = load_examples(data_args, args, model, tokenizer)
        >>> examples.train = examples.train.select(range(100))
    """
    examples, tokenizing = Examples(_data_name(data_args, rows)), Tokenizing(args, tokenizer, model.config)
    if data_args.dataset_streaming or data_args.streaming:
        args.dataset_preparation = "trl"
        if args.max_steps < 0 or args.token_weigher:
            raise SproutError("a streamed dataset needs --max_steps, and takes no token weights")
    if data_args.ignore_bias_buffers:
        ignored = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored

    corpus, examples.options = None, replace(data_args).resume(args.recorded)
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
        corpus = open_corpus(data_args, args, tokenizing.encoder.check, rows)
        _read_splits(examples, corpus, tokenizing, limit)
        if examples.name == _SAMPLE:
            examples.notes.clear()  # it is read as it is meant
            if isinstance(args, GRPOArguments) and args.is_unset("max_completion_length") and not args.recorded:
                args.max_completion_length = _SAMPLE_COMPLETION
                examples.notes.append(f"the sample's task is to finish within {_SAMPLE_COMPLETION} tokens")
        if examples.share_read == 1 and (note := fit_to_data(args, examples.tallies["train"], model)):
            examples.notes.append(note)
    if data_args.replay_dataset:
        # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
        options = DataOptions(exclude=None if corpus else data_args.exclude, split_by=data_args.split_by)
        options.keep_duplicates = False
        texts = Corpus([data_args.replay_dataset], "text", options.resume(args.recorded))
        texts.excluded |= corpus.excluded if corpus else set()
        examples.replay, _, examples.hashes["replay"] = tokenizing.load(texts, ["train"], limit)["train"]
        for line in texts.tallies["train"].describe_drops():
            logger.warning("Dropped from replay: %s", line)
        examples.notes += texts.notes.lines()
    return examples


def open_corpus(
    data_args: DataArguments, args: RecipeConfig, check: TextCheck | None, rows: Collection[Row] | None = None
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
        data = str(_SAMPLE_FILES.get(args.purpose, SAMPLE_STORIES))
        if options.validation_fraction is None and not options.validation:
            options.validation_fraction = _SAMPLE_VALIDATION_FRACTION
    options.resume(args.recorded)
    return Corpus([data], args.purpose, options, check, data_seed(args), for_reward=args.purpose == "prompts")


def _data_name(data_args: DataArguments, rows: Collection[Row] | None) -> str:
    if rows is not None:
        return "rows in memory"
    if data_args.datasets:
        return " + ".join(public_name(str(own.get("path"))) for own in data_args.datasets)
    return public_name(data_args.dataset_name) if data_args.dataset_name else _SAMPLE


def _read_splits(examples: Examples, corpus: Corpus, tokenizing: Tokenizing, limit: int | None) -> None:
    for split, (rows, _, sha256) in tokenizing.load(corpus, SPLITS, limit).items():
        setattr(examples, split, rows)
        examples.hashes[split] = sha256
    examples.conflicts = corpus.list_conflicts()
    examples.tallies, examples.drops, examples.notes = corpus.tallies, corpus.drops, corpus.notes.lines()
    examples.columns, examples.share_read = corpus.columns.mapping, corpus.share_read
    examples.read_as = ", ".join(dict.fromkeys(reading.name for reading in corpus.shapes.values()))
