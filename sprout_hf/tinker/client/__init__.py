"""Tinker's client, run in this process with PEFT. `sprout_hf.client` has its public names."""
