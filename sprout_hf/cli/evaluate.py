"""Measure how well models follow instructions, and what that cost them, side by side."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, format_table, show
from sprout_hf.cli.process import tune_process
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.names import locate
from sprout_hf.stories.report import comparison, require_report_place, write_report
from sprout_hf.stories.suite import EvaluationOptions, Suite


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("evaluate", __doc__, EvaluationOptions, Sampling, Placement)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="The report, with an HTML page beside it.")
    options, sampling, placement, args = parser.parse(argv)
    if args.out and args.out.suffix != ".json":
        parser.error("--out must end in .json")
    if args.out:
        require_report_place(args.out, [options.prompts, options.stories, args.config])
    for model in args.models:
        locate(model)  # a mistyped name should not wait for the models before it

    tune_process()
    suite = Suite(options, sampling, placement)
    report = suite.report([suite.evaluate(model) for model in args.models])
    show(f"\n{format_table(comparison(report))}\n\nBrackets are 95% intervals.")
    if args.out:
        show(f"Wrote {args.out} and {write_report(report, args.out)}")
