"""A model's task: the kind of its answers, its schemas and tools, and the grammar that keeps to them."""
