"""The web pages in which a user talks to a model, and corrects it."""
