"""The recipes. An installed package carries them as `sprout_hf.recipes`."""
