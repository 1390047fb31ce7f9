"""The `sprout` command. This is the only layer that prints or exits."""

from collections.abc import Sequence
from importlib import import_module

from sprout_hf import __version__
from sprout_hf.cli.console import command, show
from sprout_hf.errors import SproutError

# Each module is imported only when its command runs, since most of them take seconds to load.
COMMANDS = {
    "demo": ("cli.demo", "fine-tune and align the embedded model, offline, in a few minutes"),
    "generate": ("cli.generate", "stream a story from a model or an adapter"),
    "prepare": ("recipes.prepare", "turn your files into a clean dataset"),
    "check": ("cli.check", "test a run's set-up, and estimate its time and memory"),
    "pretrain": ("recipes.pretrain", "train a tokenizer and a base model from plain text"),
    "sft": ("recipes.sft", "fine-tune on prompts and answers"),
    "pairs": ("cli.pairs", "make preference pairs from a model's own answers"),
    "dpo": ("recipes.dpo", "train on preference pairs with DPO"),
    "orpo": ("recipes.orpo", "train on preference pairs with ORPO"),
    "kto": ("recipes.kto", "train on answers labelled good or bad with KTO"),
    "grpo": ("recipes.grpo", "train against a reward with GRPO"),
    "rounds": ("cli.rounds", "run several rounds of pairs and DPO"),
    "chain": ("cli.chain", "train a story model from scratch, stage by stage"),
    "evaluate": ("cli.evaluate", "measure and compare models"),
    "predict": ("cli.predict", "answer every row of a file"),
    "chat": ("cli.chat", "talk to a model"),
    "playground": ("cli.playground", "compare models in a web page, and vote"),
    "tinker-server": ("cli.tinker_server", "serve models to programs that use the tinker SDK"),
    "convert": ("cli.convert", "convert the original Sprout's files"),
    "export": ("cli.export", "merge an adapter; write Sprout, Llama or GGUF"),
    "push": ("cli.push", "upload a model, adapter or dataset to the Hub"),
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
        import_module(f"sprout_hf.{COMMANDS[name][0]}").main(rest)
    else:
        raise SproutError(f"unknown command {name!r}; choose among {', '.join(COMMANDS)}")
