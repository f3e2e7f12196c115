"""Fine-tuning: a head's own training, with features from live encoders instead of from the cache."""

from .tuning import finetune

__all__ = ["finetune"]
