"""Score answers against the reference, with intervals, and beside baselines that need no language model."""
