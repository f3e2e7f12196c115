"""Grad-CAM (Selvaraju et al. 2017) on any backbone, with no list of layer names.

The layer is the last feature map that the pooled vector depends on. In a CNN that is the last one. In a ViT that
reads its class token, the last block's patches reach nothing, and it is that block's normalised input.

Each cell is weighed by its own gradient. Behind average pooling all cells have the same, which gives the paper's
formula exactly. In a ViT the gradient says which patches are attended to, and its average often lights the background.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from featcache.encoders.encoder import Backbone
from featcache.errors import FeatcacheError


class GradCam:
    """One backbone's pass over one image, with its graph kept. `vector` is [1, width]."""

    def __init__(self, backbone: Backbone, image: Image.Image) -> None:
        outputs: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and (output.ndim == 4 or "norm" in type(module).__name__.lower()):
                outputs.append(output)

        hooks = [module.register_forward_hook(keep) for module in backbone.module.modules()]
        try:
            pixels = backbone.preprocessing(image)[None].requires_grad_()
            self.activations = backbone.activations(backbone.module, pixels, True)
        finally:
            for hook in hooks:
                hook.remove()
        self.vector, maps, _ = self.activations
        self._maps, self._box = maps, backbone.preprocessing.box(*image.size)
        for layer in reversed(outputs):
            if layer.requires_grad and self._cells(layer) is not None:
                self._layer = layer
                cells = self._cells(self._gradient(self.vector.square().sum()))
                if cells is not None and cells.any():
                    return
        raise FeatcacheError(f"No feature map was found in {backbone.name!r}; explain a run on another backbone.")

    def contributions(self, score: Tensor) -> np.ndarray:
        """[rows, columns]: to first order, what each cell adds to `score`. The ReLU is left to the caller."""
        cells = self._cells(self._gradient(score) * self._layer.detach())
        assert cells is not None
        return cells.sum(0).numpy()

    def painted(self, cells: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """[height, width]: `cells` spread over the part of the image that the backbone saw; NaN elsewhere."""
        left, top, right, bottom = (round(share * side) for share, side in zip(self._box, size * 2, strict=True))
        shape = max(right - left, 1), max(bottom - top, 1)
        density = Image.fromarray(cells * np.float32(cells.size / (shape[0] * shape[1])))
        canvas = Image.new("F", size, np.nan)
        canvas.paste(density.resize(shape, Image.Resampling.BICUBIC), (left, top))
        return np.array(canvas)

    def _gradient(self, score: Tensor) -> Tensor:
        if not score.requires_grad:  # a head that never looks at the image
            return torch.zeros_like(self._layer)
        return torch.autograd.grad(score, self._layer, retain_graph=True, materialize_grads=True)[0]

    def _cells(self, values: Tensor) -> Tensor | None:
        """[channels, rows, columns], if `values` has the layout of the last map or of its tokens."""
        _, channels, rows, columns = self._maps.shape
        if values.shape == self._maps.shape:
            return values[0]
        if values.shape[-1] != channels or values.numel() < self._maps.numel():
            return None
        return values.reshape(-1, channels)[-rows * columns :].T.reshape(channels, rows, columns)
