"""Runs: the folder that a sweep leaves, and its tables. Reading one needs no torch."""

from .run import Run, open_run

__all__ = ["Run", "open_run"]
