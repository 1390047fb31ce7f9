"""Convert a bundle, checkpoint or tokenizer of the original Sprout into a Transformers folder."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.interop.original import convert


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("convert", __doc__)
    parser.add_argument("source", help="A bundle (folder or Hub id), a .pt checkpoint or a tokenizer.model.")
    parser.add_argument("out", type=Path, help="The folder to write.")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="By default the tokenizer.model beside it.")
    (args,) = parser.parse(argv)
    model = convert(args.source, args.out, args.tokenizer)
    show(f"Wrote {f'a model of {model.num_parameters():,} parameters' if model else 'a tokenizer'} to {args.out}")
