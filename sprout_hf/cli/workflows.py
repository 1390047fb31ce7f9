"""The commands around the recipes: check, pairs and rounds."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser, parse_recipe, tune_process
from sprout_hf.cli.console import command, show
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import if_out_of_memory
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.runs.console import log_run_summary, memory_advice
from sprout_hf.runs.examples import Examples
from sprout_hf.tokenization.sequences import Tokens
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.grpo import SproutGRPOTrainer
from sprout_hf.training import DataArguments, DPOArguments, ModelArguments
from sprout_hf.training.assembly import build_trainer
from sprout_hf.training.check import (
    Check,
    Cost,
    estimate_cost,
    row_sequences,
    run_checks,
    run_grpo_trial,
    sequence_lengths,
)
from sprout_hf.training.methods import METHODS, recipe_settings
from sprout_hf.training.pairs import PairOptions, make_pairs
from sprout_hf.training.rounds import RoundOptions, run_rounds
from sprout_hf.utils.display import format_table, printable

_RECORDS = 12_000  # that `check` samples from each split's files


@command
def check_command(argv: Sequence[str]) -> None:
    """Check a run before it starts: `sprout check`, then a recipe's name, such as dpo, and its arguments."""
    recipe, argv = (argv[0], argv[1:]) if argv and argv[0] in METHODS else ("sft", argv)
    model_args, data_args, args = parse_recipe(f"check {recipe}", check_command.__doc__, argv, *recipe_settings(recipe))
    output_dir, args.report_to, args.push_to_hub = args.output_dir, [], False
    vars(args)["is_in_run"] = True  # the check is of what a run would do
    with tempfile.TemporaryDirectory(prefix="sprout-") as args.output_dir:  # the trainer creates its folder
        trainer, examples = build_trainer(model_args, data_args, args, limit=_RECORDS)
    args.output_dir = f"{output_dir} (not written by this check)"
    trainer.check_optimizer()
    log_run_summary(trainer, getattr(model_args, "model_name_or_path", "a new Sprout model"), examples)
    share = examples.fraction_read
    if share < 1:
        show(f"Only a sample of about {_RECORDS:,} records, {share:.1%} of the data, was checked.")
    if examples.counts and not any(counts.reasons for counts in examples.counts.values()):
        show("Nothing would be dropped." if share == 1 else "Nothing of that sample would be dropped.")
    with if_out_of_memory(memory_advice(trainer)):
        cost = (
            _check_rollouts(trainer, share)
            if isinstance(trainer, SproutGRPOTrainer)
            else _check_rows(trainer, examples)
        )
    minutes = cost.seconds / 60
    duration = (
        f"{minutes / 60:,.1f} h" if minutes > 120 else f"{minutes:.0f} min" if minutes > 2 else f"{cost.seconds:.0f} s"
    )
    show(
        f"\nEstimate: {cost.steps:,} steps in about {duration}, at {cost.tokens_per_second:,.0f} tokens/s, "
        f"with up to {cost.peak_bytes / 1e9:.1f} GB of memory."
    )


def _check_rows(trainer: SproutTrainer, examples: Examples) -> Cost:
    print(f"\nAn example, with its trained tokens {_mark('marked')}:\n")  # noqa: T201
    for sequence in row_sequences(trainer, trainer.train_dataset[0]):
        print(_highlight(trainer.processing_class, sequence), end="\n\n")  # noqa: T201
    show(f"Tokens in a row:\n{_histogram(sequence_lengths(trainer, trainer.train_dataset).flatten())}\n")
    _report(run_checks(trainer, examples))
    return estimate_cost(trainer, examples.fraction_read)


def _check_rollouts(trainer: SproutGRPOTrainer, fraction_read: float) -> Cost:
    trial = run_grpo_trial(trainer, fraction_read)
    group = max(trial.groups, key=lambda group: (not group.tied, len(group.scored)))
    show(f"\nA prompt:\n\n{group.prompt if isinstance(group.prompt, str) else group.prompt[-1]['content']}\n")
    for name, (reward, text) in zip(("best", "worst"), group.scored[:1] + group.scored[-1:], strict=False):
        show(f"Its {name} completion, with a reward of {reward:.3g}:\n\n{text}\n")
    _report(trial.checks)
    return trial.cost


def _report(checks: Sequence[Check]) -> None:
    for check in checks:
        show(f"FAILED  {check.name}: {check.problem}" if check.problem else f"ok      {check.name}")
    if any(check.problem for check in checks):
        sys.exit(1)


def _mark(text: str) -> str:
    return f"\033[32m{text}\033[0m" if sys.stdout.isatty() else f"[[{text}]]"


def _highlight(tokenizer: PreTrainedTokenizerBase, sequence: Tokens) -> str:
    runs = groupby(zip(sequence.ids.tolist(), sequence.weights != 0, strict=True), key=lambda pair: pair[1])
    pieces = [(trained, printable(str(tokenizer.decode([token for token, _ in run])))) for trained, run in runs]
    return "".join(_mark(text) if trained else text for trained, text in pieces)


def _histogram(lengths: np.ndarray) -> str:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // 8 + 1
    counts = np.bincount((lengths - low) // width)
    return "\n".join(
        f"{low + index * width:>6}-{min(high, low + (index + 1) * width - 1):<6}{count:>8,} "
        + "#" * int(np.ceil(40 * count / counts.max()))
        for index, count in enumerate(counts)
    )


@command
def pairs_command(argv: Sequence[str]) -> None:
    """Sample several answers for each prompt, score them, and write the best against the worst as preference data."""
    parser = Parser("pairs", pairs_command.__doc__, PairOptions, Sampling, DeviceOptions)
    parser.add_argument("model", nargs="?", default=NANO, help="A model or an adapter.")
    parser.add_argument("--prompts", required=True, help="A file or folder of prompts, or of stories.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the prompts and the samples.")
    parser.add_argument("--overwrite", action="store_true", help="Replace DIR, once the new one is complete.")
    options, sampling, device_options, args = parser.parse(argv)
    tune_process()
    counts = make_pairs(
        args.model, args.prompts, args.out, options, sampling, args.seed, args.overwrite, device_options
    )
    kind = "guided" if options.guide else "unaided"
    show(
        f"Wrote {counts['pairs']} pairs to {args.out}. The {kind} answers' mean reward was {counts['mean_reward']:.2f}."
    )
    if counts["skipped"]:
        show(f"Skipped {counts['skipped']} prompts whose answers were tied or never ended.")


@dataclass(frozen=True)
class _Sampling(Sampling):
    inapplicable: ClassVar[tuple[str, ...]] = ("batch_size",)  # users would take it for the training batch size


@command
def rounds_command(argv: Sequence[str]) -> None:
    """Run several rounds of pairs and DPO, with an evaluation between them. It takes the DPO recipe's settings."""
    classes = (ModelArguments, RoundOptions, _Sampling, DPOArguments)
    model_args, options, sampling, args = parse_recipe("rounds", rounds_command.__doc__, argv, *classes)
    scores = run_rounds(model_args, options, sampling, DataArguments(), args)
    if scores:
        show(f"\n{format_table(scores)}\n")
        show(f"The last model is {args.folder / f'round-{options.rounds}' / 'model'}")
        show(f"The report is {args.folder / 'report.html'}")
