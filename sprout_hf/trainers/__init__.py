"""TRL's trainers with the engine attached. They work without a `Run`."""
