"""From users' files to TRL rows and their tokens."""
