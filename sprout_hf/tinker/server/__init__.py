"""Tinker's HTTP API, over the client."""
