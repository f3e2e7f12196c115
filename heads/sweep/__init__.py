"""Sweeps: many variants of heads, trained on one cache and compared in one table."""

from featcache.heads.sweep.running import train_heads

__all__ = ["train_heads"]
