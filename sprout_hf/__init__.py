"""Sprout for Transformers. Importing this package registers the model with the Auto classes."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "SproutConfig": "model",
    "SproutForCausalLM": "model",
    "SproutModel": "model",
    "SproutTokenizer": "model",
    "SproutError": "errors",
    "nano_path": "assets",
    "story_instruction": "stories.format",
    "FineTuning": "runs.iterator",
    "finetune": "runs.iterator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


# Registering imports torch, which takes seconds. The command does it once it has a model to load.
_as_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] == __name__
if Path(sys.argv[0]).name not in ("sprout", "sprout.exe") and not _as_module:
    import_module(f"{__name__}.model")
