"""A released import path."""

from sprout_hf.stories.reading import StoryOptions as DataOptions

__all__ = ["DataOptions"]
