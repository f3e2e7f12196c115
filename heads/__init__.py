"""Heads, and the training, sweeps and runs around them. A head of your own imports what it needs from here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import ClosedFormHead, Stage, TrainedHead
    from .batch import Batch, Data, Problem
    from .config import Config, TrainingConfig, WordsConfig
    from .losses import Loss
    from .losses.criterion import Criterion
    from .losses.terms import word_loss
    from .runs.charts import Chart, Figure, Series

__all__ = [
    "Batch",
    "Chart",
    "ClosedFormHead",
    "Config",
    "Criterion",
    "Data",
    "Figure",
    "Loss",
    "Problem",
    "Series",
    "Stage",
    "TrainedHead",
    "TrainingConfig",
    "WordsConfig",
    "word_loss",
]


def __getattr__(name: str) -> Any:
    """Import these names lazily, because they need torch and reading a run does not."""
    if name in __all__:
        for home in ("config", "batch", "base", "losses.criterion", "losses.terms", "runs.charts"):
            if name in (names := vars(import_module(f"{__name__}.{home}"))):
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
