"""Have a local or a served model answer prompts, and write a file's rows with their predictions."""
