"""The `sprout` command. This is the only layer that prints or exits."""

import gc
import os
from collections.abc import Sequence
from pkgutil import resolve_name

from sprout_hf import __version__
from sprout_hf.cli.console import command, show
from sprout_hf.errors import SproutError

# On Linux, large tensors then take far fewer page faults. PyTorch reads this as it is imported, so it is set first.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Each module is imported only when its command runs, since most of them take seconds to load.
COMMANDS = {
    "demo": ("cli.workflows:demo_command", "fine-tune and align the embedded model, offline, in a few minutes"),
    "generate": ("cli.inference:generate_command", "stream a story from a model or an adapter"),
    "prepare": ("recipes.prepare:main", "turn your files into a clean dataset"),
    "check": ("cli.workflows:check_command", "test a run's set-up, and estimate its time and memory"),
    "pretrain": ("recipes.pretrain:main", "train a tokenizer and a base model from plain text"),
    "sft": ("recipes.sft:main", "fine-tune on prompts and answers"),
    "pairs": ("cli.workflows:pairs_command", "make preference pairs from a model's own answers"),
    "dpo": ("recipes.dpo:main", "train on preference pairs with DPO"),
    "orpo": ("recipes.orpo:main", "train on preference pairs with ORPO"),
    "kto": ("recipes.kto:main", "train on answers labelled good or bad with KTO"),
    "grpo": ("recipes.grpo:main", "train against a reward with GRPO"),
    "rounds": ("cli.workflows:rounds_command", "run several rounds of pairs and DPO"),
    "chain": ("cli.workflows:chain_command", "train a story model from scratch, stage by stage"),
    "evaluate": ("cli.inference:evaluate_command", "measure and compare models"),
    "predict": ("cli.inference:predict_command", "answer every row of a file"),
    "chat": ("cli.inference:chat_command", "talk to a model"),
    "playground": ("cli.inference:playground_command", "talk to models in a web page, vote and correct"),
    "review": ("cli.inference:review_command", "correct a file's most doubtful answers in a web page"),
    "tinker-server": ("cli.inference:tinker_server_command", "serve models to programs that use the tinker SDK"),
    "convert": ("cli.sharing:convert_command", "convert the original Sprout's files"),
    "export": ("cli.sharing:export_command", "merge an adapter; write Sprout, Llama or GGUF"),
    "push": ("cli.sharing:push_command", "upload a model, adapter or dataset to the Hub"),
}


@command
def main(argv: Sequence[str]) -> None:
    name, *rest = argv or ["--help"]
    if name == "--version":
        show(f"sprout-hf {__version__}")
    elif name in ("-h", "--help"):
        show("usage: sprout COMMAND [options]\n")
        show("\n".join(f"  {name:<15}{summary}" for name, (_, summary) in COMMANDS.items()))
        show("\n`sprout COMMAND --help` lists a command's options. Start with `sprout demo`.")
    elif name in COMMANDS:
        gc.disable()  # its passes over the libraries' new objects would take a fifth of their import
        run = resolve_name(f"sprout_hf.{COMMANDS[name][0]}")
        gc.enable()
        run(rest)
    else:
        raise SproutError(f"unknown command {name!r}; choose among {', '.join(COMMANDS)}")
