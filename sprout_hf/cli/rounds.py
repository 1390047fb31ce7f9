"""Run several rounds of pairs and DPO, with an evaluation between them. It takes the DPO recipe's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command, show
from sprout_hf.engine.sampler import Sampling
from sprout_hf.markdown import format_table
from sprout_hf.stories.rounds import RoundOptions, run_rounds
from sprout_hf.training import DataArguments, DPOArguments, ModelArguments


@dataclass(frozen=True)
class _Sampling(Sampling):
    inapplicable: ClassVar[tuple[str, ...]] = ("batch_size",)  # it would be taken for that of training


@command
def main(argv: Sequence[str]) -> None:
    classes = (ModelArguments, RoundOptions, _Sampling, DPOArguments)
    model_args, options, sampling, args = parse_recipe("rounds", __doc__, argv, *classes)
    if scores := run_rounds(model_args, options, sampling, DataArguments(), args):
        show(f"\n{format_table(scores)}\n")
        show(f"The last model is {args.folder / f'round-{options.rounds}' / 'model'}")
        show(f"The report is {args.folder / 'report.html'}")
