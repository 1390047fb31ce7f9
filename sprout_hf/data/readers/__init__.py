"""One reader for each kind of file. Each streams records with their line numbers."""
