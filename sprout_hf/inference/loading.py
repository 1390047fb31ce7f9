"""A released import path."""

from sprout_hf.loading.models import load_encoder

__all__ = ["load_encoder"]
