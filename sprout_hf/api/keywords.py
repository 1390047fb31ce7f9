"""Turn the keyword arguments of the Python API into the commands' settings, and their messages into Python's words."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from sprout_hf.api.frames import as_data
from sprout_hf.api.messages import KEYWORDS, KNOWN_SETTINGS
from sprout_hf.data.columns import columns_option
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.utils.in_memory import InMemory, NameOrData

_DATA_SETTINGS = ("validation", "exclude", "replay_dataset", "examples", "baseline_data", "stories", "prompts")
KEYWORDS |= {"num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size", "device_name": "device"}
_LONGEST_VALUE = 40  # characters of a wrong value that a message repeats
# A setting's annotation describes its flag. From Python, these settings also take other types.
_ALSO_TAKEN: dict[str, tuple[object, ...]] = {
    "reward": (Callable, list[str | Callable]),
    "reward_funcs": (Callable, list[str | Callable]),
    "dataset_name": (list[NameOrData],),
    "choices": (list,),
    "run_name": (int,),
    "tags": (bool,),
    "resume_from_checkpoint": (bool,),
    "scale_rewards": (bool,),
    "fsdp": (bool, list),
    "accelerator_config": (object,),  # Transformers checks it, and its class is in a module that only training needs
}


def build_settings(command: str, classes: Sequence[type], given: Mapping[str, object]) -> list:
    """Return an instance of each dataclass, from the values that were `given` and are not None."""
    values = {key: _as_setting(key, value) for key, value in given.items() if value is not None}
    accepted = {cls: {field.name for field in fields(cls) if field.init} for cls in classes}
    KNOWN_SETTINGS.update(*accepted.values(), KEYWORDS.values())
    unknown = sorted(values.keys() - set().union(*accepted.values()))
    if unknown:
        raise SproutError(f"{command} has no setting {', '.join(map(repr, unknown))}")
    for cls, names in accepted.items():
        annotations = get_type_hints(cls)  # `HfArgumentParser` narrows the `type` of each field that it has parsed
        for name in sorted(names & values.keys()):
            values[name] = checked(name, values[name], annotations[name])
    with as_sprout_error("bad settings"):
        return [cls(**{key: values[key] for key in names & values.keys()}) for cls, names in accepted.items()]


def check_fields(settings: object, cls: type) -> None:
    """Convert and check the fields that `settings` has from the dataclass `cls`, as a call's keywords are."""
    annotations = get_type_hints(cls)
    for field in fields(cls):
        value = getattr(settings, field.name)
        if value is not None:
            setattr(settings, field.name, checked(field.name, _as_setting(field.name, value), annotations[field.name]))


def _as_setting(key: str, value: object) -> object:
    if key in _DATA_SETTINGS:
        return as_data(value, f"the data of {key}")
    if key == "columns" and not isinstance(value, str):
        if not isinstance(value, Mapping):
            raise SproutError('columns must be a dict, such as {"prompt": "Message", "completion": "Team"}')
        return columns_option(value)
    if key in ("tools", "schema") and isinstance(value, list | dict):
        return InMemory(f"the given {key}", value)
    if key in ("tools", "schema") and not isinstance(value, str | Path | InMemory):
        raise SproutError(f"{key} must be a path or a {'list' if key == 'tools' else 'dict'}, not {_described(value)}")
    if key == "metric" and isinstance(value, str | Path):
        return [str(value)]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Path | torch.device):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def checked(name: str, value: object, annotation: object) -> object:
    """Return a setting's value, or refuse one whose type its `annotation` does not allow."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if int in kinds and isinstance(value, float) and value.is_integer():
        return int(value)
    is_empty = isinstance(value, int | str | list | dict) and not value
    if is_empty and NoneType in kinds and int not in kinds and float not in kinds:  # it is as good as None
        return value
    if any(_fits(value, kind) for kind in (*kinds, *_ALSO_TAKEN.get(name, ()))):
        return value
    name = KEYWORDS.get(name, name)
    if get_origin(kinds[0]) is Literal:
        raise SproutError(f"{name} is one of {', '.join(map(repr, get_args(kinds[0])))}, not {_described(value)}")
    wanted = dict.fromkeys(_kind_name(kind) for kind in kinds if kind not in (NoneType, InMemory))
    raise SproutError(f"{name} must be {' or '.join(wanted)}, not {_described(value)}")


def _fits(value: object, kind: object) -> bool:
    origin = get_origin(kind) or kind
    if origin is Literal:
        return isinstance(value, str | int) and value in get_args(kind)
    if origin is bool:
        return isinstance(value, int) and value in (0, 1)
    if origin is float:
        return isinstance(value, Real)
    if origin is dict:
        return isinstance(value, Mapping)
    if origin is list:
        item_kinds = get_args(kind) or (object,)
        if isinstance(value, str):  # one name stands for a list of it
            return str in item_kinds
        if isinstance(value, Mapping | bytes) or not isinstance(value, Collection):
            return False
        return all(_fits(item, item_kinds[0]) for item in value)
    if origin is str:
        return isinstance(value, str | Path)
    if get_origin(kind) is UnionType:
        return any(_fits(value, option) for option in get_args(kind))
    return not isinstance(origin, type) or isinstance(value, origin)


def _kind_name(kind: object) -> str:
    if kind == list[str]:
        return "a list of strings"
    if kind == list[float]:
        return "a list of numbers"
    names: dict[object, str] = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
    return names.get(kind, f"a {getattr(get_origin(kind) or kind, '__name__', kind)}")


def _described(value: object) -> str:
    """Return a short value as it is, and name the type of any other, so that the message stays one line."""
    text = repr(value)
    if len(text) <= _LONGEST_VALUE and "\n" not in text and "<" not in text:
        return text
    if isinstance(value, list | tuple) and value:
        return f"a list that holds {' and '.join(sorted({type(item).__name__ for item in value}))}"
    return f"a {'class' if isinstance(value, type) else type(value).__name__}"
