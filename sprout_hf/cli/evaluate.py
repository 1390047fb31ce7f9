"""Measure models side by side, with the scores that suit the data: labels, JSON, text, pairs or stories."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.decoding import greedy_by_default
from sprout_hf.cli.process import tune_process
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.report import confusion_table, require_report_place
from sprout_hf.evaluation.suite import Suite
from sprout_hf.interop.cards import task_of
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.names import locate
from sprout_hf.markdown import format_table
from sprout_hf.stories.suite import STORY_FLAGS, EvaluationOptions, StorySuite

_SHOWN_LABELS = 12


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
    if options.is_for_stories():
        suite: Suite = StorySuite(options, sampling, placement)
    else:
        for flag in sorted(parser.given.intersection(STORY_FLAGS)):
            raise SproutError(f"--{flag} is for stories, and these prompts do not ask for any; leave it out")
        labels = [label for model in args.models for label in task_of(model).get("answers", {}).get("labels", [])]
        suite = Suite(options, greedy_by_default(sampling, parser), placement, labels)
    report = suite.report([suite.evaluate(model) for model in args.models])
    show(f"\n{format_table(suite.layout.comparison(report))}\n\nBrackets are 95% intervals.")
    last = report["models"][-1]
    if 0 < len(last.get("confusion", ())) <= _SHOWN_LABELS:
        show(f"\nThe labels of {last['name']}:\n{format_table(confusion_table(last['confusion']))}")
    for sentence in suite.layout.verdicts(report):
        show(f"\n{sentence}")
    if args.out:
        show(f"\nWrote {args.out} and {suite.layout.write(report, args.out)}")
