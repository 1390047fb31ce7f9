"""Sample several answers for each prompt, score them, and write the best against the worst as preference data."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.process import tune_process
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.devices import Placement
from sprout_hf.stories.pairs import PairOptions, make_pairs


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("pairs", __doc__, PairOptions, Sampling, Placement)
    parser.add_argument("model", nargs="?", default=NANO, help="A model or an adapter.")
    parser.add_argument("--prompts", required=True, help="A file or folder of prompts, or of stories.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the prompts and the samples.")
    parser.add_argument("--overwrite", action="store_true", help="Replace DIR, once the new one is complete.")
    options, sampling, placement, args = parser.parse(argv)
    tune_process()
    counts = make_pairs(args.model, args.prompts, args.out, options, sampling, args.seed, args.overwrite, placement)
    kind = "guided" if options.guide else "unaided"
    show(
        f"Wrote {counts['pairs']} pairs to {args.out}. The {kind} answers' mean reward was {counts['mean_reward']:.2f}."
    )
    if counts["skipped"]:
        show(f"Skipped {counts['skipped']} prompts whose answers were tied or never ended.")
