"""A recipe's `DataArguments`, and `load_examples`, which reads its data into datasets of TRL's rows."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import cast

import datasets
import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase
from trl import DatasetMixtureConfig, get_dataset
from trl.scripts.utils import DatasetConfig

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_PROMPTS, SAMPLE_STORIES
from sprout_hf.data.columns import spelt_as_trained
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.holdout import seeded_sample
from sprout_hf.data.records import Counts, Drop, Row
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import SPLITS, Source, Sources, dataset_source, memory_source, uncounted_downloads
from sprout_hf.data.task import Task
from sprout_hf.data.templates import add_tools, has_defaults
from sprout_hf.data.tokenization import TextCheck
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.models import CausalLM
from sprout_hf.loading.tasks import load_task
from sprout_hf.options import option
from sprout_hf.runs.small_files import fit_defaults, is_small_task
from sprout_hf.runs.trained_rows import TrainedRows
from sprout_hf.storage import Json, public_name
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.tokens import DatasetTokenizer, text_column

logger = logging.getLogger(__name__)

Splits = dict[str, Dataset | IterableDataset]  # train, and validation if there is one

_SAMPLE = "the embedded sample (model-written)"
_SAMPLE_FILES = {"preference": SAMPLE_PAIRS, "unpaired": SAMPLE_PAIRS, "prompts": SAMPLE_PROMPTS}
_SAMPLE_VALIDATION_FRACTION = 0.15
_SAMPLE_COMPLETION = 128  # tokens; fewer than sprout-nano takes, so that it has something to learn
_TRLS_MAX_LENGTH = 1024


@dataclass
class DataArguments(DataOptions):
    """Which data a recipe reads, and how: `DataOptions`, plus the dataset's name and the settings of TRL's scripts.

    Example:
        >>> data_args = DataArguments(dataset_name="tickets.csv", columns="prompt=Message,completion=Team")
    """

    dataset_name: list[str] | str | None = field(
        default=None, metadata={"help": "Files, folders or Hub datasets. By default an embedded sample.", "nargs": "+"}
    )
    replay_dataset: str | None = option(None, "Plain text to mix into every step, which holds the base loss.")
    _: KW_ONLY
    dataset_streaming: bool = option(False, "Stream the dataset, which needs --max_steps. TRL then prepares it.")
    datasets: list[dict] | None = field(default=None, metadata={"help": "In a config: TRL's mixture of datasets."})
    streaming: bool = option(False, "Stream the mixture.")
    test_split_size: float | None = option(None, "The share of the mixture to validate on.")
    ignore_bias_buffers: bool = option(False, "Keep DDP from syncing the model's boolean buffers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset_name, list) and len(self.dataset_name) == 1:
            (self.dataset_name,) = self.dataset_name
        if self.datasets and self.dataset_name:
            raise SproutError("give `datasets` or --dataset_name, not both")
        if not self.datasets and (self.streaming or self.test_split_size):
            raise SproutError(
                "streaming and test_split_size are for `datasets`; see --dataset_streaming and --validation_fraction"
            )

    @property
    def dataset_names(self) -> list[str]:
        names = [self.dataset_name] if isinstance(self.dataset_name, str) else self.dataset_name or ()
        return [name if isinstance(name, str) else str(name) for name in names]


# The data settings that also apply when TRL prepares the dataset.
_FOR_TRL = {"dataset_config", "dataset_train_split", "dataset_test_split", "exclude"}
_FOR_TRL |= {field.name for field in fields(DataArguments)} - {field.name for field in fields(DataOptions)}


def _load_mixture(options: DataArguments, seed: int) -> Splits:
    with uncounted_downloads(), as_sprout_error("cannot load `datasets`"):
        listed = [DatasetConfig(**entry) for entry in options.datasets or []]
        whole = get_dataset(DatasetMixtureConfig(listed, options.streaming))["train"]
        if options.test_split_size is None:
            return {"train": whole}
        # TRL's own split has no seed, so a resumed run would get other rows.
        splits = whole.train_test_split(options.test_split_size, seed=seed)
    return {"train": splits["train"], "validation": splits["test"]}


def _load_for_trl(options: DataArguments, seed: int) -> Splits:
    """Load the dataset as it is, for TRL to prepare, and refuse the settings that would then be ignored."""
    for setting in fields(options):
        for_reader = setting.name not in _FOR_TRL or (setting.name == "exclude" and not options.replay_dataset)
        if for_reader and getattr(options, setting.name) != setting.default:
            raise SproutError(f"--{setting.name} is for the package's own reader, and TRL prepares this dataset")
    if options.datasets:
        return _load_mixture(options, seed)
    if not isinstance(name := options.dataset_name, str):
        raise SproutError("TRL's preparation needs one --dataset_name")
    path = Path(name).expanduser().absolute()
    where = {"path": str(path.parent), "data_files": path.name} if path.is_file() else {"path": name}
    with uncounted_downloads(), as_sprout_error(f"cannot load {name}"):
        loaded = datasets.load_dataset(**where, name=options.dataset_config, streaming=options.dataset_streaming)
    keys = {"train": "train", "validation": "test"} | options.named_splits
    if missing := [key for key in keys.values() if key not in loaded and key != "test"]:
        raise SproutError(f"{name} has no split {missing[0]!r}, only: {', '.join(loaded)}")
    return {split: loaded[key] for split, key in keys.items() if key in loaded}


@dataclass
class Examples:
    """A recipe's datasets, with an account of how they were read and what was dropped.

    A dataset may be edited, or replaced by another, before it goes to the trainer.
    """

    name: str
    read_as: str = "TRL reads it"
    train: Dataset | IterableDataset | None = None
    validation: Dataset | IterableDataset | None = None
    replay: Dataset | None = None
    counts: dict[str, Counts] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    drops: list[Drop] = field(default_factory=list)
    fraction_read: float = 1.0  # below 1 if only a sample of the data was read
    notes: list[str] = field(default_factory=list)
    given_task: Task = field(default_factory=Task)  # the user's `--columns` and `--schema`
    corrected_model: str | None = None  # whose answers the data's corrections were made to
    is_model_labelled: bool = False  # whether the held-out answers are a model's predictions
    refused_validation: list[Row] = field(default_factory=list)  # held-out rows that count only in the final score
    trained_before: TrainedRows = field(default_factory=TrainedRows)  # the rows of the starting model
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
        model, tokenizer: From `load_policy`. A row that does not fit them is dropped and counted. If the rows have
            tools and the chat template has none, they are added to it.
        rows: Rows in memory, in place of `data_args.dataset_name`.
        limit: Read only a seeded sample of about this many records.

    Example:
        >>> examples = load_examples(data_args, args, model, tokenizer)
        >>> examples.train = examples.train.select(range(100))
    """
    examples, tokenizing = Examples(_data_name(data_args, rows)), DatasetTokenizer(args, tokenizer, model.config)
    if data_args.dataset_streaming or data_args.streaming:
        args.dataset_preparation = "trl"
        if args.max_steps < 0 or args.token_weigher:
            raise SproutError("a streamed dataset needs --max_steps, and takes no token weights")
    if data_args.ignore_bias_buffers:
        ignored = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored

    examples.trained_before = TrainedRows.of(tokenizer.name_or_path if args.method != "pretrain" else None)
    corpus, examples.options = None, replace(data_args).resume(args.recorded)
    if args.dataset_preparation == "trl":
        args.max_length = args.max_length or min(tokenizing.limit, _TRLS_MAX_LENGTH)
        splits = _load_for_trl(data_args, data_seed(args)) if rows is None else {"train": Dataset.from_list(list(rows))}
        for split, dataset in splits.items():
            if limit and isinstance(dataset, Dataset):
                dataset = dataset.select(seeded_sample(range(len(dataset)), limit))
            elif limit:  # a stream has no length, so take its first rows
                dataset = Dataset.from_list(list(islice(dataset, limit)))
            setattr(examples, split, dataset)
        if limit and isinstance(splits["train"], Dataset):
            examples.fraction_read = min(1.0, limit / len(splits["train"]))
    else:
        inherited = Task() if args.method == "pretrain" else load_task(tokenizer.name_or_path)
        as_trained = replace(data_args, columns=spelt_as_trained(data_args.columns, inherited.columns))
        corpus = open_corpus(as_trained, args, tokenizing.row_tokenizer.check, rows)
        if has_defaults(tokenizer):
            corpus.stated.continue_with(inherited.tools)
        if examples.trained_before.hashes:
            corpus.was_trained = examples.trained_before.__contains__
        if corpus.uses_tools and corpus.options.reader_version > 1:
            add_tools(tokenizer)
        _read_splits(examples, corpus, tokenizing, limit)
        if examples.name == _SAMPLE:
            examples.notes.clear()  # the embedded sample needs no notes on how it was read
            if args.method == "grpo" and args.is_unset("max_completion_length") and not args.recorded:
                vars(args)["max_completion_length"] = _SAMPLE_COMPLETION
                examples.notes.append(f"the sample's task is to finish within {_SAMPLE_COMPLETION} tokens")
        if examples.fraction_read == 1 and is_small_task(args, examples.counts["train"]):
            train = cast(Dataset, examples.train)
            examples.notes += fit_defaults(args, train, tokenizing(train), model)
    if data_args.replay_dataset:
        # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
        options = DataOptions(exclude=None if corpus else data_args.exclude, split_by=data_args.split_by)
        options.keep_duplicates = False
        texts = Corpus([data_args.replay_dataset], "text", options.resume(args.recorded))
        texts.excluded |= corpus.excluded if corpus else set()
        examples.replay, _, examples.hashes["replay"] = tokenizing.load(texts, ["train"], limit)["train"]
        for line in texts.counts["train"].describe_drops():
            logger.warning("Dropped from replay: %s", line)
        examples.notes += texts.notes.lines()
    return examples


def open_corpus(
    data_args: DataArguments, args: RecipeConfig, check: TextCheck | None, rows: Collection[Row] | None = None
) -> Corpus:
    """Open the rows in memory, the mixture or the named dataset, or else the embedded sample."""
    options = replace(data_args, columns=data_args.columns or text_column(args))
    data: Sequence[str | Source | Sources]
    if rows is not None:
        data = [memory_source(rows)]
    elif options.datasets:
        mixture = {
            split: [dataset_source(dataset, f"datasets[{split}]")]
            for split, dataset in _load_mixture(options, data_seed(args)).items()
        }
        data = [Sources(mixture["train"], mixture.get("validation", []))]
    elif options.dataset_name is not None:
        data = options.dataset_names
    else:
        data = [str(_SAMPLE_FILES.get(args.purpose, SAMPLE_STORIES))]
        if options.validation_fraction is None and not options.validation:
            options.validation_fraction = _SAMPLE_VALIDATION_FRACTION
    options.resume(args.recorded)
    return Corpus(data, args.purpose, options, check, data_seed(args), for_reward=args.purpose == "prompts")


def _data_name(data_args: DataArguments, rows: Collection[Row] | None) -> str:
    if rows is not None:
        return "rows in memory"
    if data_args.datasets:
        return " + ".join(public_name(str(entry.get("path"))) for entry in data_args.datasets)
    return " + ".join(map(public_name, data_args.dataset_names)) or _SAMPLE


def _read_splits(examples: Examples, corpus: Corpus, tokenizing: DatasetTokenizer, limit: int | None) -> None:
    for split, (rows, _, sha256) in tokenizing.load(corpus, SPLITS, limit).items():
        setattr(examples, split, rows)
        examples.hashes[split] = sha256
    examples.conflicts, examples.corrected_model = corpus.list_conflicts(), corpus.precedence.corrected_model
    examples.is_model_labelled, examples.refused_validation = corpus.is_model_labelled, corpus.refused_validation
    examples.counts, examples.drops, examples.notes = corpus.counts, corpus.drops, corpus.notes.lines()
    examples.given_task, examples.fraction_read = Task.from_json(corpus.columns_and_schema), corpus.fraction_read
    examples.read_as = ", ".join(dict.fromkeys(reading.name for reading in corpus.readings.values()))
