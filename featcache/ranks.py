"""Divides work among the processes that `torchrun` started."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Share:
    """The keys that one rank is responsible for.

    A key's rank depends only on the key, so the ranks agree even if they find different amounts of work already done.
    """

    rank: int = 0
    ranks: int = 1

    @classmethod
    def from_environment(cls) -> "Share":
        """This process's share under `torchrun`; outside it, everything."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def of(self, keys: Iterable[str]) -> np.ndarray | bool:
        """Return a mask of the hexadecimal `keys` that belong to this rank, or True if there is only one rank."""
        return self.ranks == 1 or np.array([int(key[:8], 16) % self.ranks == self.rank for key in keys], bool)
