"""Run models side by side on the same rows, and write the report."""
