"""The fast forward and backward pass, and the sampler."""
