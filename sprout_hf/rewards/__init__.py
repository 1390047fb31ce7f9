"""Scoring answers by a program: the one way in which a reward is named, loaded and called."""
