"""Flags and YAML files to dataclasses, and a recipe's set-up of its own process. Flags take dashes or underscores."""

import argparse
import ctypes
import dataclasses
import difflib
import gc
import os
import platform
import textwrap
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn, cast, get_args, get_type_hints

import psutil
import torch
import yaml
from transformers import HfArgumentParser

from sprout_hf.cli.console import show
from sprout_hf.cli.help import RECIPES, recipe_help
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.storage import Json
from sprout_hf.utils.arrow import usable_cores
from sprout_hf.utils.isolation import accelerate_launcher

# Keep freed activations for the next step. Handed back to the system, every page would fault in again.
ALLOCATOR = {"TRIM_THRESHOLD": 1 << 30, "TOP_PAD": 64 << 20, "MMAP_THRESHOLD": 32 << 20}
_MALLOPT = {"TRIM_THRESHOLD": -1, "TOP_PAD": -2, "MMAP_THRESHOLD": -3}

MAX_CONFIG_VALUES = 10_000

# The settings of TRL and Transformers that `--help` explains. It only lists the others.
_EXPLAINED = {
    *("num_train_epochs", "max_steps", "lr_scheduler_kwargs", "optim_args", "weight_decay", "adam_beta1"),
    *("adam_epsilon", "max_grad_norm", "fp16", "seed", "data_seed", "dataloader_drop_last", "beta", "loss_weights"),
    *("loss_type", "gradient_accumulation_steps", "activation_checkpointing", "use_cpu", "report_to", "run_name"),
    *("save_steps", "push_to_hub", "hub_private_repo", "hub_model_id", "packing", "trust_remote_code", "use_peft"),
    *("lora_r", "lora_alpha", "lora_target_modules", "load_in_8bit", "load_in_4bit", "dtype", "model_revision"),
    *("desirable_weight", "undesirable_weight", "num_generations", "max_completion_length", "temperature"),
}
# The help's groups of flags, in the order shown. A flag goes into the last group with a pattern that matches it.
_GROUPS = {
    "options": "*",
    "model": "model_* lora_* use_peft load_in_* dtype device* use_cpu resize_* trust_* tokenizer_name vocab_size "
    "hidden_size intermediate_size num_hidden_layers num_attention_heads *position_embedding*",
    "data": "dataset* validation* columns exclude strict keep_duplicates *split* streaming sheet encoding quoting "
    "replay_* max_length truncation_mode drop_long_rows",
    "task": "system tools schema constrain",
    "sampling": "temperature top_? max_new_tokens max_completion_length repetition_penalty num_generations* batch_size",
    "logs, validation and checkpoints": "eval_* save_* logging_* report_to run_name output_dir resume stop_after",
    "the Hub": "*hub* license",
    "stories": "derive_instructions sentence* swap_rate extra_fields_rate draws drills *word* repeat_weight "
    "copy_weight guide protocol judge stories summary features",
}


def tune_process() -> None:
    """Set the threads and the memory allocator of a command's process. The library itself never calls this."""
    if _launcher_chose_one_thread():
        cores = min(psutil.cpu_count(logical=False) or 1, usable_cores())
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    _freeze_imports()
    # oneDNN keeps a kernel for each shape, and micro-batches have many. By default they take 400 MB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
    if platform.libc_ver()[0] == "glibc":
        for name, value in ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(_MALLOPT[name], value)


def release_memory() -> None:
    """Return the memory of a model that was unloaded to the system."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _freeze_imports() -> None:
    """Hide the imported libraries from the garbage collector, which would take a quarter of a second to walk them."""
    gc.freeze()


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` sets OMP_NUM_THREADS=1 where the user set nothing."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or (launcher := accelerate_launcher()) is None:
        return False
    command = " ".join(launcher.cmdline()).replace("-", "_")
    return "OMP_NUM_THREADS" not in launcher.environ() and "num_cpu_threads_per_process" not in command


class Parser(HfArgumentParser):
    """Parse flags and a `--config` file as TRL's `TrlParser` does, with one-line errors.

    It does not subclass that parser, because the commands that only run a model should not wait for TRL's import.
    The fields that a dataclass lists as `inapplicable` are refused.
    """

    def __init__(self, name: str, description: str | None, *classes: type) -> None:
        self.refused = {name for cls in classes for name in getattr(cls, "inapplicable", ())}
        hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
        self._optional = {name for name, hint in hints.items() if type(None) in get_args(hint)}
        self._switches = {name for name, hint in hints.items() if hint in (bool, bool | None)}
        owners = [
            base for cls in classes for base in cls.__mro__ if not base.__module__.startswith(("trl.", "transformers."))
        ]
        self._only_listed = (
            hints.keys() - _EXPLAINED - {n for base in owners for n in vars(base).get("__annotations__", ())}
        )
        self._listed: list[str] = []
        self.given: set[str] = set()  # the settings that the last `parse` found, as flags or in a config
        options = {"allow_abbrev": False, "formatter_class": _Help, "usage": argparse.SUPPRESS}
        super().__init__(cast(list, list(classes)), prog=f"sprout {name}", description=description, **options)
        self.usage = None if not classes else f"sprout {name} [options]"
        self.add_argument(
            "--help-all", action="help", help="Show every flag." if name in RECIPES else argparse.SUPPRESS
        )
        if "gradient_checkpointing" in hints:  # TRL's scripts have this flag up to version 1.17
            self.add_argument(
                "--no_gradient_checkpointing", dest="gradient_checkpointing", action="store_false", default=None
            )
        self.add_argument("--config", metavar="FILE", help="A YAML file of settings, which flags override.")

    def add_argument(self, *names: str, **options: Any) -> argparse.Action | None:  # type: ignore[override]
        flags = [name[2:] for name in names if name.startswith("--")]
        dest = options.get("dest", flags[0].replace("-", "_")) if flags else None
        if dest in self.refused:
            return None
        if dest in self._switches and "action" not in options:  # Transformers wants a value where the default is None
            options |= {"nargs": "?", "const": True}
        if options.get("action") == "append":  # one value each time, so that a positional argument may follow
            options.pop("nargs", None)
        if options.get("type") is Path:  # the shell leaves `--out=~/x` as it is
            options["type"] = lambda text: Path(text).expanduser()
        if "--device" in names:  # its field has another name, since `device` is a property of Transformers' config
            options["dest"], flags, names = dest, [], ("--device",)
        if options.get("action") == "store_false":  # Transformers gives `--no_x` the help of `--x`
            options["help"] = f"Turn --{dest} off."
        if dest in self._only_listed:
            options["help"] = argparse.SUPPRESS
            self._listed.append(names[0])
        spellings = [f"--{flag.replace(old, new)}" for flag in flags for old, new in ("-_", "_-")]
        return super().add_argument(*dict.fromkeys([*names, *spellings]), **options)

    def format_help(self) -> str:
        listed = textwrap.fill(
            " ".join(self._listed), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
        groups: dict[str, list[argparse.Action]] = {title: [] for title in ("arguments", *_GROUPS)}
        for action in self._actions:
            titles = [title for title, names in _GROUPS.items() if any(fnmatch(action.dest, n) for n in names.split())]
            groups[titles[-1] if action.option_strings else "arguments"].append(action)
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, self._actions, self._mutually_exclusive_groups)
        formatter.add_text(self.description)
        for title, actions in groups.items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        return formatter.format_help() + (f"\nalso, as in TRL and Transformers:\n{listed}\n" if self._listed else "")

    def error(self, message: str) -> NoReturn:
        raise SproutError(f"{message} (see `{self.prog} --help`)")

    def parse(self, argv: Sequence[str]) -> tuple[Any, ...]:
        """Return an instance of each dataclass, then a namespace with the other arguments."""
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        problems, defaults = [], set(self._defaults)
        name = finder.parse_known_args(argv)[0].config
        if name:
            config = read_config(name)
            _set_environment(name, config.pop("env", None) or {})
            unknown_keys = [
                str(key) for key in config if f"--{key}" not in self._option_string_actions or key == "config"
            ]
            problems += [f"{name}: {self._unknown(unknown_keys, 'key')}"] if unknown_keys else []
            # A flag that can be repeated would add to the config's values.
            flagged = [action for action in self._actions_in(argv) if isinstance(action, argparse._AppendAction)]
            kept = [
                key
                for key in config
                if str(key) not in unknown_keys and self._actions_in([f"--{key}"])[0] not in flagged
            ]
            known = (word for key in kept for word in self._apply(key, config[key]))
            argv = [*known, "--config", name, *argv]
        namespace, unknown = self.parse_known_intermixed_args(argv)
        self.given = {action.dest for action in self._actions_in(argv)} | (self._defaults.keys() - defaults)
        flags = [word.lstrip("-").split("=")[0] for word in unknown if word.startswith("-") and not word[1:2].isdigit()]
        if flags:
            problems.append(self._unknown(flags, "flag"))
        if problems or unknown:
            self.error("; ".join(problems) or f"unexpected {unknown[0]!r}")
        instances = []
        for cls in self.dataclass_types:
            names = [field.name for field in dataclasses.fields(cls) if field.init and hasattr(namespace, field.name)]
            with as_sprout_error("bad settings"):
                values = {name: vars(namespace).pop(name) for name in names}
                instances.append(cls(**{name: value for name, value in values.items() if name in self.given}))
        return (*instances, namespace)

    def _actions_in(self, argv: Sequence[str]) -> list[argparse.Action]:
        return list(filter(None, (self._option_string_actions.get(word.partition("=")[0]) for word in argv)))

    def _apply(self, key: str, value: object) -> list[str]:
        """Turn a config's setting into flags, so that argparse converts its type: in YAML, `1e-3` is a string.

        A value that no flag can express, such as a dict, becomes the flag's default instead.
        """
        action = self._option_string_actions[f"--{key}"]
        if action.nargs == 0:
            return [f"--{key}"] if value else []
        if value is False and action.dest.endswith("_strategy"):  # YAML reads `no` so
            value = "no"
        if isinstance(value, list) and value and action.nargs in ("+", "*") and not isinstance(value[0], dict):
            return [f"--{key}", *map(str, value)]
        if isinstance(value, list) and isinstance(action, argparse._AppendAction):
            return [f"--{key}={item}" for item in value]
        if value is None and action.dest not in self._optional:
            return []
        takes_anything = action.type not in (int, float) and action.dest not in self._switches
        if value is None or (takes_anything and isinstance(value, list | dict | bool)):
            self.set_defaults(**{action.dest: value})
            return []
        return [f"--{key}={value}"]

    def _unknown(self, names: list[str], kind: str) -> str:
        def describe(name: str) -> str:
            if name.replace("-", "_") in self.refused:
                return f"{name!r} (`{self.prog}` has no use for it)"
            close = difflib.get_close_matches(name, [action.dest for action in self._actions], 1, 0.75)
            return f"{name!r} (did you mean {close[0]}?)" if close else repr(name)

        return f"unknown {kind}{'s' * (len(names) > 1)} {', '.join(map(describe, names))}"


def _set_environment(config: str, variables: object) -> None:
    """Apply the `env` key of a config, as TRL does."""
    if not isinstance(variables, dict):
        raise SproutError(f"{config}: env must hold `NAME: value` lines")
    os.environ.update({str(name): str(value) for name, value in variables.items()})


class _Help(argparse.HelpFormatter):
    """Show one spelling of each flag, and its default unless that is None or false, or its help gives the rule."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        switch = action.nargs == 0 or action.const is True
        return action.option_strings[0] + ("" if switch else f" {action.metavar or 'VALUE'}")

    def _get_help_string(self, action: argparse.Action) -> str:
        silent = action.default is None or action.default is False or action.default == argparse.SUPPRESS
        silent |= "By default" in (action.help or "")
        return (action.help or "") + ("" if silent else " [%(default)s]")


def config_path(name: str) -> Path:
    """Find a config by its path, or by the name of one that the package carries, such as `sprout-29m/sft`."""
    packaged = Path(str(files("sprout_hf.recipes")), "configs", name.removeprefix("recipes/configs/"))
    for path in (Path(name).expanduser(), packaged, Path(f"{packaged}.yaml")):
        if path.exists():
            return path
    raise SproutError(f"{name}: no such config; give the path of a YAML file")


def read_config(name: str) -> Json:
    with as_sprout_error(f"cannot read {name}"):
        try:
            text = config_path(name).read_bytes()
            # Count the values before building them, since nested aliases can expand without bound.
            nodes = _nodes(yaml.compose(text, yaml.SafeLoader))
            if len(list(islice(nodes, MAX_CONFIG_VALUES))) == MAX_CONFIG_VALUES:
                raise ValueError(f"it is over the limit of {MAX_CONFIG_VALUES:,} values, with its aliases written out")
            config = yaml.safe_load(text)
        except yaml.MarkedYAMLError as error:
            raise ValueError(f"line {getattr(error.problem_mark, 'line', 0) + 1}: {error.problem}") from error
    if config is not None and not isinstance(config, dict):
        raise SproutError(f"{name} must hold `key: value` lines")
    return config or {}


def _nodes(root: yaml.Node | None) -> Iterator[yaml.Node]:
    waiting = [root] if root else []
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, yaml.CollectionNode):
            waiting += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value


def parse_recipe(name: str, description: str | None, argv: Sequence[str], *classes: type) -> tuple[Any, ...]:
    """Tune this process for training, and return an instance of each dataclass in `classes`, parsed from `argv`.

    Example:
        >>> model_args, args = parse_recipe("sft", __doc__, argv, ModelArguments, SFTArguments)
    """
    if name in RECIPES and {"-h", "--help"}.intersection(argv):
        show(recipe_help(name))
        raise SystemExit(0)
    tune_process()
    return Parser(name, description, *classes).parse(argv)[:-1]
