"""The feature kinds that featcache comes with."""

from typing import TYPE_CHECKING, Any

from featcache.errors import FeatcacheError
from featcache.kinds.feature_kind import Activations, FeatureKind, Setting

if TYPE_CHECKING:
    from torch import Tensor

GRID_SIDE = 7


class Grid(FeatureKind):
    """[cells, channels]: the last feature map, row by row, averaged down to at most `GRID_SIDE` cells a side."""

    def compute(self, activations: Activations, setting: Setting) -> "Tensor":
        import torch

        # The averaging is a matrix product, because MPS can only pool sizes that divide evenly.
        maps = activations.last_map
        rows, columns = maps.shape[2:]
        one_hot = torch.eye(rows * columns).view(-1, rows, columns)
        shares = torch.nn.functional.adaptive_avg_pool2d(one_hot, (min(rows, GRID_SIDE), min(columns, GRID_SIDE)))
        return shares.flatten(1).t().to(maps.device) @ maps.float().flatten(2).transpose(1, 2)


class Views(FeatureKind):
    """[N, width]: the pooled vectors of N augmented views of a training image. The setting is N."""

    def inputs(self, setting: Setting) -> range:
        return range(int(setting))

    def parse(self, given: Any) -> int:
        if given < 0:
            raise FeatcacheError(f"Cannot make {given} views; give --views 0 or more.")
        return int(given)


VECTORS = FeatureKind("vectors", pooled=True)
"""[1, width]: the backbone's pooled output. Every backbone in a cache has these."""
GRID = Grid("grid", "--grid", "grids")
VIEWS = Views("views", "--views N", "sets of {setting} views", pooled=True, training_only=True)
