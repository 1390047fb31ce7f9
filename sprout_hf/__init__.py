"""Sprout for Transformers. Importing this package registers the model with the Auto classes."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__version__ = "0.3.0"

# Each name is imported on first use, since most of them take seconds to load.
_MODULES = {
    "SproutConfig": "model",
    "SproutForCausalLM": "model",
    "SproutForSequenceClassification": "model",
    "SproutModel": "model",
    "SproutTokenizer": "model",
    "SproutSFTTrainer": "training",
    "SproutDPOTrainer": "training",
    "SproutORPOTrainer": "training",
    "SproutKTOTrainer": "training",
    "SproutGRPOTrainer": "training",
    "speed_up": "training",
    "RequiredWordsLogitsProcessor": "stories.guided",
    "SproutError": "errors",
    "nano_path": "assets",
    "story_instruction": "stories.instructions",
    "SproutInstructBuilder": "stories.builder",
    "FineTuning": "training",
    "finetune": "training",
    "fit": "training",
    "load": "prediction",
    "predict": "prediction",
    "export": "exporting",
    "evaluate": "evaluation.compare",
    "DataOptions": "stories.options",
    "prepare_dataset": "training.preparation",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:  # a module's attributes have no one type
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """List the public names, which are not imported yet, in place of this module's own imports."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


class _AfterImport:
    """An import hook that calls `register` as soon as the program has imported `library`."""

    def __init__(self, library: str, register: Callable[[], object]) -> None:
        self.library, self.register = library, register

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.library:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) and (loader := spec.loader):
            load = loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                if module.__name__ == self.library:  # one loader may serve many modules
                    self.register()

            loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec


def _register_with_transformers() -> None:
    import_module(f"{__name__}.loading.registration")


def _register_with_peft() -> None:
    default_targets = import_module("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    default_targets["sprout"] = default_targets["llama"]


# Registering imports torch, which takes seconds, so it waits until the program wants those libraries.
for _library, _register in (("transformers", _register_with_transformers), ("peft", _register_with_peft)):
    if _library in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport(_library, _register))
