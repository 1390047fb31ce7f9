"""Export a model with its task: as a Transformers folder, or for llama.cpp and Ollama."""
