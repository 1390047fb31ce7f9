"""The commands that move a model to or from another format or place: convert, export and push."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.exporting import export_with
from sprout_hf.hub.original import convert
from sprout_hf.hub.push import push
from sprout_hf.hub.uploads import HubRepo
from sprout_hf.tasks.runs.cards import TaskCard
from sprout_hf.tasks.serving.export import ExportOptions
from sprout_hf.tasks.serving.folders import export_folder
from sprout_hf.tasks.serving.web import is_page, push_page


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
    parser = Parser("export", export_command.__doc__, ExportOptions)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument("out", type=Path, help="The folder to write, or a .gguf file.")
    options, args = parser.parse(argv)
    export_with(args.model, args.out, options)


@command
def push_command(argv: Sequence[str]) -> None:
    """Upload a model, an adapter, a prepared dataset or an exported web page to the Hub."""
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
    if is_page(args.path):
        if args.merge or args.base_model:
            parser.error(f"{args.path} is a web page, so --merge and --base_model have no use")
        space = HubRepo(args.repo, "space", not args.public, revision=args.revision, overwrite=args.overwrite)
        show(push_page(args.path, space))
        return
    message = push(
        args.path,
        args.repo,
        base_model=args.base_model,
        merge=export_folder if args.merge else None,
        card_class=TaskCard,
        private=not args.public,
        revision=args.revision,
        overwrite=args.overwrite,
    )
    show(message)
