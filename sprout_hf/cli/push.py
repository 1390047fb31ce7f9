"""Upload a model, an adapter or a prepared dataset to the Hub."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.interop.hub import push


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("push", __doc__)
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
    options = {name: getattr(args, name) for name in ("base_model", "merge", "revision", "overwrite")}
    show(push(args.path, args.repo, private=not args.public, **options))
