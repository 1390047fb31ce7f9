"""A recipe's run: its model, its data, and its folder with the record, checkpoints and uploads."""
