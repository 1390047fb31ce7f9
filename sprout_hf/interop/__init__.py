"""Exchange models with other tools: the original Sprout's files, Llama, GGUF and the Hub."""
