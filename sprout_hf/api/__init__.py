"""What the Python calls share: their keyword arguments, their data in memory, and their messages."""
