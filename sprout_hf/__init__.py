"""Sprout for Transformers. Importing this package registers the model with the Auto classes."""

from importlib import import_module
from typing import Any

from sprout_hf.import_hooks import after_import

__version__ = "0.2.0"

_HOMES = {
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
    "RequiredWordsLogitsProcessor": "engine.guiding",
    "SproutError": "errors",
    "nano_path": "assets",
    "story_instruction": "stories.format",
    "FineTuning": "finetuning",
    "finetune": "finetuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


# Registering imports torch, which takes seconds, so it waits until the program wants those libraries.
after_import("transformers", f"{__name__}.loading.for_transformers")
after_import("peft", f"{__name__}.loading.for_peft")
