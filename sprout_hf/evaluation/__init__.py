"""Evaluate any model: the comparison that `sprout evaluate` runs, and the metrics for stories."""

from importlib import import_module

__all__ = ["InstructionFollowing", "StoryQuality"]  # public, and imported on first use


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("sprout_hf.stories.evaluation"), name)
