"""This process's place among those that `torchrun` started."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Share:
    """The keys that one rank answers for. It goes by the key alone, so ranks agree whatever each finds already done."""

    rank: int = 0
    ranks: int = 1

    @classmethod
    def from_environment(cls) -> "Share":
        """This process's share under `torchrun`; outside it, everything."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def of(self, keys: Iterable[str]) -> np.ndarray | bool:
        return self.ranks == 1 or np.array([int(key[:8], 16) % self.ranks == self.rank for key in keys], bool)
