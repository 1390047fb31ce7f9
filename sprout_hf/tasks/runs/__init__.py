"""What a task adds to a run: it is learnt from the rows, saved with the model, and scored at the end."""
