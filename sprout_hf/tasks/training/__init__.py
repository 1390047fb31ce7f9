"""How SFT trains a task: tokens for its answers, fixed tools out of the prompt, swapped values, and its defaults."""
