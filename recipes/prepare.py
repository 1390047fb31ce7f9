"""Turn files, folders or a Hub dataset into clean splits that `load_dataset` and the recipes read.

sprout prepare FILE... --out DIR [--model MODEL]
"""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf import DataOptions, prepare_dataset
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__, DataOptions)
    parser.add_argument("data", nargs="*", metavar="FILE", help="Files, folders or a Hub dataset id.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--model", help="Supplies the tokenizer and context. Without it, nothing is too long.")
    parser.add_argument("--max_length", type=int, help="Drop rows of more tokens. By default the context + 1.")
    parser.add_argument("--split", choices=("train", "validation"), help="Build only this split: train or validation.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of derived instructions.")
    parser.add_argument("--overwrite", action="store_true", help="Replace DIR, once the new one is complete.")
    options, args = parser.parse(argv)
    settings = {name: getattr(args, name) for name in ("model", "max_length", "split", "seed", "overwrite")}
    prepare_dataset(args.data, args.out, options, **settings)


if __name__ == "__main__":
    main()
