"""Run the recipes and their contenders a step in turn, each in its own process, on the same stories."""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench import Bench, Table
from inference_speed import predict_labels, predict_text, sampling
from method_speed import against, engine_paths, grpo, grpo_smollm2, preference, tinker
from sft_speed import drop_in, gemma, optimizers, quantized, second_run, sft, smollm2, system_prompt
from workload import SIZES, Workload

from sprout_hf.cli.console import command
from sprout_hf.utils.display import markdown_table

METHODS = ["sft", "dpo", "orpo", "grpo", "predict"]
FOR_EACH_SIZE = {own.__name__: own for own in (sft, sampling)}
ONCE = {
    own.__name__: own for own in (smollm2, gemma, system_prompt, drop_in, second_run, preference, grpo, grpo_smollm2)
}
ONCE |= {own.__name__: own for own in (tinker, predict_labels, predict_text, optimizers, quantized, engine_paths)}


def tables(bench: Bench, args: argparse.Namespace) -> Iterator[Table]:
    if args.against:
        yield from (against(bench, args.against.resolve(), *own) for own in product(args.sizes, args.methods))
        return
    for name in args.only:
        yield from [ONCE[name](bench)] if name in ONCE else (FOR_EACH_SIZE[name](bench, size) for size in args.sizes)


@command
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="A file or folder with a few thousand stories: make bench STORIES=...")
    parser.add_argument("--only", nargs="+", choices=[*FOR_EACH_SIZE, *ONCE], default=[*FOR_EACH_SIZE, *ONCE])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Only compare this checkout with that one.")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="Those to compare with it.")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        for rows in tables(Bench(Workload(args.stories, Path(folder))), args):
            print(f"\n{markdown_table(rows)}", flush=True)


if __name__ == "__main__":
    main()
