"""Measuring models. The scores are `evaluate.Metric` modules that need no network."""

from sprout_hf.evaluation.metrics import InstructionFollowing, StoryQuality

__all__ = ["InstructionFollowing", "StoryQuality"]
