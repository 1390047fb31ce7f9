"""Turn TRL's rows into tokens with a chat template, in the same way for training and for inference."""
