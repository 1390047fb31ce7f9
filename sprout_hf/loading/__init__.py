"""Load a model and its tokenizer by name."""
