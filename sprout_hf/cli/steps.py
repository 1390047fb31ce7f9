"""For commands that run other commands: each step is shown as the line that would repeat it."""

import shlex
from collections.abc import Callable
from functools import partial

from sprout_hf.cli import main
from sprout_hf.cli.console import show
from sprout_hf.loading.devices import Placement


def heading(title: str) -> None:
    show(f"\n== {title}")


def run_step(title: str, *words: object, **flags: object) -> None:
    """A flag whose value is True takes none."""
    argv = [str(word) for word in words]
    for flag, value in flags.items():
        argv += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    heading(title)
    show(f"$ sprout {shlex.join(argv)}")
    main(argv)


def placed_steps(placement: Placement) -> Callable[..., None]:
    """`run_step` for the commands that run a model."""
    return partial(run_step, **{name: value for name, value in vars(placement).items() if value})
