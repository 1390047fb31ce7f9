"""The fast forward pass, and the sampler."""
