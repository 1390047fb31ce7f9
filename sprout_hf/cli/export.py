"""Merge any adapter into its full-precision base, and write a model that other tools load."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.interop.export import DTYPES, FORMATS, export


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument("out", type=Path, help="The folder to write, or a .gguf file.")
    parser.add_argument("--format", choices=FORMATS, help="sprout (the default: its own class), llama or gguf.")
    parser.add_argument("--half", action="store_true", help="Store the weights in float16.")
    parser.add_argument("--dtype", choices=DTYPES, help="The weights' type: float32, or with auto, the base's own.")
    (args,) = parser.parse(argv)
    format = args.format or ("gguf" if args.out.suffix == ".gguf" else "sprout")
    show(f"Wrote {export(args.model, args.out, format, args.half, args.dtype)}")
