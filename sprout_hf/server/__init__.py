"""Tinker's HTTP API over the in-process client, for the `tinker` package and other SDKs."""
