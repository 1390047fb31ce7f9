"""Import a reward function by its name: one of TRL's, or one in a module or a file."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import cast

THINK_FORMAT = "think_format_reward"
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", THINK_FORMAT, "get_soft_overlong_punishment")
_REWARD_FOLDERS: set[Path] = set()  # the folders from which reward files have been loaded


def import_reward(name: str) -> Callable | None:
    """Return the function, or None if `name` does not have the form of a function's name."""
    if name in _TRL_REWARDS:
        function = getattr(import_module("trl.rewards"), name)
        # A `get_` function builds the reward. It gets the lengths that TRL's own script passes.
        return function(max_completion_len=1280, soft_punish_cache=256) if name.startswith("get_") else function
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module or name.endswith(".py"):
        return None
    path = Path(module.removesuffix(".py")).expanduser().absolute()
    if str(path.parent) not in sys.path:  # an installed command does not look in the working folder
        sys.path.append(str(path.parent))
    file = path.with_name(f"{path.name}.py")
    return getattr(_import_file(file) if file.is_file() else import_module(path.name), attribute)


def _import_file(file: Path) -> ModuleType:
    """Import `file` by its path, since a library or another reward's file may have the same module name."""
    loaded = sys.modules.get(file.stem)
    if getattr(loaded, "__file__", None) == str(file):
        return cast(ModuleType, loaded)
    # Forget the modules from another reward's folder that would shadow files in this folder.
    for name, module in list(sys.modules.items()):
        if not (file.parent / f"{name}.py").is_file():
            continue
        folder = Path(getattr(module, "__file__", None) or "").parent
        if folder in _REWARD_FOLDERS and folder != file.parent:
            del sys.modules[name]
    _REWARD_FOLDERS.add(file.parent)
    is_free = file.stem not in sys.modules and getattr(find_spec(file.stem), "origin", str(file)) == str(file)
    name = file.stem if is_free else f"{file.stem}_{len(sys.modules)}"
    spec = cast(ModuleSpec, spec_from_file_location(name, file))
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        cast(Loader, spec.loader).exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
    return module
