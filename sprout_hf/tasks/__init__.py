"""An optional part: what a user's table needs, from the kind of its answers to their scores and a served model."""
