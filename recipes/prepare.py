"""Turn files, folders or a Hub dataset into clean splits that `load_dataset` and the recipes read.

sprout prepare FILE... --out DIR [--model MODEL]
"""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, format_table, show
from sprout_hf.data.builder import prepare, stats_table
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.options import DataOptions
from sprout_hf.data.sources import DROPPED_FILE, SPLITS
from sprout_hf.inference.loading import load_encoder


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__, DataOptions)
    parser.add_argument("data", nargs="*", metavar="FILE", help="Files, folders or a Hub dataset id.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--model", help="Supplies the tokenizer and context. Without it, nothing is too long.")
    parser.add_argument("--max_length", type=int, help="Drop rows of more tokens. By default the context + 1.")
    parser.add_argument("--split", choices=SPLITS, help="Build only this split: train or validation.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of derived instructions.")
    parser.add_argument("--overwrite", action="store_true", help="Replace DIR, once the new one is complete.")
    options, args = parser.parse(argv)
    if not args.data and not options.validation:
        parser.error("name a file to prepare")
    if args.max_length is not None and not args.model:
        parser.error("--max_length counts tokens, so it needs --model")

    splits = [args.split] if args.split else SPLITS
    encoder = load_encoder(args.model, args.max_length) if args.model else None
    corpus = Corpus(args.data, "any", options, encoder, args.seed, splits)
    for name, shape in corpus.shapes.items():
        show(f"{name}: read as {shape.name}")
    stats = prepare(corpus, args.out, splits, args.overwrite)

    show(format_table(stats_table(stats)))
    drops = [f"Dropped from {split}: {line}" for split in splits for line in corpus.tallies[split].describe_drops()]
    for line in drops:
        show(line)
    show(f"Wrote {args.out}" + (f"; every dropped row is listed in {args.out / DROPPED_FILE}" if drops else ""))


if __name__ == "__main__":
    main()
