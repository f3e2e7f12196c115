"""Runs as the public functions return them: in a notebook they show the report's answer and table."""

from pathlib import Path

from .. import runs
from .evidence import Evidence
from .run_page import summary


class Run(runs.Run):
    def _repr_html_(self) -> str:
        return summary(Evidence(self))


def open_run(path: str | Path) -> Run:
    """Open the folder that `train_heads` or `finetune` wrote."""
    return Run(Path(path), runs.open_run(path).record)
