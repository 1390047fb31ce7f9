"""A released import path."""

from sprout_hf.stories.reading import StoryCorpus as Corpus

__all__ = ["Corpus"]
