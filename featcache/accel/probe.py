"""The guard around private torch API, which any release of torch may rename or change.

Each use has a `Probe`. The first time that it is needed, the probe makes the private call on a tiny example and
compares the result with that of public calls. So it notices a missing name, a new signature and a new result alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from featcache.errors import cause_of
from featcache.progress import Progress


@dataclass
class Probe:
    """A test of one private `feature`. `agrees` runs the test, and `fallback` says what happens if it fails."""

    feature: str
    fallback: str
    agrees: Callable[[], bool]

    @cached_property
    def fault(self) -> str | None:
        """Why the feature cannot be used, or None if it can. A fault is logged as a warning, once."""
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                if self.agrees():
                    return None
            cause = "it gave a wrong result on a test input"
        except Exception as error:
            cause = cause_of(error)
        fault = f"featcache cannot use {self.feature} in torch {torch.__version__} ({cause})"
        if vars(self).setdefault("fault", fault) is fault:  # several threads may have probed at once
            Progress().warn(f"{fault}, so {self.fallback}.")
        return fault


def example(*shape: int) -> torch.Tensor:
    """Small integers as float32, whose products are exact in any kernel. No random number is drawn."""
    return (torch.arange(torch.Size(shape).numel(), device="cpu") * 5 % 7 - 3).float().view(shape)
