"""A run is the folder that a sweep writes, with its tables. Reading a run needs no torch."""

from .run import Run, open_run

__all__ = ["Run", "open_run"]
