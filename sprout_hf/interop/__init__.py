"""To and from other formats: the original's files, Llama, GGUF and the Hub."""
