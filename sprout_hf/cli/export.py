"""Merge any adapter into its full-precision base, and write a model that other tools load."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.interop.export import DTYPES, FORMATS, export, export_gguf
from sprout_hf.interop.gguf_file import OUTTYPES


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument("out", type=Path, help="The folder to write, or a .gguf file.")
    parser.add_argument("--format", choices=FORMATS, help="sprout (the default: its own class), llama or gguf.")
    parser.add_argument("--half", action="store_true", help="Store the weights in float16.")
    parser.add_argument("--dtype", choices=DTYPES, help="The weights' type: float32, or with auto, the base's own.")
    parser.add_argument("--outtype", choices=OUTTYPES, help="For GGUF: f32 (the default), f16 or q8_0.")
    (args,) = parser.parse(argv)
    format = args.format or ("gguf" if args.out.suffix == ".gguf" or args.outtype else "sprout")
    if format != "gguf":
        if args.outtype:
            parser.error("--outtype is for GGUF; a folder takes --dtype")
        show(f"Wrote {export(args.model, args.out, format, args.half, args.dtype)}")
        return
    if args.dtype or (args.half and args.outtype):
        parser.error("give a GGUF's type with --outtype alone")
    weights, modelfile = export_gguf(args.model, args.out, args.outtype or ("f16" if args.half else "f32"))
    show(f"Wrote {weights}")
    if modelfile:
        show(f"To run it in Ollama: ollama create my-model -f {shlex.quote(str(modelfile))} && ollama run my-model")
