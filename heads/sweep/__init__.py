"""Sweeps: many variants of heads, trained on one cache and compared in one table."""

from .sweeping import train_heads

__all__ = ["train_heads"]
