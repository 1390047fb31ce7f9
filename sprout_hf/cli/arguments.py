"""Flags and YAML files to dataclasses. Every flag takes dashes or underscores, and an unknown one is an error."""

import argparse
import dataclasses
import difflib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from sprout_hf.errors import SproutError, blame
from sprout_hf.runs.machine import tune_process


class Parser(HfArgumentParser):
    """A dataclass with an `honoured` set offers only those of its fields."""

    def __init__(self, name: str, description: str | None, *classes: type) -> None:
        self.refused = {
            field.name
            for cls in classes
            for field in dataclasses.fields(cls)
            if field.name not in getattr(cls, "honoured", [field.name])
        }
        options = {"allow_abbrev": False, "formatter_class": _Help, "usage": argparse.SUPPRESS}
        super().__init__(list(classes), prog=f"sprout {name}", description=description, **options)
        self.usage = None if not classes else f"sprout {name} [options]"
        self.add_argument("--config", metavar="FILE", help="A YAML file of settings, which flags override.")

    def add_argument(self, *names: str, **options: Any) -> Any:
        flags = [name[2:] for name in names if name.startswith("--")]
        if flags and options.get("dest", flags[0].replace("-", "_")) in self.refused:
            return None
        spellings = [f"--{flag.replace(old, new)}" for flag in flags for old, new in ("-_", "_-")]
        return super().add_argument(*dict.fromkeys([*names, *spellings]), **options)

    def error(self, message: str) -> NoReturn:
        raise SproutError(f"{message} (see `{self.prog} --help`)")

    def parse(self, argv: Sequence[str]) -> tuple[Any, ...]:
        """An instance of each dataclass, then a namespace with the other arguments."""
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        if config := finder.parse_known_args(argv)[0].config:
            # Through the same conversions as flags, so that YAML's `1e-3`, which is a string, becomes a number.
            argv = [*self._config_flags(config), "--config", config, *argv]
        namespace, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            flag = next((word for word in unknown if word.startswith("-")), None)
            self.error(self._unknown(flag.lstrip("-").split("=")[0], "flag") if flag else f"unexpected {unknown[0]!r}")
        instances = []
        for cls in self.dataclass_types:
            names = [field.name for field in dataclasses.fields(cls) if field.init and hasattr(namespace, field.name)]
            with blame("bad settings"):
                instances.append(cls(**{name: vars(namespace).pop(name) for name in names}))
        return (*instances, namespace)

    def _config_flags(self, name: str) -> list[str]:
        flags = []
        for key, value in read_config(name).items():
            if f"--{key}" not in self._option_string_actions or key == "config":
                raise SproutError(f"{name}: {self._unknown(str(key), 'key')}")
            if self._option_string_actions[f"--{key}"].nargs == 0:
                flags += [f"--{key}"] if value else []
            elif isinstance(value, list):
                flags += [f"--{key}", *map(str, value)]
            elif value is not None:
                flags.append(f"--{key}={json.dumps(value) if isinstance(value, dict) else value}")
        return flags

    def _unknown(self, name: str, kind: str) -> str:
        if name.replace("-", "_") in self.refused:
            return f"{name} is a setting of TRL or Transformers that `{self.prog}` does not use"
        close = difflib.get_close_matches(name, [action.dest for action in self._actions], 1)
        return f"unknown {kind} {name!r}" + (f"; did you mean {close[0]}?" if close else "")


class _Help(argparse.HelpFormatter):
    """One spelling of each flag, and its default where that says something."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        switch = action.nargs == 0 or action.const is True
        return action.option_strings[0] + ("" if switch else f" {action.metavar or 'VALUE'}")

    def _get_help_string(self, action: argparse.Action) -> str:
        silent = action.default is None or action.default is False or action.default == argparse.SUPPRESS
        return (action.help or "") + ("" if silent else " [%(default)s]")


def config_path(name: str) -> Path:
    """A path, or the name of something that the package carries, such as `sprout-29m/sft`."""
    packaged = Path(str(files("sprout_hf.recipes")), "configs", name.removeprefix("recipes/configs/"))
    for path in (Path(name), packaged, Path(f"{packaged}.yaml")):
        if path.exists():
            return path
    raise SproutError(f"{name}: no such config")


def read_config(name: str) -> dict[str, Any]:
    with blame(f"cannot read {name}"):
        try:
            config = yaml.safe_load(config_path(name).read_bytes())
        except yaml.MarkedYAMLError as error:
            raise ValueError(f"line {getattr(error.problem_mark, 'line', 0) + 1}: {error.problem}") from error
    if config is not None and not isinstance(config, dict):
        raise SproutError(f"{name} must hold `key: value` lines")
    return config or {}


def parse_recipe(name: str, description: str | None, argv: Sequence[str], *classes: type) -> tuple[Any, ...]:
    """A recipe's settings, one for each dataclass. The process is tuned for training on the way."""
    tune_process()
    return Parser(name, description, *classes).parse(argv)[:-1]
