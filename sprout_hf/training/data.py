"""`load_examples`, which reads a recipe's data into datasets of TRL's rows."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import cast

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_PROMPTS, SAMPLE_STORIES
from sprout_hf.data.columns import columns_hint
from sprout_hf.data.locations import Sources
from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.data.records import SourcedRow
from sprout_hf.data.sources import Source, dataset_source, memory_source
from sprout_hf.data.splitting import excluded_prompts, split_rows
from sprout_hf.data.transforms import list_conflicts, transform_rows
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.runs.examples import Examples
from sprout_hf.storage import Json, public_name
from sprout_hf.stories.instructions import asks_for_a_story
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.columns import can_open, choose_columns
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.reading import given_task, stated_rows, uses_tools
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import add_tools, has_defaults
from sprout_hf.tasks.runs.held_out import noting_own_columns
from sprout_hf.tasks.runs.trained_rows import TrainedRows
from sprout_hf.tasks.training.adapting import adapt_to_task
from sprout_hf.tasks.training.earlier_rows import with_earlier_rows
from sprout_hf.tasks.training.long_rows import advice_on_long_rows, with_short_prompts
from sprout_hf.tokenization.datasets import Split
from sprout_hf.tokenization.rows import Purpose, Row
from sprout_hf.tokenization.sequences import TextCheck
from sprout_hf.trainers.base import data_seed
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.tokens import DatasetTokenizer
from sprout_hf.training.data_arguments import DataArguments
from sprout_hf.training.resolving import resolve_defaults, resolve_preparation
from sprout_hf.training.trl_datasets import load_for_trl, load_mixture
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.sampling import seeded_sample

logger = logging.getLogger(__name__)

_SAMPLE = "the embedded sample (model-written)"
_SAMPLE_FILES = {"preference": SAMPLE_PAIRS, "unpaired": SAMPLE_PAIRS, "prompts": SAMPLE_PROMPTS}
_SAMPLE_VALIDATION_FRACTION = 0.15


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
            tools and the chat template has none, they are added to it. For a task, SFT may also give both new tokens.
        rows: Rows in memory, in place of `data_args.dataset_name`.
        limit: Read only a seeded sample of about this many records.

    Example:
        >>> examples = load_examples(data_args, args, model, tokenizer)
        >>> examples.train = examples.train.select(range(100))
    """
    examples = Examples(_data_name(data_args, rows), columns=data_args.columns)
    resumed = replace(data_args).resume(args.recorded)  # a copy, since the caller's options must stay as given
    examples.settings = resumed.recorded()
    tokenizing = DatasetTokenizer(args, tokenizer, model.config)
    resolve_preparation(args, data_args, tokenizing.limit)
    if data_args.ignore_bias_buffers:
        ignored = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored

    data = None
    if args.dataset_preparation == "trl":
        _leave_to_trl(examples, data_args, args, rows, limit)
    else:
        data = _read_splits(examples, data_args, tokenizing, rows, limit)
        adaptation = adapt_to_task(examples, args, model, tokenizer, asks_for_a_story)
        if adaptation.needs_retokenizing:
            tokenizing = DatasetTokenizer(args, tokenizer, model.config)
            data = _read_splits(examples, data_args, tokenizing, rows, limit, adaptation.template_kwargs)
        adaptation.add_to(examples)
        if examples.name == _SAMPLE:
            examples.notes.clear()  # the embedded sample needs no notes on how it was read
        resolve_defaults(examples, tokenizing, model, is_sample=examples.name == _SAMPLE)
    if data_args.replay_dataset:
        _read_replay(examples, data_args, data, tokenizing, limit)
    return examples


def open_recipe_data(
    data_args: DataArguments, args: RecipeConfig, check: TextCheck | None, rows: Collection[Row] | None = None
) -> OpenData:
    """Open the rows in memory, the mixture or the named dataset, or else the embedded sample."""
    options = replace(data_args).resume(args.recorded)
    text_field = getattr(args, "dataset_text_field", "text")
    if text_field != "text" and not options.columns:
        options.columns = f"text={text_field}"
    data: Sequence[NameOrData | Source | Sources]
    if rows is not None:
        data = [memory_source(rows)]
    elif options.datasets:
        mixture = Sources()
        for split, dataset in load_mixture(options, data_seed(args)).items():
            mixture[split].append(dataset_source(dataset, f"datasets[{split}]"))
        data = [mixture]
    elif options.dataset_name is not None:
        data = options.dataset_names
    else:
        data = [str(_SAMPLE_FILES.get(args.purpose, SAMPLE_STORIES))]
        if options.validation_fraction is None and not options.validation:
            options.validation_fraction = _SAMPLE_VALIDATION_FRACTION
    purpose = "rewards" if args.purpose == "prompts" else args.purpose  # GRPO keeps every column for its rewards
    return open_data(data, purpose, options, check)


def _data_name(data_args: DataArguments, rows: Collection[Row] | None) -> str:
    if rows is not None:
        return "rows in memory"
    if data_args.datasets:
        return " + ".join(public_name(str(entry.get("path"))) for entry in data_args.datasets)
    return " + ".join(public_name(str(name)) for name in data_args.dataset_names) or _SAMPLE


def _leave_to_trl(
    examples: Examples, data_args: DataArguments, args: RecipeConfig, rows: Collection[Row] | None, limit: int | None
) -> None:
    splits = load_for_trl(data_args, data_seed(args)) if rows is None else {"train": Dataset.from_list(list(rows))}
    for split, dataset in splits.items():
        if limit and isinstance(dataset, Dataset):
            dataset = dataset.select(seeded_sample(range(len(dataset)), limit))
        elif limit:  # a stream has no length, so take its first rows
            dataset = Dataset.from_list(list(islice(dataset, limit)))
        setattr(examples, split, dataset)
    if limit and isinstance(splits["train"], Dataset):
        examples.fraction_read = min(1.0, limit / len(splits["train"]))


def _read_splits(
    examples: Examples,
    data_args: DataArguments,
    tokenizing: DatasetTokenizer,
    rows: Collection[Row] | None,
    limit: int | None,
    template_kwargs: Json | None = None,
) -> OpenData:
    """Read the data as the starting model's task asks, and hold out no row that it was trained on."""
    args, tokenizer = tokenizing.args, tokenizing.row_tokenizer.tokenizer
    start = None if args.method == "pretrain" else tokenizer.name_or_path
    inherited = load_task(start) if start is not None else Task()
    trained_before = TrainedRows.of(start)
    options = replace(data_args).resume(args.recorded)
    stated = StatedTask(options)
    stated.template_kwargs = template_kwargs or {}
    if has_defaults(tokenizer):
        stated.continue_with(inherited.tools)

    data = _open_as_trained(data_args, tokenizing, rows, inherited)
    if start is not None:
        stated.tags = find_tags(data, options.tags, inherited)
    if uses_tools(data, stated):
        add_tools(tokenizer)
    was_trained = trained_before.__contains__ if trained_before.hashes else None
    items: Iterable[SourcedRow] = stated_rows(data, stated, limit=limit, seed=data_seed(args), was_trained=was_trained)
    if start is not None:
        given = Task.from_json(given_task(data, stated))
        items = with_earlier_rows(items, data, stated, args, start, inherited)
        items = noting_own_columns(items, examples, data.columns.mapping)
        items = with_short_prompts(items, data, given, inherited, tokenizing.row_tokenizer)
    loaded = _tokenize(data, items, tokenizing, args.purpose)
    account = data.account
    if data.sources.validation and "validation" not in loaded and not account.counts["validation"].reasons["trained"]:
        raise data.no_rows_error("validation")

    for name, split in loaded.items():
        setattr(examples, name, split.rows)
        examples.hashes[name] = split.sha256
    examples.read_as = ", ".join(dict.fromkeys(reading.name for reading in data.readings.values()))
    examples.given_task = given_task(data, stated)
    examples.conflicts = list_conflicts(data)
    examples.counts = account.counts
    examples.drops = account.drops
    examples.notes = account.notes.lines()
    examples.fraction_read = account.fraction_read
    examples.corrected_model = account.corrected_model
    examples.is_model_labelled = account.is_model_labelled
    examples.refused_validation = account.refused_validation
    examples.excluded_prompts = excluded_prompts(data)
    examples.files = [source.path for source in data.sources.all if source.path]
    return data


def _open_as_trained(
    data_args: DataArguments, tokenizing: DatasetTokenizer, rows: Collection[Row] | None, inherited: Task
) -> OpenData:
    """Open the data. Without `--columns`, SFT reads those of the starting model if the data has them."""
    args = tokenizing.args

    @cache
    def open_with(columns: str | None) -> OpenData:
        return open_recipe_data(replace(data_args, columns=columns), args, tokenizing.row_tokenizer.check, rows)

    def fits(columns: str) -> bool:
        return args.method == "sft" and can_open(open_with, columns)

    chosen = choose_columns(data_args.columns, inherited.columns, fits, answers="needed")
    data = open_with(chosen.option)
    if chosen.as_in_training:
        data.account.notes.general.append(f"read with --columns {columns_hint(inherited.columns)}, as in training")
    return data


def _read_replay(
    examples: Examples, data_args: DataArguments, main: OpenData | None, tokenizing: DatasetTokenizer, limit: int | None
) -> None:
    # The same share is held out as in pretraining, so that replay does not train on the base's validation set.
    options = DataOptions(exclude=None if main else data_args.exclude, split_by=data_args.split_by)
    options.keep_duplicates = False
    options.resume(tokenizing.args.recorded)
    data = open_data([cast(NameOrData, data_args.replay_dataset)], "text", options, tokenizing.row_tokenizer.check)
    if main:  # `--exclude` may need the main data's columns
        data = replace(data, excluded=main.excluded)
    items = transform_rows(data, split_rows(data, ["train"], limit))
    examples.replay, _, examples.hashes["replay"] = _tokenize(data, items, tokenizing, "text")["train"]
    for line in data.account.counts["train"].describe_drops():
        logger.warning("Dropped from replay: %s", line)
    examples.notes += data.account.notes.lines()
    examples.files += [source.path for source in data.sources.all if source.path]


def _tokenize(
    data: OpenData, items: Iterable[SourcedRow], tokenizing: DatasetTokenizer, purpose: Purpose
) -> dict[str, Split]:
    loaded = tokenizing.load(map(SourcedRow.placed, items), data.account, purpose)
    advice = advice_on_long_rows(data, tokenizing.limit)
    if "train" not in loaded:
        error = data.no_rows_error("train")
        raise SproutError(f"{error}; {advice}") if advice else error
    if advice:
        data.account.notes.general.append(advice)
    return loaded
