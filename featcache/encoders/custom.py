"""How a user passes in a backbone of their own. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from featcache.errors import FeatcacheError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False, repr=False)
class CustomBackbone:
    """A module and its transform, to pass as `backbones` to `extract` and, for new images, to `load_model`.

    `transform` turns an RGB Pillow image into a float tensor that always has the same shape. `module` turns a batch of
    those into vectors [n, width]. A copy of it runs in eval mode. A cache and a run call the backbone `name`.
    """

    module: "nn.Module"
    transform: Callable[[Any], Any]
    name: str = "custom"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or {"+", ","} & set(self.name):
            raise FeatcacheError(f"A backbone cannot be called {self.name!r}; give a name without + or a comma.")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"CustomBackbone(name={self.name!r})"
