"""Subclasses of TRL's trainers that patch the model's forward pass for speed. They work without a `Run`."""
