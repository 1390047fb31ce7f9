"""Check a run before it starts: `sprout check [sft|dpo|orpo|kto|grpo|pretrain]`, then the recipe's arguments."""

import sys
import tempfile
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command, show
from sprout_hf.data.encoding import Tokens
from sprout_hf.errors import if_out_of_memory
from sprout_hf.runs.examples import Examples
from sprout_hf.runs.preflight import Check, Cost, estimate_cost, run_checks, sequence_lengths, sequences_of
from sprout_hf.runs.reporting import announce, memory_advice
from sprout_hf.runs.stage import RECIPES, build_trainer
from sprout_hf.runs.trial_rollouts import try_rollouts
from sprout_hf.text import printable
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.grpo import SproutGRPOTrainer

_RECORDS = 12_000  # sampled from each split's files


@command
def main(argv: Sequence[str]) -> None:
    recipe, argv = (argv[0], argv[1:]) if argv and argv[0] in RECIPES else ("sft", argv)
    model_args, data_args, args = parse_recipe(f"check {recipe}", __doc__, argv, *RECIPES[recipe])
    output_dir, args.report_to, args.push_to_hub = args.output_dir, [], False
    with tempfile.TemporaryDirectory(prefix="sprout-") as args.output_dir:  # the trainer creates its folder
        trainer, examples = build_trainer(model_args, data_args, args, limit=_RECORDS)
    args.output_dir = f"{output_dir} (not written by this check)"
    trainer.try_the_optimizer()
    announce(trainer, getattr(model_args, "model_name_or_path", "a new Sprout model"), examples)
    if (share := examples.share_read) < 1:
        show(f"Only a sample of about {_RECORDS:,} records, {share:.1%} of the data, was checked.")
    if examples.tallies and not any(tally.reasons for tally in examples.tallies.values()):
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
    for sequence in sequences_of(trainer, trainer.train_dataset[0]):
        print(_highlight(trainer.processing_class, sequence), end="\n\n")  # noqa: T201
    show(f"Tokens in a row:\n{_histogram(sequence_lengths(trainer, trainer.train_dataset).flatten())}\n")
    _report(run_checks(trainer, examples))
    return estimate_cost(trainer, examples.share_read)


def _check_rollouts(trainer: SproutGRPOTrainer, share_read: float) -> Cost:
    trial = try_rollouts(trainer, share_read)
    group = max(trial.groups, key=lambda own: (not own.tied, len(own.scored)))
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
