"""Heads, and the training, sweeps and runs around them. A head of your own imports what it needs from here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featcache.heads.config import Config, TrainingConfig, WordsConfig
    from featcache.heads.data import Batch, Data, Problem
    from featcache.heads.head import ClosedFormHead, Stage, TrainedHead
    from featcache.heads.losses import Loss
    from featcache.heads.losses.criterion import Criterion
    from featcache.heads.losses.terms import word_loss

__all__ = [
    "Batch",
    "ClosedFormHead",
    "Config",
    "Criterion",
    "Data",
    "Loss",
    "Problem",
    "Stage",
    "TrainedHead",
    "TrainingConfig",
    "WordsConfig",
    "word_loss",
]


def __getattr__(name: str) -> Any:
    """These need torch, which reading a run does not."""
    if name in __all__:
        for home in ("config", "data", "head", "losses.criterion", "losses.terms"):
            if name in (names := vars(import_module(f"{__name__}.{home}"))):
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
