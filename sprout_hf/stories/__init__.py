"""The story task: its format, derived instructions, token weights, scores, and training on its own stories."""
