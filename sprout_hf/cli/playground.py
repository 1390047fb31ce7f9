"""Try models in a web page, two at a time. A vote for the better answer makes a pair for `sprout dpo`."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.decoding import greedy_by_default
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.interop.cards import has_one_answer, task_of
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.names import locate
from sprout_hf.playground.arena import Contender
from sprout_hf.playground.votes import Votes


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("playground", __doc__, Sampling, Placement)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="Models or adapters.")
    parser.add_argument("--votes", type=Path, default="votes.jsonl", metavar="FILE", help="Votes are added to it.")
    parser.add_argument("--port", type=int, help="By default the first free one from 7860.")
    sampling, placement, args = parser.parse(argv)
    if not find_spec("gradio"):
        raise SproutError("the playground needs Gradio: pip install gradio")
    if args.port is not None and not 0 < args.port < 2**16:
        parser.error("--port is from 1 to 65535")
    from sprout_hf.playground.page import Page

    votes = Votes(args.votes)
    tasks = [task_of(locate(name)) for name in args.models]
    if any(map(has_one_answer, tasks)):
        sampling = greedy_by_default(sampling, parser)
    page = Page({name: Contender(name, placement) for name in args.models}, sampling, votes)
    try:
        show(f"Open {page.serve(args.port)} in a browser. Votes go to {args.votes}. Ctrl-C ends it.")
        while True:
            time.sleep(60)
    finally:
        page.blocks.close(verbose=False)
