"""The `sprout` command. This is the only layer that prints or exits."""

import gc
import os
from collections.abc import Sequence
from pkgutil import resolve_name

from sprout_hf import __version__
from sprout_hf.cli.console import command, show
from sprout_hf.cli.help import RECIPES, recipe_help
from sprout_hf.errors import SproutError
from sprout_hf.training.methods import FINE_TUNING_METHODS, METHODS

# On Linux, large tensors then take far fewer page faults. PyTorch reads this as it is imported, so it is set first.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_RECIPE_COMMANDS = {name: (f"recipes.{name}:main", method.summary) for name, method in METHODS.items()}
# Each module is imported only when its command runs, since most of them take seconds to load.
_GROUPS = {
    "Start": {
        "demo": ("cli.pipelines:demo_command", "see it work on the embedded model, offline, in a few minutes"),
    },
    "Train": {
        "check": ("cli.workflows:check_command", "test a run before it starts, and estimate its time and memory"),
        **{name: _RECIPE_COMMANDS[name] for name in FINE_TUNING_METHODS},
        "rounds": ("cli.workflows:rounds_command", "alternate `pairs` and `dpo` for several rounds"),
    },
    "Make and correct data": {
        "prepare": ("recipes.prepare:main", "turn your files into a clean dataset"),
        "pairs": ("cli.workflows:pairs_command", "make preference pairs from a model's own answers"),
        "review": ("cli.inference:review_command", "correct a file's most doubtful answers in a web page"),
    },
    "Use a model": {
        "evaluate": ("cli.inference:evaluate_command", "score models, and compare them with baselines"),
        "predict": ("cli.inference:predict_command", "answer every row of a file"),
        "chat": ("cli.inference:chat_command", "talk to a model in the terminal"),
        "playground": ("cli.inference:playground_command", "talk to models in a web page, vote and correct"),
        "tinker-server": ("cli.inference:tinker_server_command", "serve models to programs that use the tinker SDK"),
    },
    "Share a model": {
        "export": ("cli.sharing:export_command", "merge an adapter, or write a GGUF for llama.cpp and Ollama"),
        "push": ("cli.sharing:push_command", "upload a model, an adapter or a dataset to the Hub"),
    },
    "Story models": {
        "generate": ("cli.inference:generate_command", "write a story"),
        "pretrain": _RECIPE_COMMANDS["pretrain"],
        "chain": ("cli.pipelines:chain_command", "run every stage from plain stories to an aligned model"),
        "convert": ("cli.sharing:convert_command", "convert the original Sprout's files"),
    },
}
COMMANDS = {name: target for group in _GROUPS.values() for name, (target, _) in group.items()}


@command
def main(argv: Sequence[str]) -> None:
    name, *rest = argv or ["--help"]
    if name == "--version":
        show(f"sprout-hf {__version__}")
    elif name in ("-h", "--help"):
        show("usage: sprout COMMAND [options]")
        for title, group in _GROUPS.items():
            lines = [f"  {name:<15}{summary}" for name, (_, summary) in group.items()]
            show("\n".join([f"\n{title}:", *lines]))
        show("\n`sprout COMMAND --help` explains a command's options.")
    elif name in RECIPES and {"-h", "--help"}.intersection(rest):
        show(recipe_help(name))
    elif name in COMMANDS:
        gc.disable()  # its passes over the libraries' new objects would slow their import
        run = resolve_name(f"sprout_hf.{COMMANDS[name]}")
        gc.enable()
        run(rest)
    else:
        raise SproutError(f"unknown command {name!r}; choose among {', '.join(COMMANDS)}")
