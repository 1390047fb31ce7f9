"""Run several rounds of pairs and DPO, with an evaluation between them. It takes the DPO recipe's settings."""

from collections.abc import Sequence

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command, format_table, show
from sprout_hf.stories.report import LAYOUT
from sprout_hf.stories.rounds import RoundOptions, run_rounds
from sprout_hf.training import DataArguments, DPOArguments, ModelArguments


@command
def main(argv: Sequence[str]) -> None:
    model_args, options, args = parse_recipe("rounds", __doc__, argv, ModelArguments, RoundOptions, DPOArguments)
    if report := run_rounds(model_args, options, DataArguments(), args):
        show(f"\n{format_table(LAYOUT.comparison(report))}\n")
        show(f"The last model is {args.folder / f'round-{options.rounds}' / 'model'}")
        show(f"The report is {args.folder / 'report.html'}")
