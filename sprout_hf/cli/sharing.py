"""The commands that move a model to or from another format or place: convert, export and push."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.hub.original import convert
from sprout_hf.hub.push import push
from sprout_hf.tasks.runs.cards import TaskCard
from sprout_hf.tasks.serving.export import DTYPES, FORMATS, OUTTYPES, export, export_gguf


@command
def convert_command(argv: Sequence[str]) -> None:
    """Convert a bundle, checkpoint or tokenizer of the original Sprout into a Transformers folder."""
    parser = Parser("convert", convert_command.__doc__)
    parser.add_argument("source", help="A bundle (folder or Hub id), a .pt checkpoint or a tokenizer.model.")
    parser.add_argument("out", type=Path, help="The folder to write.")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="By default the tokenizer.model beside it.")
    (args,) = parser.parse(argv)
    model = convert(args.source, args.out, args.tokenizer)
    show(f"Wrote {f'a model of {model.num_parameters():,} parameters' if model else 'a tokenizer'} to {args.out}")


@command
def export_command(argv: Sequence[str]) -> None:
    """Merge any adapter into its full-precision base, and write a model that other tools load."""
    parser = Parser("export", export_command.__doc__)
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
    rows = Path(args.model, "validation.jsonl")
    compare = ["sprout", "evaluate", args.model, weights.stem, "--base_url", "http://127.0.0.1:8080/v1", "--prompts"]
    show("To check that it answers as the model does, serve it with llama.cpp and compare the two:")
    show(f"  llama-server --jinja --port 8080 -m {shlex.quote(str(weights))}")
    show(f"  {shlex.join([*compare, str(rows) if rows.is_file() else 'YOUR_TEST_FILE'])}")


@command
def push_command(argv: Sequence[str]) -> None:
    """Upload a model, an adapter or a prepared dataset to the Hub."""
    parser = Parser("push", push_command.__doc__)
    parser.add_argument("path", type=Path, help="The folder to upload.")
    parser.add_argument("repo", help="USER/NAME on the Hub.")
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--private", action="store_true", help="Only you can read the repository, as is the default.")
    access.add_argument("--public", action="store_true", help="Anyone can read it.")
    parser.add_argument("--revision", metavar="BRANCH", help="The branch to upload to. By default main.")
    parser.add_argument("--base_model", metavar="HUB_ID", help="Where an adapter's local base is on the Hub.")
    parser.add_argument("--merge", action="store_true", help="Upload an adapter merged into its base.")
    parser.add_argument("--overwrite", action="store_true", help="Also replace files that sprout-hf did not upload.")
    (args,) = parser.parse(argv)
    message = push(
        args.path,
        args.repo,
        base_model=args.base_model,
        merge=export if args.merge else None,
        card_class=TaskCard,
        private=not args.public,
        revision=args.revision,
        overwrite=args.overwrite,
    )
    show(message)
