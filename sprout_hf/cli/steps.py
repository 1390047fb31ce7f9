"""For commands that run other commands: each step is shown as the line that would repeat it."""

import shlex

from sprout_hf.cli import main
from sprout_hf.cli.console import printable


def heading(title: str) -> None:
    print(f"\n== {title}", flush=True)


def run_step(title: str, *words: object, **flags: object) -> None:
    """A flag whose value is True takes none."""
    argv = [str(word) for word in words]
    for flag, value in flags.items():
        argv += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    heading(title)
    print(printable(f"$ sprout {shlex.join(argv)}"), flush=True)
    main(argv)
