"""Running a model: the loader, the unpadded forward pass and the sampler."""
