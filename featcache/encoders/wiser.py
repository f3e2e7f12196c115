"""WISeR's slice branch (Martinel, Foresti and Micheloni): filters as wide as the image, beside a residual net.

WISeR joins both branches in a linear layer. Here that layer is the identity on the residual net's vector and starts
at zero on the slices, so training starts from the pretrained features, and their width stays the same.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from featcache.encoders.encoder import Backbone
from featcache.encoders.weight_files import identify
from featcache.errors import FeatcacheError

FILE = "slices.safetensors"
ROWS = 5  # of pixels in a filter
BANDS = 8  # in each of which, from top to bottom, a filter's strongest response is kept


class Slices(nn.Module):
    def __init__(self, filters: int, size: tuple[int, int], width: int) -> None:
        super().__init__()
        self.filter = nn.Conv2d(3, filters, (ROWS, size[1]), bias=False)
        self.norm = nn.BatchNorm2d(filters)
        self.pool = nn.MaxPool2d((-(-(size[0] - ROWS + 1) // BANDS), 1), ceil_mode=True)
        self.join = nn.Linear(filters * -(-(size[0] - ROWS + 1) // self.pool.kernel_size[0]), width, bias=False)  # type: ignore[index]
        nn.init.zeros_(self.join.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        bands = self.pool(self.norm(self.filter(pixels)).relu()).flatten(1)
        # At unit length, a step of Adam on so wide a layer moves the features gently.
        return self.join(F.layer_norm(bands, bands.shape[1:]) / bands.shape[1] ** 0.5)


def with_slices(backbone: Backbone, filters: int, width: int) -> Backbone:
    """`backbone`, whose vectors have this width, beside a new branch. Its module has a "trunk" and "slices"."""
    if isinstance(backbone.module, nn.ModuleDict):
        raise FeatcacheError(f"The backbone {backbone.name!r} has a slice branch already; drop the setting slices.")
    module = nn.ModuleDict({"trunk": backbone.module, "slices": Slices(filters, backbone.preprocessing.size, width)})
    return replace(backbone, module=module.eval(), forward=partial(_forward, backbone.forward), resized=None)


def with_saved_slices(backbone: Backbone, folder: Path) -> Backbone:
    weights = load_file(folder / FILE)
    joined = with_slices(backbone, len(weights["filter.weight"]), len(weights["join.weight"]))
    joined.module.get_submodule("slices").load_state_dict(weights)
    identity, files = identify([folder / FILE], {"trunk": backbone.identity})
    return replace(joined, identity=identity, files=(*backbone.files, *files))


def _forward(trunk: Any, module: Any, pixels: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    vectors, maps = trunk(module["trunk"], pixels, with_map)
    return vectors + module["slices"](pixels), maps
